"""Causal self-attention, split by head under tensor parallelism."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jsparse.chunks.layer import ChunkLinear, Linear
from jsparse.kernels import dispatch, ragged_attention
from jsparse.kernels.dtypes import sum_dtype
from jsparse.models.dropout import dropout, fold_each
from jsparse.models.norm import Norm
from jsparse.models.segments import Segments
from jsparse.ops.fused import products_apart
from jsparse.parallel.axis import Axis
from jsparse.parallel.layers import column_parallel, pieces, row_parallel
from jsparse.parallel.split import Split


class KeysValues(NamedTuple):
    """Both `[batch, context, key/value heads, head size]`."""

    k: Array
    v: Array


class Attention(nnx.Module):
    """The rows of `c_attn` are all of q, then k, then v, each head by head."""

    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int,
        *,
        use_bias: bool,
        rope_frequencies: tuple[float, ...] | None,
        qk_norm_eps: float | None,
        dropout_rate: float,
        axis: Axis,
        implementation: str | None = None,
        linear: Callable[..., Any] = ChunkLinear,
        rngs: nnx.Rngs,
    ) -> None:
        self.head_size = size = width // heads
        self.parts = width, kv_heads * size, kv_heads * size
        self.c_attn = linear(width, sum(self.parts), use_bias=use_bias, rngs=rngs)
        self.c_proj = linear(width, width, use_bias=use_bias, rngs=rngs)
        self.q_norm, self.k_norm = (
            None
            if qk_norm_eps is None
            else Norm(size, centred=False, eps=qk_norm_eps, axis=axis, implementation=implementation)
            for _ in "qk"
        )
        self.rope_frequencies, self.dropout_rate, self.axis = rope_frequencies, dropout_rate, axis

    def splits(self) -> dict[str, Split]:
        return {"c_attn": Split(0, self.parts), "c_proj": Split(1, self.parts[:1])}

    def __call__(
        self, x: Array, positions: Array, keys: Array | None, past: KeysValues | None, segments: Segments | None = None
    ) -> tuple[Array, KeysValues | None]:
        """`x` is `[batch, tokens, width]` at the consecutive `positions`; `keys` `[batch]` turn dropout on.

        With `past`, the tokens also attend to it, and it comes back with their keys and values written in. With
        `segments`, a token attends only to its own, and is rotated by its place there.
        """
        layer, qkv = self.c_attn, pieces(column_parallel(self.c_attn, x, self.axis), self.parts)
        splits_for_free = self.q_norm is not None or self.rope_frequencies is not None
        if isinstance(layer, Linear) and not (splits_for_free or layer.fp8):
            qkv = products_apart(qkv, x, layer.matrix, layer.bias_value)
        q, k, v = (piece.reshape(*x.shape[:2], -1, self.head_size) for piece in qkv)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rope_frequencies is not None:
            places = positions if segments is None else segments.positions
            q, k = (_rotate(part, places, self.rope_frequencies) for part in (q, k))
        if past is not None:
            k, v = past = KeysValues(
                *(lax.dynamic_update_slice_in_dim(a, b, positions[0], 1) for a, b in zip(past, (k, v), strict=True))
            )
        if keys is not None and self.dropout_rate:
            heads = self.axis.index() * q.shape[2] + jnp.arange(q.shape[2])
            y = _attend(q, k, v, positions, self.dropout_rate, fold_each(keys, heads), segments)
        elif past is None and can_fuse(q.shape[1], self.head_size, q.dtype):
            y = _fused(q, k, v, segments)
        else:
            y = _attend(q, k, v, positions, 0, None, segments)
        return row_parallel(self.c_proj, y.reshape(*x.shape[:2], -1), self.axis), past


def can_fuse(tokens: int, head_size: int, dtype: np.dtype) -> bool:
    """cuDNN's limits. It must also be installed, which it is not where a step is only lowered for a GPU."""
    fits = dtype.itemsize == 2 and head_size % 8 == 0 and head_size <= 128 and tokens > 1
    return fits and dispatch.on_nvidia() and jax.default_backend() == "gpu"


def _fused(q: Array, k: Array, v: Array, segments: Segments | None) -> Array:
    """JAX refuses to differentiate cuDNN's attention at an odd length, so that gets a token which no other sees."""
    if segments is not None and segments.offsets is not None and ragged_attention.suits(q, segments.offsets):
        return ragged_attention.attend(q, k, v, segments.offsets)
    tokens = q.shape[1]
    q, k, v = (jnp.pad(part, ((0, 0), (0, tokens % 2), (0, 0), (0, 0))) for part in (q, k, v))
    mask = None if segments is None else jnp.pad(segments.mask(), ((0, 0), *[(0, tokens % 2)] * 2), "edge")[:, None]
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, implementation="cudnn")[:, :tokens]


def _attend(
    q: Array, k: Array, v: Array, positions: Array, rate: float, keys: Array | None, segments: Segments | None
) -> Array:
    """Attention that holds its probabilities, so they can be dropped. `keys` is `[batch, heads]`.

    On a CPU it is faster to put the heads first than to leave that to the products, and to add the mask than to select.
    """
    batch, tokens, heads, size = q.shape
    q, k, v = (part.swapaxes(1, 2) for part in (q, k, v))
    grouped = q.reshape(batch, k.shape[1], -1, size)  # The queries of all heads that share these keys.
    mask = jnp.where(jnp.arange(k.shape[2]) <= jnp.tile(positions, heads // k.shape[1])[:, None], 0, -jnp.inf)
    if segments is not None:
        mask = jnp.where(jnp.tile(segments.mask(), (1, heads // k.shape[1], 1)), mask, -jnp.inf)[:, None]
    scores = jnp.einsum("bktd,bksd->bkts", grouped, k, preferred_element_type=sum_dtype(q))
    weights = _softmax(scores * size**-0.5 + mask)
    weights = dropout(weights.reshape(batch, heads, tokens, -1), rate, keys).reshape(weights.shape)
    return (weights.astype(v.dtype) @ v).reshape(q.shape).swapaxes(1, 2)


@jax.custom_jvp
def _softmax(x: Array) -> Array:
    """The backward pass reads only the result. JAX's own keeps the exponentials too."""
    return jax.nn.softmax(x)


@_softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y, (dx,) = _softmax(*primals), tangents
    return y, y * (dx - jnp.sum(y * dx, axis=-1, keepdims=True))


def _rotate(x: Array, positions: Array, frequencies: tuple[float, ...]) -> Array:
    """Rotary positions on `[batch, tokens, heads, size]`, pairing feature `i` with `i + size / 2`."""
    dtype = sum_dtype(x)
    angles = positions[..., None, None].astype(dtype) * np.asarray(frequencies, dtype)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x.astype(dtype), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
