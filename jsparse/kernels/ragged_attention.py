"""Causal attention within each sequence of packed rows, by cuDNN's ragged layout. It computes nothing between them."""

import jax
import jax.numpy as jnp
from jax import Array

from jsparse.kernels import dispatch

MIN_MEAN_LENGTH = 128
"""cuDNN's workspace has a whole row for each sequence that a row may hold, so many short ones are masked instead."""
MAX_WORKSPACE_TOKENS = 2**17
"""So are those of long rows, where that workspace would outgrow all other activations."""


def suits(q: Array, offsets: Array) -> bool:
    """Tell whether the layout serves `q`. It counts elements in int32."""
    return takes_rows(q.shape[1], offsets.shape[1] - 1) and q.size < 2**31


def takes_rows(tokens: int, segments: int) -> bool:
    """The layout needs Hopper, and room for two sequences."""
    return dispatch.on_hopper() and 2 <= segments <= min(tokens // MIN_MEAN_LENGTH, MAX_WORKSPACE_TOKENS // tokens)


def attend(
    q: Array, k: Array, v: Array, offsets: Array, scale: float | None = None, window: int | None = None
) -> Array:
    """Attend with `q`, `k` and `v` `[batch, tokens, heads, size]`, within the `offsets` of `Segments`.

    The sequences must cover their row, as cuDNN leaves other tokens unwritten. `window` counts the token itself.
    """
    from jsparse.kernels.jax_private import cudnn

    if jax.__version_info__ < (0, 11, 2):  # It finds the keys by the queries' number of heads.
        k, v = (jnp.repeat(part, q.shape[2] // part.shape[2], axis=2) for part in (k, v))
    starts, lengths = jnp.where(offsets < q.shape[1], offsets, -1), jnp.diff(offsets)
    lengths = jnp.where(lengths > 0, lengths, -1)
    return cudnn.dot_product_attention(
        q,
        k,
        v,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=starts,
        kv_offsets=starts,
        scale=scale or q.shape[3] ** -0.5,
        mask_type=cudnn.MaskType.PADDING_CAUSAL,
        sliding_window_length=window,
    )
