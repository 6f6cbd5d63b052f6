"""Users' files to rows.

`read_catalog` surveys the files, and then streams them as `Chunk`s: IDs, item ids, subsets and fields. `read_strings`
does the same for strings in memory. A `Reading` records how that was done, so that later rows are read alike.
Rows may have vectors or texts in place of IDs, which the layer above then makes.

Imports go one way: from this folder to `formats/`, which reads one file, to `rows/`, which holds rows in memory.
"""

from static_dist._catalog._catalog import Catalog, read_catalog, read_item_ids
from static_dist._catalog._changes import Changes, read_changes
from static_dist._catalog._reading import NO_CODEBOOKS, Reading, lasting_name
from static_dist._catalog._source import (
    ChunkSource,
    ContentInMemory,
    as_one_chunk,
    read_strings,
    with_given_fields,
)
from static_dist._catalog.formats import Interactions, find_files, read_interactions
from static_dist._catalog.rows._chunks import Chunk, Subsets, as_chunks, join_chunks, sets_dtype
from static_dist._catalog.rows._content import as_content, is_usable
from static_dist._catalog.rows._fields import (
    Field,
    Fields,
    arrow,
    arrow_type,
    field_columns,
    field_values,
    fields_of,
    find_field,
    follows_clock,
    one_array,
    stands_for_column,
)
from static_dist._catalog.rows._item_ids import (
    conform_item_ids,
    item_id_dtype,
    join_item_ids,
    possible_item_ids,
)
from static_dist._catalog.rows._ragged import Ids, Ragged, check_id_tokens, id_columns, take_ids
