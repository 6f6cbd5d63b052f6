"""How a constraint asks the host a question from inside a compiled program."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# On the CPU, JAX 0.10 hands the copy of a callback's argument of 100 KiB or more to the threads that run the devices.
# When they are all busy, in this callback or waiting for it, nothing is left to make the copy.
_PIECE_BYTES = 96 * 1024


def ask_host(
    answer: Callable[[np.ndarray], np.ndarray], result: jax.ShapeDtypeStruct, message: jax.Array
) -> jax.Array:
    """`answer(message)`, by one callback. Each array that a callback takes has a cost, so pack all in `message`."""
    shape = message.shape

    def joined(*pieces: jax.Array) -> np.ndarray:
        return answer(np.concatenate(pieces, axis=None).reshape(shape))

    def send(message: jax.Array, count: int = 1) -> jax.Array:
        pieces = jnp.array_split(message.ravel(), count) if count > 1 else [message]
        return jax.pure_callback(joined, result, *pieces, vmap_method="sequential")

    if message.nbytes <= _PIECE_BYTES:
        return send(message)
    in_pieces = functools.partial(send, count=-(-message.nbytes // _PIECE_BYTES))
    return lax.platform_dependent(message, cpu=in_pieces, default=send)
