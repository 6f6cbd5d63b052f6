"""Factories for `decode --model`. The environment variable FAULT says what the last process does."""

import dataclasses
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from static_dist.launch import Model
from static_dist.retrieval import Engine
from tests.support import STATES, PathModel, path_step


def prefill(table, prompts, lengths):
    paths = (prompts.sum(1) + lengths) % STATES
    return table[paths], table, paths


def toy(index, mesh):
    """WEIGHTS, in the environment, stands for the file that a real factory would load."""
    if jax.process_index() == jax.process_count() - 1 and "FAULT" in os.environ:
        _arm(os.environ["FAULT"])
    table = PathModel(index.vocab_size, 1, seed=int(os.environ.get("WEIGHTS", 0))).table
    return Model(params=table, prefill=prefill, step=path_step, vocab_size=999)


def split_toy(index, mesh):
    """The same model, with weights that no one device holds."""
    model = toy(index, mesh)
    split = NamedSharding(mesh, PartitionSpec(None, "index"))
    table = jax.make_array_from_callback(model.params.shape, split, model.params.__getitem__)
    return dataclasses.replace(model, params=table)


def toy_logits(vocab_size, prompt):
    """`logits_after` for the references, given a prompt to `toy`."""
    return PathModel(vocab_size, 1).logits_after(int(np.sum(prompt) + len(prompt)) % STATES)


def wrong_shape(index, mesh):
    return dataclasses.replace(toy(index, mesh), step=lambda params, cache, *_: (jnp.zeros(3), cache))


def not_a_model(index, mesh):
    return {}


def _arm(fault):
    """Strikes when the batch with request 24 is due, or when that request is checked."""
    dispatch = Engine.dispatch
    check = Engine.check

    def refusing(engine, request, number):
        if fault == "refuse" and number == 24:
            raise ValueError("where ran for more than 5 s")
        return check(engine, request, number)

    def struck(engine, batch):
        if batch.requests[0].number == 24:
            if fault == "raise":
                raise RuntimeError("the model broke")
            if fault == "hang":
                time.sleep(600)
            os.kill(os.getpid(), 9)
        return dispatch(engine, batch)

    Engine.dispatch = struck
    Engine.check = refusing
