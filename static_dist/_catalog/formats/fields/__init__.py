"""A table's columns as fields: the types that they get, and the files that change them."""
