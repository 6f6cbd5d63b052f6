"""Reads catalog files as people save them."""

from static_dist._readers._catalog import Catalog, read_catalog, read_item_ids

__all__ = ["Catalog", "read_catalog", "read_item_ids"]
