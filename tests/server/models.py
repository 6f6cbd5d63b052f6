"""A factory for `serve --model`, with hooks by which a test holds up or breaks a batch or a check.

The environment variable GATES names a folder. A request whose id begins with "hold" keeps its batch waiting, and
one whose id begins with "slow" its check, for as long as a file of the id's name is there. Each leaves a file
ID.reached. While there is a file "compile", a new index waits to be compiled. A request whose id is "lagging" or
"broken" is refused by every process but process 0.
"""

import dataclasses
import os
import time
from pathlib import Path

import jax
import numpy as np

from static_dist.retrieval import Engine
from tests.launch import models


def toy(index, mesh):
    if "GATES" in os.environ and not hasattr(Engine, "is_hooked"):
        Engine.is_hooked = True
        _hook(Path(os.environ["GATES"]))
    return models.toy(index, mesh)


def without_last_code(index, mesh):
    token_map = np.tile(np.arange(index.vocab_size), (index.length, 1))
    token_map[:, -1] = -1
    return dataclasses.replace(toy(index, mesh), token_map=token_map)


def _hook(gates):
    dispatch = Engine.dispatch
    check = Engine.check
    compile_batch = Engine.compile
    with_rules = Engine._with_rules

    def wait_at(name):
        if (gates / name).exists():
            (gates / f"{name}.reached").touch()
        while (gates / name).exists():
            time.sleep(0.02)

    def hooked_dispatch(engine, batch):
        for ready in batch.requests:
            if str(ready.request.id).startswith("hold"):
                wait_at(ready.request.id)
            if ready.request.id == "break":
                raise RuntimeError(f"the model broke on {ready.tokens}")
        return dispatch(engine, batch)

    def hooked_check(engine, fields, number=0, tokens=None, defers=None):
        if isinstance(fields, dict) and str(fields.get("id")).startswith("slow") and tokens is None:
            wait_at(fields["id"])
        return check(engine, fields, number, tokens, defers)

    def hooked_compile(engine, batch):
        wait_at("compile")
        return compile_batch(engine, batch)

    def hooked_with_rules(engine, ready, defers):
        request = ready.request
        if request.id == "lagging" and request.where and not jax.process_index():
            time.sleep(0.05)  # so that the others are asked before its batch
        if request.id in ("lagging", "broken") and jax.process_index():
            raise ValueError("where ran for too long") if request.id == "lagging" else MemoryError(request.id)
        return with_rules(engine, ready, defers)

    Engine._with_rules = hooked_with_rules
    Engine.dispatch = hooked_dispatch
    Engine.check = hooked_check
    Engine.compile = hooked_compile
