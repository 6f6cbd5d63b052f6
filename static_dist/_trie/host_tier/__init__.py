"""The levels of a trie that stay on the host, and that a search reads by callbacks as its beams need them."""
