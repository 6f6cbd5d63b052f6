"""Semantic IDs for rows that have only vectors or texts.

`_embedder` turns texts into vectors, and `_codebooks` vectors into prefixes, by residual k-means. `_last_codes` ends
each prefix in a code of the item's own. `_maker` does all that for the items of a catalog that are new to an index.
"""

from static_dist._ids._embedder import embed_texts
from static_dist._ids._last_codes import as_keys, find_keys
from static_dist._ids._maker import REFIT, CatalogWithIds, IdOptions, IdReport
