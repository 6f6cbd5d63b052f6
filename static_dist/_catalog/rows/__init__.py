"""A catalog's rows in memory: IDs, item ids, subsets and fields. Nothing here knows of files or tokenizers."""
