"""Dropout whose masks do not depend on how a batch is cut into micro-batches or spread over devices."""

import jax
import jax.numpy as jnp
from jax import Array


def fold_each(keys: Array, numbers: Array) -> Array:
    """Keys `[...]` and integers `[n]` -> a key for every pair, `[..., n]`."""
    fold = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)), (0, None))
    return fold(keys.ravel(), numbers).reshape(*keys.shape, len(numbers))


def dropout(x: Array, rate: float, keys: Array | None) -> Array:
    """Zero a share `rate` of `x` and scale up the rest. `keys` has the leading axes of `x`; `None` drops none."""
    if keys is None or not rate:
        return x
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, jnp.float32(1 - rate), x.shape[keys.ndim :]))(keys.ravel())
    return jnp.where(keep.reshape(x.shape), x / (1 - rate), 0)
