"""Configs, the arrangement of devices, and the axes that `place` uses."""

import dataclasses
import inspect
import subprocess
import sys
import typing

import numpy as np
import pytest

import static_dist as sd
from static_dist import sharding
from static_dist.sharding import _mesh
from tests.support import ROOT, PathModel, catalog, make_mesh

BUNDLED = sorted(ROOT.glob("configs/*.yaml"))
assert BUNDLED


@pytest.mark.parametrize("path", BUNDLED, ids=lambda path: path.stem)
def test_bundled_configs(path):
    config = _mesh.read_config(path.stem)
    assert config == _mesh.read_config(path)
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


def test_the_model_axis_gets_the_fastest_links():
    shape = _mesh.MeshConfig("gpu", {"model": 8, "index": 2, "data": -1}).shape(32)
    assert list(shape.items()) == [("data", 2), ("index", 2), ("model", 8)]
    devices = [FakeGpu(number, number, number % 4) for number in range(32)]
    groups = _mesh.arrange(devices, list(shape.values())).reshape(4, 8)
    assert [len({device.slice_index for device in group}) for group in groups] == [1] * 4


@pytest.mark.exact
def test_requests_are_not_split_over_a_configs_model_axis():
    ids = catalog("skewed", 3)
    model = PathModel(40, batch=8)
    constraint = sharding.place(sd.build_index(ids, 40), sharding.load_mesh("cpu-model"), copy_bytes=0)
    result = model.search(constraint, beam_size=4)
    model.check(result, ids, 4)
    assert {len(shard.data) for shard in result.tokens.addressable_shards} == {4}


@pytest.mark.parametrize(
    ("names", "options", "requests_a_device"),
    [
        (("data", "index", "model"), {}, 2),
        (("data", "index", "model"), {"batch_axes": ("data", "index", "model")}, 1),
        (("replica", "index", "model"), {}, 1),  # not a config's mesh
    ],
)
def test_the_default_batch_axes(names, options, requests_a_device):
    constraint = sharding.place(sd.build_index([[1]]), make_mesh(2, 2, 2, names=names), **options)
    assert {len(shard.data) for shard in constraint.start(8).addressable_shards} == {requests_a_device}


def test_editors_see_the_keywords_of_place():
    real = inspect.signature(sharding.place).parameters
    for_an_index, *for_constraints = (
        inspect.signature(each).parameters for each in typing.get_overloads(sharding.place)
    )
    assert [(name, each.default) for name, each in for_an_index.items()] == [
        (name, each.default) for name, each in real.items()
    ]
    assert [list(each) for each in for_constraints] == [["index", "mesh", "batch_axes", "beam_axes"]] * 2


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
