"""What an index costs on a mesh, worked out from its sizes. It needs no device."""

import bisect
import dataclasses
import math
import numbers
import os

import numpy as np
from jax.sharding import Mesh

from static_dist._base import MAX_LENGTH, check_integer, check_vocab_size, parse_size
from static_dist._index import LINK_BYTES, Coding, Index, Level, Outline, Packing, choose_dense_levels
from static_dist._search import MAX_BEAM_SIZE
from static_dist._trie import DeviceIndex, HostPart, LinkKinds
from static_dist.sharding._exchange import MeshLayout
from static_dist.sharding._mesh import MeshConfig, read_config
from static_dist.sharding._place import place_shapes
from static_dist.sharding._segment_shape import (
    COPY_BYTES,
    MAX_SHARD_SLOTS,
    WORD_BYTES,
    SegmentShape,
    check_addressable,
    divide_trie,
)
from static_dist.sharding._trie_shape import TrieShape

MAX_ITEMS = 10**11
MAX_SHARDS = 2**16
_REQUESTS_A_DEVICE = 2  # by default
_LEAST_LOG_MEAN = -200  # keeps a mean within floating point


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `plan` works out. It covers the index as it was built, placed with `place`'s defaults.

    Attributes:
      num_items: the items in the index.
      mesh_shape: the size of each mesh axis.
      batch_size: the requests in a batch, for `exchanged_bytes`.
      total_bytes: one whole copy of the arrays that the search reads.
      device_bytes: what each device holds of them.
      exchanged_bytes: for each level, the bytes in one device's collectives for one batch. If the index has
        subsets, the requests are taken to use them.
      fewest_shards: the smallest `index` axis that keeps a device within the memory budget and within 2**31
        edges, or None if no size does.
      device_levels: how many of the top levels are on the devices, or None if nothing is left on the host.
      host_bytes: what the search reads from the index's files, since `device_bytes` left no room for it.
    """

    num_items: int
    mesh_shape: dict[str, int]
    batch_size: int
    total_bytes: int
    device_bytes: int
    exchanged_bytes: tuple[int, ...]
    fewest_shards: int | None
    _outline: Outline = dataclasses.field(repr=False)
    device_levels: int | None = dataclasses.field(default=None, kw_only=True)
    host_bytes: int = dataclasses.field(default=0, kw_only=True)


def check_placeable(planned: Plan) -> None:
    if planned.device_levels is None:
        check_addressable(divide_trie(planned._outline, planned.mesh_shape["index"]))


def planned_shapes(planned: Plan, mesh: Mesh) -> tuple[DeviceIndex, MeshLayout]:
    return place_shapes(planned._outline, mesh)


def plan(
    index: Index | float,
    config: str | os.PathLike[str] | MeshConfig,
    *,
    length: int | None = None,
    vocab_size: int | None = None,
    beam_size: int = 70,
    batch_size: int | None = None,
    memory_budget: int | str = "4GB",
    device_bytes: int | str | None = None,
) -> Plan:
    """Works out the memory and the traffic that an index needs on a mesh, without the mesh's devices.

    Args:
      index: from `build_index` or `load_index`. Or a number of items, such as 1e9, for an estimate that takes
        their IDs to be uniform.
      config: a YAML mesh config, or the name of a bundled one such as "tpu-v5e-16".
      length: with a number of items, the codes in an ID.
      vocab_size: with a number of items, the codes a level.
      beam_size: the beams of each request.
      batch_size: the requests in a batch; by default, 2 for each device along the `data` and `index` axes.
      memory_budget: the most that the index may take of a device, in bytes or as text such as "2GB".
      device_bytes: as in `place`: keeps only the top levels on the devices, and the rest on the host.
    """
    outline = _outline(index, length, vocab_size)
    if not isinstance(config, MeshConfig):
        config = read_config(config)
    beam_size = check_integer("beam_size", beam_size, 1, MAX_BEAM_SIZE)
    budget = parse_size("memory_budget", memory_budget)
    mesh_shape = config.shape(config.planned_devices)
    shards = mesh_shape["index"]
    if batch_size is None:
        batch_size = _REQUESTS_A_DEVICE * mesh_shape["data"] * shards
    batch_size = check_integer("batch_size", batch_size, 1)

    # The devices that share a copy of the index exchange for all their requests. Each position on the `model`
    # axis has a copy of its own, and repeats that exchange.
    requests = math.ceil(batch_size / mesh_shape["data"])
    beams = math.ceil(beam_size / mesh_shape.get("beam", 1))
    limit = None if device_bytes is None else parse_size("device_bytes", device_bytes)
    shape = TrieShape.for_index(outline, shards, COPY_BYTES, device_bytes=limit)
    row_starts = [part.levels.start for part in shape.on_host if not part.is_pool]
    return Plan(
        num_items=outline.num_items,
        mesh_shape=mesh_shape,
        batch_size=batch_size,
        total_bytes=outline.device_bytes(),
        device_bytes=sum(segment.device_bytes() for segment in shape.segments),
        exchanged_bytes=_exchanged_bytes(shape, requests, beams),
        fewest_shards=_fewest_shards(outline, budget),
        _outline=outline,
        device_levels=min(row_starts, default=outline.length) if shape.on_host else None,
        host_bytes=sum(_host_bytes(outline, part) for part in shape.on_host),
    )


def _outline(index: Index | float, length: int | None, vocab_size: int | None) -> Outline:
    if isinstance(index, Index):
        if length is not None or vocab_size is not None:
            raise ValueError("length and vocab_size go with a number of items; an index has its own")
        return index.outline
    if isinstance(index, bool) or not isinstance(index, numbers.Real):
        raise ValueError(
            f"index must come from build_index or load_index, or be a number of items, not {index!r:.60}"
        )
    if not 1 <= index <= MAX_ITEMS:
        raise ValueError(f"the number of items must be from 1 to {MAX_ITEMS:,}, not {index:g}")
    if length is None or vocab_size is None:
        raise ValueError("with a number of items, give length and vocab_size too")
    return expected_outline(
        int(index), check_integer("length", length, 1, MAX_LENGTH), check_vocab_size(vocab_size)
    )


def _device_bytes(outline: Outline, shards: int) -> int:
    return sum(segment.device_bytes() for segment in divide_trie(outline, shards))


def _host_bytes(outline: Outline, part: HostPart) -> int:
    if part.is_pool:
        return outline.pool_tokens * outline.coding.dtype.itemsize
    return sum(map(outline.level_bytes, part.levels))


def _fewest_shards(outline: Outline, budget: int) -> int | None:
    def fits(shards: int) -> bool:
        addressable = all(segment.capacity <= MAX_SHARD_SLOTS for segment in divide_trie(outline, shards))
        return addressable and _device_bytes(outline, shards) <= budget

    # One shard needs no overlap, so it may fit where two do not. From two on, more shards are never larger.
    shards = 1 if fits(1) else bisect.bisect_left(range(MAX_SHARDS + 1), True, lo=2, key=fits)
    return shards if shards <= MAX_SHARDS else None


def _exchanged_bytes(shape: TrieShape, requests: int, beams: int) -> tuple[int, ...]:
    """A step has two exchanges: it reads what the beams allow, and then follows the chosen edges."""
    sharded = [segment for segment in shape.segments if segment.shards > 1]
    sizes = []
    for level, kinds in enumerate(shape.level_kinds):
        segments = [segment for segment in sharded if level in segment.levels]
        reading_beams = beams if level > 0 else 1  # a search begins with one beam
        reads = reading_beams * sum(_bytes_to_read(segment, kinds) for segment in segments)
        follows = beams * sum(_bytes_to_follow(segment) for segment in segments)
        sizes.append(requests * (reads + follows))
    return tuple(sizes)


def _bytes_to_read(segment: SegmentShape, kinds: LinkKinds) -> int:
    """One beam sends its link, and gets its row's tokens. Of an array of bitmaps, it names one and gets its row."""
    if segment.is_pool:
        return LINK_BYTES + WORD_BYTES
    bitmap_words = _bitmap_arrays(segment) * (1 + kinds.edge_bit_words(segment.coding))
    return LINK_BYTES + WORD_BYTES * (kinds.token_words(segment.coding) + bitmap_words)


