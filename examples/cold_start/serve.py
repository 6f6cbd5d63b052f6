"""The trained recommender, for `static-dist decode --model=examples.cold_start.serve:factory`."""

import os

import numpy as np
from jax.sharding import Mesh

import static_dist as sd
from examples.cold_start import recommender, rqvae
from static_dist.launch import Model


def factory(index: sd.Index, mesh: Mesh) -> Model:
    """A prompt is the codes of the user's items, oldest first."""
    params = dict(np.load(os.environ.get("COLD_START_WEIGHTS", "cold-start/weights.npz")))
    return Model(params=params, prefill=recommender.prefill, step=recommender.step, vocab_size=rqvae.CODES)
