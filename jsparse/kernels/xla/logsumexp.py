"""The normaliser of a softmax."""

import jax
from jax import Array

from jsparse.layouts.chunks import sum_dtype


def logsumexp(logits: Array) -> Array:
    """`[tokens, vocabulary]` -> `[tokens]`, in float32 or wider."""
    return jax.nn.logsumexp(logits.astype(sum_dtype(logits)), axis=1)
