"""One catalog file to rows. The layer above enters through this file, and is never imported from here.

`_readers` picks the reader. `.npy`, JSON maps (`_json`) and lines of text (`_lines`) are read by NumPy and
Python. Tables go through DuckDB: `_table` opens one, `_columns` chooses its columns, `_typing` types those that
become fields, `_conditions` binds conditions to them, and `_table_rows` streams and converts their values.
`_text` tokenizes texts, `_join` adds a second table's columns, and `_changes` is for tables of new values.
`_interactions` reads users' histories in the same way, for training.
"""

from static_dist._catalog.formats._changes import Cell, NewValues
from static_dist._catalog.formats._files import CatalogFile, Paths, find_files
from static_dist._catalog.formats._interactions import Interactions, read_interactions
from static_dist._catalog.formats._join import SecondTable
from static_dist._catalog.formats._options import FileLayout, ReadOptions, Rows, rows_of_entries
from static_dist._catalog.formats._readers import changes_in, item_ids_in, missing_keys_in, read_file
from static_dist._catalog.formats._text import TextEncoder
