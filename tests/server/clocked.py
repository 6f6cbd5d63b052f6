"""A factory for `--model` that also sets the clock: to the day in the file `clock`, beside the folder GATES.

Every process but process 0 is a year ahead.
"""

import os
from pathlib import Path

import jax

from static_dist import sharding
from static_dist._base import _process
from tests.launch import models

DAY = 86_400


def toy(index, mesh):
    clock = Path(os.environ["GATES"]).parent / "clock"
    _process.system_seconds = lambda: DAY * (int(clock.read_text()) + 365 * jax.process_index())
    return models.toy(index, mesh)


def restricting(index, mesh):
    """It also notes which items `restrict` allows in this process."""
    model = toy(index, mesh)
    placed = sharding.place(index, mesh).restrict(subsets=["fresh"] * mesh.size)
    items = placed.items([[[day, 0] for day in range(8)]] * mesh.size)[0]
    seen = Path(os.environ["GATES"]).with_name(f"seen{jax.process_index()}")
    seen.write_text(str([item for own in items for item in own]))
    return model
