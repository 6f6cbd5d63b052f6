"""Users' files to rows.

`read_catalog` surveys the files, and then streams them as `Chunk`s: IDs, item ids and subsets. `formats/` reads
each kind of file. Tokenizers, which turn text into IDs, are loaded here too.
"""

from static_dist._catalog._catalog import Catalog, read_catalog, read_item_ids
from static_dist._catalog._chunks import (
    Chunk,
    ChunkSource,
    Subsets,
    as_chunks,
    as_one_chunk,
    join_chunks,
    sets_dtype,
)
from static_dist._catalog._item_ids import conform_item_ids, item_id_dtype, join_item_ids, possible_item_ids
from static_dist._catalog._ragged import Ids, Ragged, check_id_tokens, id_columns, take_ids
from static_dist._catalog._reading import HasReading, Reading
from static_dist._catalog._tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "Catalog",
    "Chunk",
    "ChunkSource",
    "HasReading",
    "Ids",
    "Ragged",
    "Reading",
    "Subsets",
    "Tokenizer",
    "as_chunks",
    "as_one_chunk",
    "check_id_tokens",
    "conform_item_ids",
    "id_columns",
    "item_id_dtype",
    "join_chunks",
    "join_item_ids",
    "load_tokenizer",
    "possible_item_ids",
    "read_catalog",
    "read_item_ids",
    "sets_dtype",
    "take_ids",
]
