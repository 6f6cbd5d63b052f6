"""Configs, the arrangement of devices, placement and plans."""

import dataclasses
import subprocess
import sys

import jax
import numpy as np
import pytest

import static_dist as sd
from static_dist import sharding
from static_dist.sharding import _config, _mesh, _plan, _segment_shape as _cuts
from tests.support import ROOT, catalog, make_mesh


def fullest_device(constraint):
    held = {}
    for leaf in jax.tree.leaves(constraint):
        for shard in leaf.addressable_shards:
            held[shard.device] = held.get(shard.device, 0) + shard.data.nbytes
    return max(held.values())


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_bundled_configs(path):
    config = _config.read_config(path.stem)
    assert config == _config.read_config(path)
    assert np.prod(list(config.shape(config.planned_devices).values())) == config.planned_devices
    if config.platform == "cpu":
        assert dict(sharding.load_mesh(path).shape) == config.mesh


def test_minus_one_takes_the_rest_and_the_way_a_file_is_saved_does_not_matter(tmp_path):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "a.yaml").write_text("platform: cpu\r\nmesh:\r\n  index: 2\r\n  data: -1\r\n", encoding)
        assert dict(sharding.load_mesh(tmp_path / "a.yaml").shape) == {"data": 4, "index": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("platform: cpu\nmesh: {index: 2}\nmehs: 1", "unknown key 'mehs'"),
        ("platform: cpu\nmesh: {idx: 2}", "unknown key 'idx' in mesh"),
        ("platform: cpu\nmesh:\n  index: 2\n  index: 4", "line 4: the key 'index' is there twice"),
        ("platform: cpu\nmesh: {index: 16}", "needs 16 cpu devices, but there are 8"),
        ("platform: cpu\nmesh: {index: 3, data: -1}", "needs a multiple of 3"),
        ("platform: cpu\nmesh: {index: -1, data: -1}", "only one mesh axis can be -1"),
        ("platform: cpu\nmesh: {index: yes}", "mesh.index must be a positive integer"),
        ("platform: cpu\nmesh: {index: 100000}", "at most 256 CPU devices"),
        ("platform: npu\nmesh: {index: 1}", "platform must be one of"),
        ("platform: cpu\nmesh:\n\tindex: 1", "line 3"),
        ("mesh: {index: 1}", "'platform' is missing"),
        ("", "must be a mapping"),
    ],
)
def test_bad_configs(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        sharding.load_mesh(tmp_path / "a.yaml")


def test_importing_starts_no_backend_and_no_extra():
    program = """
import sys, jax, static_dist, static_dist.sharding, static_dist.launch._cli
jax.config.update("jax_num_cpu_devices", 3)
print(jax.device_count(), *{"duckdb", "matplotlib", "pyarrow"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["3"]


@dataclasses.dataclass(frozen=True)
class FakeGpu:
    id: int
    process_index: int
    slice_index: int
    platform: str = "gpu"
    device_kind: str = "gpu"


@pytest.mark.parametrize(("shape", "nodes_a_copy"), [([4, 8], 1), ([8, 4], 1), ([2, 16], 2)])
def test_index_stays_within_a_node_when_it_can(shape, nodes_a_copy):
    devices = [FakeGpu(number, number, number % 4) for number in range(32)]
    for copy in _mesh.arrange(devices, shape):
        assert len({device.slice_index for device in copy}) == nodes_a_copy


@pytest.mark.parametrize("kind", ["uniform", "skewed", "one prefix"])
def test_shards_are_balanced_and_the_plan_gives_their_bytes(kind):
    index = sd.build_index(catalog(kind, 8, 2048, 1_000_000), 2048)
    whole, held = (fullest_device(sharding.place(index, mesh)) for mesh in (None, make_mesh(1, 8)))
    assert held < 1.15 * whole / 8 + 8e6
    assert held == pytest.approx(_plan.bytes_a_device(index._outline, 8), abs=8)
    assert fullest_device(sharding.place(index, make_mesh(1, 8), copy_bytes=0)) < 1.15 * whole / 8


@pytest.mark.parametrize(("length", "vocab_size"), [(8, 2048), (4, 256), (3, 30), (24, 100)])
def test_the_estimate_from_a_count_matches_a_real_index(length, vocab_size):
    real = sd.build_index(catalog("uniform", length, vocab_size, 300_000), vocab_size)._outline
    expected = _plan.expected_outline(300_000, length, vocab_size)
    assert expected.device_bytes() == pytest.approx(real.device_bytes(), rel=0.02)


def test_the_fewest_shards():
    outline = _plan.expected_outline(10**10, 8, 2048)
    shards = _plan.fewest_shards(outline, 4 * 10**9)
    assert _plan.bytes_a_device(outline, shards) <= 4e9 < _plan.bytes_a_device(outline, shards - 1)
    with pytest.raises(ValueError, match=r"needs \d+ shards or more"):
        _cuts.check_cuts(_cuts.cut_index(outline, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"index_axes": "tp"}, "index_axes names 'tp', but the mesh's axes are"),
        ({"batch_axes": "data", "beam_axes": "data"}, "cannot be in both"),
        ({"mesh": "cpu-8"}, "mesh must be a jax.sharding.Mesh"),
    ],
)
def test_bad_placements(options, message):
    with pytest.raises(ValueError, match=message):
        sharding.place(sd.build_index([[1]]), **{"mesh": make_mesh(2, 2)} | options)
