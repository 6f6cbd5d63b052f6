import types

import static_dist as sd
from static_dist._catalog import Ragged


def rows_of(catalog):
    """Each row's item id, or None, with its ID."""
    found = []
    for chunk in catalog:
        ids = chunk.ids
        varying = isinstance(ids, Ragged)
        lists = [ids[n : n + 1].flat().tolist() for n in range(len(ids))] if varying else ids.tolist()
        items = [None] * len(ids) if chunk.item_ids is None else chunk.item_ids.tolist()
        found += zip(items, lists, strict=True)
    return found


def rows(path, **options):
    return rows_of(sd.read_catalog(path, **options))


def index_of(path, **options):
    """As much of an index as `like=` looks at."""
    catalog = sd.read_catalog(path, **options)
    return types.SimpleNamespace(reading=catalog.reading, stored_fields=catalog._fields)


def short(value):
    return value[:24] if isinstance(value, str) else ""
