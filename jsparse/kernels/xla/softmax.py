"""The cross-entropy of rows of logits, and its gradient in them."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jsparse.kernels.array_types import sum_dtype

MASKED = -1e30
"""A bias that rules an id out."""


def logsumexp(logits: Array) -> Array:
    """Reduce `[tokens, vocabulary]` to `[tokens]`, in float32 or wider."""
    return jax.nn.logsumexp(logits.astype(sum_dtype(logits)), axis=1)


def capped(logits: Array, cap: float | None) -> Array:
    """Apply a soft cap, in float32 or wider, to the logits that are not `MASKED`."""
    wide = logits.astype(sum_dtype(logits))
    return logits if cap is None else jnp.where(wide > MASKED / 2, cap * jnp.tanh(wide / cap), wide)


def through_cap(gradient: Array, capped_logits: Array, cap: float | None) -> Array:
    """Take the `gradient` in what `capped` gave back to the logits."""
    return gradient if cap is None else gradient * jnp.maximum(1 - jnp.square(capped_logits * (1 / cap)), 0)


def losses_and_grad(logits: Array, targets: Array, cap: float | None) -> tuple[Array, Array]:
    """Return each token's loss under a soft `cap`, and its gradient in the type of `logits`.

    Both are zero where the target is negative.
    """
    return _with_normaliser(logits, targets, cap)[:2]


def losses_and_fp8_grad(
    logits: Array, targets: Array, cap: float | None, dtype: DTypeLike, scale: float
) -> tuple[Array, ...]:
    """Return the losses, the gradient as `dtype` in units of `scale`, and the `logsumexp` of the capped logits."""
    losses, gradient, normaliser = _with_normaliser(logits, targets, cap)
    # Without the barrier XLA may drop a cast that is widened again.
    return losses, jax.lax.optimization_barrier((gradient * (1 / scale)).astype(dtype)), normaliser


def _with_normaliser(logits: Array, targets: Array, cap: float | None) -> tuple[Array, Array, Array]:
    counted, z = targets >= 0, capped(logits, cap)
    normaliser, right = logsumexp(z), pick(z, jnp.minimum(targets, logits.shape[1] - 1))
    return jnp.where(counted, normaliser - right, 0), grad(logits, normaliser, targets, counted, cap), normaliser


def pick(logits: Array, columns: Array) -> Array:
    """Pick one logit of each row, in float32 or wider, or zero for a column that is not there."""
    found = jnp.take_along_axis(logits, columns[:, None], axis=1, mode="clip")[:, 0]
    return jnp.where((columns >= 0) & (columns < logits.shape[1]), found, 0).astype(sum_dtype(logits))


def grad(logits: Array, normaliser: Array, columns: Array, counted: Array, cap: float | None) -> Array:
    """Return the probabilities, less 1 at `columns` and taken through the `cap`, in the rows that are `counted`."""
    chosen, z = jnp.arange(logits.shape[1]) == columns[:, None], capped(logits, cap).astype(normaliser.dtype)
    gradient = through_cap(jnp.exp(z - normaliser[:, None]) - chosen, z, cap)
    return jnp.where(counted[:, None], gradient, 0).astype(logits.dtype)
