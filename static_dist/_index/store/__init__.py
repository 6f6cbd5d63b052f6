"""The index in a folder: checksummed arrays, and a manifest that is replaced atomically."""
