"""A catalog's rows in memory: IDs, item ids and subsets. Nothing here knows of files or tokenizers."""
