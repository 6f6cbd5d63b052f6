"""A constraint as a user would write it, with a state that is a dictionary."""

import dataclasses

import jax
import jax.numpy as jnp

import static_dist as sd
from tests import checkpoints


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NoRepeats(sd.Constraint):
    """No code twice in one ID."""

    length = checkpoints.LENGTH
    vocab_size = checkpoints.CODES
    end_token = None

    def start(self, batch_size, beams=1):
        return {"used": jnp.zeros((batch_size, beams, self.vocab_size), bool)}

    def mask(self, state, *, position=None):
        return ~state["used"]

    def advance(self, state, tokens, *, position=None):
        return {"used": state["used"] | jax.nn.one_hot(tokens, self.vocab_size, dtype=bool)}
