"""Compiles the search for TPU slices, and runs nothing. Needs the tpu extra: see `make test-tpu`."""

import importlib.util

import pytest

from tests.sharding import compiling

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the tpu extra")

CHIP_BYTES = {"tpu-v5e-16": 15.75 * 2**30, "tpu-v6e-256": 31.24 * 2**30, "tpu-v6e-2x16": 31.24 * 2**30}


@pytest.mark.parametrize("items", ["1e9", "1e10"])
@pytest.mark.parametrize("config", CHIP_BYTES)
def test_the_search_fits_as_planned(config, items):
    report = compiling.plan_report(config, f"--items={items}")
    compiling.check_fit(report, CHIP_BYTES[config])
    assert "all-gather" in report["collectives"]


@pytest.mark.parametrize("config", CHIP_BYTES)
def test_the_search_fits_with_a_checkpoints_model(config, tmp_path):
    compiling.write_checkpoint(tmp_path)
    report = compiling.plan_report(config, "--items=1e9", f"--checkpoint={tmp_path}")
    compiling.check_fit(report, CHIP_BYTES[config])
    assert "all-gather" in report["collectives"]


@pytest.mark.parametrize("config", CHIP_BYTES)
def test_the_launchers_own_collectives(config):
    compiling.check_launcher_collectives(config)
