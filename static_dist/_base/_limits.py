"""The limits that several layers check."""

MAX_VOCAB_SIZE = 2**21
MAX_LENGTH = 1024
MAX_SUBSETS = 31
