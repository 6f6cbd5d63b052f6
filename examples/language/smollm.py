"""SmolLM2 as a model factory. `decode --checkpoint=NAME` does the same with no code."""

import os

from jax.sharding import Mesh

import static_dist as sd
from static_dist import models
from static_dist.launch import Model

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def factory(allowed: sd.Index | sd.Constraint, mesh: Mesh) -> Model:
    """For `static-dist decode --model=examples.language.smollm:factory`. LANGUAGE_MODEL names another checkpoint."""
    return models.load_checkpoint(os.environ.get("LANGUAGE_MODEL", DEFAULT), mesh=mesh).model(allowed)
