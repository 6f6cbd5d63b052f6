"""A condition selects the same items in a build, as a subset, in a request and in plain Python."""

import os
import subprocess
import sys

import pytest

from tests.sql.conditions import check_every_way
from tests.support import ROOT


def test_random_conditions(tmp_path):
    check_every_way(tmp_path, "parquet", seed=0, count=12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("zone", "suffix"), [("America/Los_Angeles", "csv"), ("Asia/Kathmandu", "parquet"), ("UTC", "jsonl")]
)
def test_random_conditions_in_a_time_zone(tmp_path, zone, suffix):
    """DuckDB reads the machine's zone once in a process."""
    program = (
        "import pathlib, sys; from tests.sql.conditions import check_every_way; "
        "check_every_way(pathlib.Path(sys.argv[1]), sys.argv[2], seed=sys.argv[3], count=31)"
    )
    command = [sys.executable, "-c", program, tmp_path, suffix, zone]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"TZ": zone}, check=True)
