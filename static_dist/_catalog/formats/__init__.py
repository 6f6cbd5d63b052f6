"""One reader for each kind of catalog file."""
