"""The cross-entropy of rows of logits, and its gradient in them."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jsparse.kernels.array_types import sum_dtype


def logsumexp(logits: Array) -> Array:
    """Reduce `[tokens, vocabulary]` to `[tokens]`, in float32 or wider."""
    return jax.nn.logsumexp(logits.astype(sum_dtype(logits)), axis=1)


def losses_and_grad(logits: Array, targets: Array) -> tuple[Array, Array]:
    """Return each token's loss, and its gradient in the type of `logits`.

    Both are zero where the target is negative.
    """
    return _from_normaliser(logits, targets, logsumexp(logits))


def losses_and_fp8_grad(logits: Array, targets: Array, dtype: DTypeLike, scale: float) -> tuple[Array, ...]:
    """Return the losses, the gradient as `dtype` in units of `scale`, and the `logsumexp`."""
    normaliser = logsumexp(logits)
    losses, gradient = _from_normaliser(logits, targets, normaliser)
    # Without the barrier XLA may drop a cast that is widened again.
    return losses, jax.lax.optimization_barrier((gradient * (1 / scale)).astype(dtype)), normaliser


def _from_normaliser(logits: Array, targets: Array, normaliser: Array) -> tuple[Array, Array]:
    counted = targets >= 0
    right = pick(logits, jnp.minimum(targets, logits.shape[1] - 1))
    return jnp.where(counted, normaliser - right, 0), grad(logits, normaliser, targets, counted)


def pick(logits: Array, columns: Array) -> Array:
    """Pick one logit of each row, in float32 or wider, or zero for a column that is not there."""
    found = jnp.take_along_axis(logits, columns[:, None], axis=1, mode="clip")[:, 0]
    return jnp.where((columns >= 0) & (columns < logits.shape[1]), found, 0).astype(sum_dtype(logits))


def grad(logits: Array, normaliser: Array, columns: Array, counted: Array) -> Array:
    """Return the probabilities, less 1 at `columns`, in the rows that are `counted`."""
    chosen = jnp.arange(logits.shape[1]) == columns[:, None]
    probabilities = jnp.exp(logits.astype(normaliser.dtype) - normaliser[:, None])
    return jnp.where(counted[:, None], probabilities - chosen, 0).astype(logits.dtype)
