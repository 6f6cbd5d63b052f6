"""One catalog file to rows. The layer above enters through this file, and is never imported from here.

`_readers` picks the reader. `.npy`, JSON maps (`_json`) and lines of text (`_lines`) are read by NumPy and
Python. Tables go through DuckDB: `_table` and `_csv` open one, `_columns` and `_item_column` choose its columns,
`_cells` converts their values, `_conditions` binds conditions to them, and `_table_rows` streams the result.
`fields/` types the columns that become fields.
"""

from static_dist._catalog.formats._files import CatalogFile, Paths, find_files
from static_dist._catalog.formats._options import FileLayout, ReadOptions, Rows, rows_of_entries
from static_dist._catalog.formats._readers import changes_in, item_ids_in, missing_keys_in, read_file
from static_dist._catalog.formats.fields._changes import Cell, NewValues