def _bytes_to_follow(segment: SegmentShape) -> int:
    """One beam sends its link and a token, names its bitmaps, and gets a link. In the pool it gets a token."""
    if segment.is_pool:
        return LINK_BYTES + WORD_BYTES
    return 2 * LINK_BYTES + WORD_BYTES * (1 + _bitmap_arrays(segment))


def _bitmap_arrays(segment: SegmentShape) -> int:
    return sum(array.packing is Packing.BITMAPS for array in segment.slot_bits)


def expected_outline(items: int, length: int, vocab_size: int) -> Outline:
    """The sizes to expect if IDs are independent and uniform. Lists are indexed by depth, a prefix's length."""
    coding = Coding(vocab_size)
    dense_levels = choose_dense_levels(coding, length, items)

    # The number of items below one prefix is Poisson, with these means.
    log_means = [math.log(items) - depth * math.log(vocab_size) for depth in range(length + 1)]
    means = [math.exp(max(_LEAST_LOG_MEAN, log_mean)) for log_mean in log_means]
    prefixes = [1.0] + [items * _chance_of_any(mean) / mean for mean in means[1:]]  # those that some item has
    ids = prefixes[-1]
    with_one_id = [0.0] + [ids * math.exp(means[-1] - mean) for mean in means[1:]]

    # Below the first prefix that has one ID come rows of one edge, perhaps none, and then a tail.
    one_edge_rows = np.zeros(length)
    tails = np.zeros(length)
    pool_tokens = np.zeros(length)
    for depth in range(length):
        newly_alone = with_one_id[depth + 1] - with_one_id[depth]
        tail_length = coding.kept_tail(length - 1 - depth)
        one_edge_rows[depth + 1 : length - tail_length] += newly_alone
        tails[length - 1 - tail_length] += newly_alone
        if tail_length > coding.tail_capacity:
            pool_tokens[depth] = newly_alone * tail_length

    levels = []
    for depth in range(length):
        rows = round(prefixes[depth] - with_one_id[depth] + one_edge_rows[depth])
        edges = round(prefixes[depth + 1] - with_one_id[depth] + one_edge_rows[depth]) if rows else 0
        at_least = _rows_of_each_width(items / means[depth], _chance_of_any(means[depth + 1]), vocab_size)
        likely_widest = int(np.flatnonzero(at_least >= 0.5).max(initial=0))
        widest = max(min(edges, 2), likely_widest) if rows else 0
        mask_rows = min(rows, round(at_least[coding.mask_slots + 1])) if widest > coding.mask_slots else 0
        level = Level(
            rows=rows,
            edges=edges,
            slots=edges,
            widest=widest,
            widest_list=min(widest, coding.mask_slots) if mask_rows < rows else 0,
            mask_rows=mask_rows,
            tails=round(tails[depth]),
            pool_tokens=round(pool_tokens[depth]),
        )
        if depth < dense_levels:
            slots = edges + rows * coding.header_slots
            level = dataclasses.replace(level, slots=slots, widest_list=0, mask_rows=rows)
        levels.append(level)
    return Outline(
        vocab_size, num_ids=round(ids), num_items=items, dense_levels=dense_levels, levels=tuple(levels)
    )


def _chance_of_any(mean: float) -> float:
    """That a Poisson count is not zero."""
    return -math.expm1(-mean)


def _rows_of_each_width(prefixes: float, chance: float, vocab_size: int) -> np.ndarray:
    """How many of `prefixes` have at least 0, 1, 2, ... children, if each code is a child by `chance`."""
    if chance == 1:
        return np.full(vocab_size + 1, prefixes)
    # The binomial distribution, in logarithms: each term is the one before it times a ratio.
    widths = np.arange(1, vocab_size + 1)
    log_ratios = np.log((vocab_size - widths + 1) / widths) + math.log(chance) - math.log1p(-chance)
    log_childless = math.log(prefixes) + vocab_size * math.log1p(-chance)
    exactly = np.exp(log_childless + np.cumsum(np.append(0, log_ratios)))
    return np.cumsum(exactly[::-1])[::-1]
