"""The index in a folder: checksummed arrays, layers of changes, and a manifest that is replaced atomically."""
