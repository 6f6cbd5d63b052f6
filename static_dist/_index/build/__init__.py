"""Builds the trie from a catalog: sort the IDs, find their edges, and assemble the arrays."""
