"""DeltaNet's causal convolution of each channel, and the activation that makes heads of its result."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsparse.kernels.array_types import sum_dtype

_EPS = 1e-6


class Part(NamedTuple):
    """Neighbouring channels, which become `heads` of one `size`."""

    heads: int
    size: int
    length: float | None
    """The length that each head is brought to, if any."""

    def activated(self, y: Array) -> Array:
        """The last axis of `y` is one head."""
        y = jax.nn.silu(y)
        return y if self.length is None else y * (self.length * lax.rsqrt((y * y).sum(-1)[..., None] + _EPS))


def convolve(history: Array, taps: Array, places: Array | None) -> Array:
    """Apply `taps` `[n, channels]` to `history` `[batch, n - 1 + tokens, channels]`, in float32 or wider.

    A token reads no further back than its number in `places` `[batch, tokens]`.
    """
    y, back = jnp.zeros((), sum_dtype(history)), len(taps) - 1
    for tap in range(back + 1):
        term = taps[tap].astype(y.dtype) * history[:, tap : history.shape[1] - back + tap]
        y += term if places is None else jnp.where(places[..., None] >= back - tap, term, 0)
    return y


def heads_after(history: Array, taps: Array, places: Array | None, parts: tuple[Part, ...]) -> list[Array]:
    """Return each of the `parts` of what `convolve` gives, as `[batch, tokens, heads, size]`."""
    y, results = convolve(history, taps, places), []
    for part in parts:
        own, y = jnp.split(y, [part.heads * part.size], axis=-1)
        results.append(part.activated(own.reshape(*own.shape[:2], part.heads, part.size)).astype(history.dtype))
    return results
