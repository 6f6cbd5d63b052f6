"""The training loop that the RQ-VAE and the recommender share."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from tqdm import trange


def fit(
    name: str,
    loss: Callable[[Any, Any], jax.Array],
    params: Any,
    batch_of: Callable[[np.random.Generator], Any],
    *,
    steps: int,
    rate: float,
    decay: float,
) -> Any:
    """Minimizes `loss(params, batch)` by AdamW."""
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 20, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, weight_decay=decay))

    @jax.jit
    def update(params: Any, state: Any, batch: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(params, batch)
        changes, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, changes), state, value

    rng = np.random.default_rng(0)
    state = optimizer.init(params)
    for _ in (bar := trange(steps, desc=name)):
        params, state, value = update(params, state, batch_of(rng))
        bar.set_postfix(loss=f"{value:.3f}", refresh=False)
    return jax.device_get(params)


def weights(rng: np.random.Generator, *shape: int, scale: float = 1) -> np.ndarray:
    """A matrix, or a stack of them, that keeps the size of its input."""
    return rng.standard_normal(shape, np.float32) * np.float32(scale * shape[-2] ** -0.5)
