"""One catalog file to rows. The layer above enters through this file, and is never imported from here.

`_readers` picks the reader. `.npy`, JSON maps (`_json`) and lines of text (`_lines`) are read by NumPy and
Python. Tables go through DuckDB: `_table` and `_csv` open one, `_columns` and `_item_column` choose its columns,
`_cells` converts their values, `_conditions` types those that conditions use, and `_table_rows` streams the result.
`fields/` types the columns that become fields.
"""

from static_dist._catalog.formats._conditions import column_names, compares_rows
from static_dist._catalog.formats._files import CatalogFile, Paths, find_files
from static_dist._catalog.formats._options import FileLayout, Options, Rows, rows_of_entries
from static_dist._catalog.formats._readers import changes_in, item_ids_in, read_file
from static_dist._catalog.formats.fields._expressions import field_columns, rows_meeting

__all__ = [
    "CatalogFile",
    "FileLayout",
    "Options",
    "Paths",
    "Rows",
    "changes_in",
    "column_names",
    "compares_rows",
    "field_columns",
    "find_files",
    "item_ids_in",
    "read_file",
    "rows_meeting",
    "rows_of_entries",
]
