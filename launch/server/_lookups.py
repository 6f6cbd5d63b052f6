"""What an operator asks: the state of one item, and what the server holds."""

import dataclasses
from http import HTTPStatus
from importlib import metadata
from typing import Any

import jax
import numpy as np

from static_dist._catalog import possible_item_ids
from static_dist._index import Index, ItemId, json_values
from static_dist.launch.server._reporting import Refusal
from static_dist.launch.server._versions import Version
from static_dist.retrieval import Engine, id_array


def describe_item(version: Version, name: str) -> dict[str, Any]:
    engine = version.engine
    index = engine.index
    if index is None:
        raise Refusal(HTTPStatus.NOT_FOUND, "this server has a grammar, and no items")
    [last_id] = index.history_ids([name])
    if last_id is None:
        raise Refusal(HTTPStatus.NOT_FOUND, f"version {version.name} of the index has no item {name!r:.60}")
    # As answers give it. One that was removed may be a text among integers.
    [item] = possible_item_ids("id", [name], index.contents.item_id_dtype).tolist() or [name]
    if not (ids := index.ids_of(item)):
        return {"item": item, "status": "removed", "ids": [last_id]} | version.names()
    described = {"item": item, "status": "served", "ids": ids, "fields": _fields(index, item)}
    if item in engine.withheld.items:
        return described | {"status": "withheld", "cause": engine.withheld.cause} | version.names()
    return described | {"subsets": _subsets(engine, item)} | version.names()


def _fields(index: Index, item: ItemId) -> list[dict[str, Any]]:
    """An object for each of the item's rows."""
    names = list(index.fields)
    if not names:
        return []
    _, table = index.contents.field_rows(np.array([item], index.contents.item_id_dtype), names)
    columns = [json_values(table[name].combine_chunks()) for name in names]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _subsets(engine: Engine, item: ItemId) -> list[str]:
    """Those in which a search could find the item now."""
    placed = engine.placed
    assert placed is not None
    _, ids = id_array(placed.index, [item])

    def has_item(subset: str) -> bool:
        found = placed.allowed_rows([placed.prepare(subset=subset)], ids[None])
        return any(row.item == item for rows in found for row in rows)

    return list(filter(has_item, placed.index.subsets))


def describe_server(version: Version, own_limits: dict[str, Any]) -> dict[str, Any]:
    """`own_limits` are those of HTTP, which the engine does not know."""
    engine = version.engine
    assert engine.options.limits is not None
    limits = dataclasses.asdict(engine.options.limits) | own_limits | {"batch_size": engine.batcher.rows()}
    limits["max_prompt_tokens"] = min(limits["max_prompt_tokens"], engine.model.max_prompt_tokens)
    if beams := engine.batcher.beams:
        limits |= {"beam_size": max(beams[0]), "max_beam_size": max(beams[-1])}
    else:
        limits["num_samples"] = engine.task.options["num_samples"]
    described = version.names() | {
        "software": {name: metadata.version(name) for name in ("static-dist", "jax")},
        "processes": jax.process_count(),
        "limits": limits,
    }
    if (index := engine.index) is None:
        return described
    return described | {
        "items": index.num_items,
        "withheld_items": len(engine.withheld.items),
        "fields": index.fields,
        "subsets": list(index.subsets),
    }
