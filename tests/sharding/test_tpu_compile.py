"""Compiles the search for TPU slices, and runs nothing. Needs the tpu extra: see `make test-tpu`."""

import importlib.util
import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the tpu extra")

CHIP_BYTES = {"tpu-v5e-16": 15.75 * 2**30, "tpu-v6e-256": 31.24 * 2**30, "tpu-v6e-2x16": 31.24 * 2**30}


def without_network(command):
    permitted = subprocess.run("unshare -n true", shell=True, capture_output=True).returncode == 0
    return ["unshare", "-n", *command] if permitted else command


@pytest.mark.parametrize("items", ["1e9", "1e10"])
@pytest.mark.parametrize("config", CHIP_BYTES)
def test_the_search_fits_as_planned(config, items):
    command = [sys.executable, "-m", "static_dist.launch", "plan", "--compile", f"--config={config}"]
    report = subprocess.check_output(without_network([*command, f"--items={items}"]), text=True)
    planned, arguments, scratch = (int(n.replace(",", "")) for n in re.findall(r"\(([\d,]+) bytes\)", report))
    assert planned == pytest.approx(arguments, rel=0.05)
    assert arguments + scratch < CHIP_BYTES[config]
    # The smallest large array, the tokens, is a fifth of a shard.
    assert scratch < planned / 6
    assert "all-gather" in report
