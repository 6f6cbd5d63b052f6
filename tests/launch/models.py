"""Factories for `decode --model`. The environment variable FAULT says what the last process does."""

import dataclasses
import os
import time

import jax
import jax.numpy as jnp

from static_dist.launch import Model, _requests
from tests.support import STATES, PathModel, path_step


def prefill(table, prompts, lengths):
    paths = (prompts.sum(1) + lengths) % STATES
    return table[paths], table, paths


def toy(index, mesh):
    if jax.process_index() == jax.process_count() - 1 and "FAULT" in os.environ:
        _arm(os.environ["FAULT"])
    return Model(params=PathModel(index.vocab_size, 1).table, prefill=prefill, step=path_step, vocab_size=999)


def wrong_shape(index, mesh):
    return dataclasses.replace(toy(index, mesh), step=lambda params, cache, *_: (jnp.zeros(3), cache))


def _arm(fault):
    """Strikes when the batch with request 24 is due."""
    width = _requests.padded_width

    def struck(batch):
        if batch[0].id == 24:
            if fault == "raise":
                raise RuntimeError("the model broke")
            if fault == "hang":
                time.sleep(600)
            os.kill(os.getpid(), 9)
        return width(batch)

    _requests.padded_width = struck
