"""Causal self-attention, split by head under tensor parallelism."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike

from jsparse.config.model import GPTConfig
from jsparse.config.rotary import Rotary
from jsparse.kernels import dispatch, ragged_attention
from jsparse.kernels.array_types import sum_dtype
from jsparse.layers.linear import Linear, takes_fp8_input
from jsparse.layers.parallel import column_parallel, row_parallel
from jsparse.layers.spec import DEFAULT_LAYERS
from jsparse.models.dropout import dropout, fold_each
from jsparse.models.norm import Norm, NormAcrossHeads
from jsparse.models.segments import Segments
from jsparse.models.slots import Slots
from jsparse.ops import attention
from jsparse.ops.activations import soft_cap
from jsparse.ops.fp8 import quantize_by_token
from jsparse.ops.fused import split_matmul
from jsparse.parallel.axis import Axis
from jsparse.parallel.split import Split, SplitModule, pieces

QUERY_TILE, FUSED_QUERY_TILE = 256, 1024
LONGEST_WHOLE = 2048
"""Up to this length a row's scores or mask are one tile. No longer row has an array of tokens by tokens."""
_PROJECTIONS = {1: "c_q", 2: "c_qk", 3: "c_attn"}
_WIDEST_HELD = 256
"""No fused kernel takes wider heads, so their probabilities are computed again rather than kept."""


class KeysValues(NamedTuple):
    """Both `[batch, context, key/value heads, head size]`."""

    k: Array
    v: Array


class Current(NamedTuple):
    """The keys and values of just the tokens at hand, which a block without a cache lends to later ones."""

    k: Array
    v: Array


Seen = KeysValues | Slots | Current


class Scoring(NamedTuple):
    scale: float | None
    softcap: float | None
    window: int | None
    sinks: Array | None = None
    """`[heads]`: a further score in each softmax, which belongs to no key."""


class Sinks(SplitModule):
    """Each head's sink, of which a shard holds those of its own heads."""

    def __init__(self, heads: int) -> None:
        self.logits, self.heads = nnx.Param(jnp.zeros(heads, jnp.float32)), heads

    def splits(self) -> dict[str, Split]:
        return {"logits": Split(0, (self.heads,))}


class Attention(nnx.Module):
    """The rows of `c_attn` are all of q, then k, then v, each head by head. A head's gate follows its q.

    In its place, a block whose keys are its values too has `c_qk`, and one that borrows both has `c_q`.
    """

    def __init__(
        self,
        config: GPTConfig,
        layer: int = 0,
        *,
        axis: Axis,
        implementation: str | None = None,
        linear: Callable[..., Any] = DEFAULT_LAYERS.block_linear,
        rngs: nnx.Rngs,
    ) -> None:
        kind = config.kind(layer)
        self.head_size, self.parts, self.gated = kind.head_size, kind.parts, config.attention_gate
        width, queries = config.n_embd, kind.mixed_width
        by_head, by_column = Split(0, self.parts), Split(1, (queries,))
        name, biased = _PROJECTIONS[len(self.parts)], config.has_bias("qkv")
        projection = linear(width, sum(self.parts), use_bias=biased, split=by_head, name=f"attn.{name}", rngs=rngs)
        setattr(self, name, projection)
        self.c_proj = linear(
            queries, width, use_bias=config.has_bias("output"), split=by_column, name="attn.c_proj", rngs=rngs
        )
        norm = functools.partial(
            NormAcrossHeads if config.qk_norm_across_heads else Norm,
            centred=False,
            eps=config.norm_eps,
            zero_centered=config.zero_centered_norm,
            axis=axis,
            implementation=implementation,
        )
        self.q_norm, self.k_norm = (
            norm(width if config.qk_norm_across_heads else self.head_size) if config.use_qk_norm and width else None
            for width in (queries, 0 if kind.borrows else self.parts[1])
        )
        self.value_eps, self.lends = config.norm_eps if config.use_v_norm else None, kind.lends
        self._scoring = Scoring(config.attention_scale, config.attention_softcap, kind.window)
        self.sinks = Sinks(config.n_head) if config.attention_sinks else None
        self.rotary, self.dropout_rate, self.axis = kind.rotary, config.attention_dropout, axis
        self.implementation = implementation
        self.growth, self.original_positions = config.query_growth, config.rope_original_positions or 1

    @property
    def scoring(self) -> Scoring:
        return self._scoring if self.sinks is None else self._scoring._replace(sinks=self.sinks.logits[...])

    @property
    def projection(self) -> Any:
        """The layer that reads the input."""
        return getattr(self, _PROJECTIONS[len(self.parts)])

    def __call__(
        self,
        x: Any,
        positions: Array,
        keys: Array | None,
        past: Seen | None,
        segments: Segments | None = None,
        total: ArrayLike | None = None,
    ) -> tuple[Array, Seen | None]:
        """`x` is `[batch, tokens, width]` at the consecutive `positions`; `keys` `[batch]` turn dropout on.

        With `past`, the tokens also attend to it, and it comes back with their keys and values written in. `total`
        is the length of the text, if it goes on after these tokens. With `segments`, a token attends only to its own,
        and is rotated by its place there. With `Slots`, each row has its own `positions`. A block that borrows
        reads its lender's `past`, and returns none.
        """
        q, *own = self._project(x)
        if self.gated:
            q, gate = jnp.split(q.reshape(*q.shape[:2], -1, 2 * self.head_size), 2, axis=-1)
        q, *k = self._placed([q, *own[:1]], positions, segments, total)
        seen = _with(past, k[0], self._values(own[-1]), positions) if own else past
        assert seen is not None
        if isinstance(seen, Slots):
            y = seen.attend(q, positions, self.scoring)
        else:
            y = self._mix(q, seen.k, seen.v, positions, keys, segments, cached=isinstance(seen, KeysValues))
        if self.gated:
            y = _gated(y, gate)
        mixed: Any = y.reshape(*y.shape[:2], -1)
        if takes_fp8_input(self.c_proj, mixed):
            mixed = quantize_by_token(mixed, self.implementation)
        return row_parallel(self.c_proj, mixed, self.axis), seen if own and (self.lends or past is not None) else None

    def _placed(
        self, qk: list[Array], positions: Array, segments: Segments | None, total: ArrayLike | None
    ) -> list[Array]:
        """Normalise and rotate the queries, and the keys if there are any."""
        qk = [part if norm is None else norm(part) for part, norm in zip(qk, (self.q_norm, self.k_norm), strict=False)]
        if self.rotary is None:
            return qk
        places = positions if segments is None else segments.positions
        if self.rotary.short_length is not None and total is None:
            total = positions[-1] + 1 if segments is None else segments.lengths()
        q, *k = (_rotate(part, places, self.rotary, total) for part in qk)
        if self.growth:
            scale = 1 + self.growth * jnp.log1p((places // self.original_positions).astype(sum_dtype(q)))
            q = (q * scale[..., None, None]).astype(q.dtype)
        return [q, *k]

    def _values(self, v: Array) -> Array:
        return v if self.value_eps is None else _of_unit_size(v, self.value_eps)

    def _project(self, x: Any) -> list[Array]:
        """Compute those of q, k and v that the block makes, each `[batch, tokens, heads, head size]`."""
        layer = self.projection
        qkv = pieces(column_parallel(layer, x, self.axis), self.parts)
        splits_for_free = self.q_norm is not None or self.rotary is not None
        if isinstance(layer, Linear) and layer.fusable and not splits_for_free:
            qkv = split_matmul(qkv, x, layer.matrix, layer.bias_value)
        return [piece.reshape(*piece.shape[:2], -1, self.head_size) for piece in qkv]

    def _mix(
        self,
        q: Array,
        k: Array,
        v: Array,
        positions: Array,
        keys: Array | None,
        segments: Segments | None,
        *,
        cached: bool,
    ) -> Array:
        """Attend by the fastest implementation that serves the case."""
        scoring, tokens = self.scoring, q.shape[1]
        if keys is not None and self.dropout_rate:
            keys = fold_each(keys, self.axis.index() * q.shape[2] + jnp.arange(q.shape[2]))
        else:
            keys = None
        if keys is None and not cached and scoring.softcap is None:
            seen = 0 if segments else min(tokens, scoring.window or tokens)  # Packed records are taken to be short.
            if attention.suits(q, seen, self.implementation):
                return _by_own_kernels(q, k, v, scoring, segments)
            if can_fuse(tokens, self.head_size, q.dtype) and self.sinks is None:
                return _fused(q, k, v, scoring, segments)
        special = always_tiled(scoring.softcap, scoring.window, self.sinks is not None, self.head_size)
        if tokens > LONGEST_WHOLE or (special and keys is None and not cached):
            before = positions[0] if cached else 0
            return _attend_in_tiles(q, k, v, scoring, segments, before, self.dropout_rate, keys)
        return _attend(q, k, v, positions, scoring, segments and segments.mask, self.dropout_rate, keys)


def always_tiled(softcap: float | None, window: int | None, sinks: bool, head_size: int) -> bool:
    """Tell whether XLA's attention takes even short rows in tiles, so that it keeps no probabilities."""
    return bool(softcap or window or sinks) or head_size > _WIDEST_HELD


def _with(past: Seen | None, k: Array, v: Array, positions: Array) -> Seen:
    """Return `past` with the keys and values of the tokens at `positions`."""
    if past is None:
        return Current(k, v)
    if isinstance(past, Slots):
        return past.written(k, v, positions)
    return KeysValues(
        *(lax.dynamic_update_slice_in_dim(a, b, positions[0], 1) for a, b in zip(past, (k, v), strict=True))
    )


def can_fuse(tokens: int, head_size: int, dtype: np.dtype) -> bool:
    """cuDNN must be installed, which it is not where a step is only lowered for a GPU."""
    return suits_cudnn(tokens, head_size, dtype) and jax.default_backend() == "gpu"


def suits_cudnn(tokens: int, head_size: int, dtype: np.dtype) -> bool:
    fits = dtype.itemsize == 2 and head_size % 8 == 0 and head_size <= widest_fused_head() and tokens > 1
    return fits and dispatch.on_nvidia()


def widest_fused_head() -> int:
    return 256 if dispatch.on_hopper() else 128


@functools.partial(jax.checkpoint, static_argnums=1)
def _of_unit_size(x: Array, eps: float) -> Array:
    wide = x.astype(sum_dtype(x))
    return (wide * lax.rsqrt(jnp.square(wide).mean(axis=-1, keepdims=True) + eps)).astype(x.dtype)


@jax.checkpoint
def _gated(y: Array, gate: Array) -> Array:
    return (y * jax.nn.sigmoid(gate.astype(sum_dtype(gate)))).astype(y.dtype)


@jax.named_scope("attention")
def _by_own_kernels(q: Array, k: Array, v: Array, scoring: Scoring, segments: Segments | None) -> Array:
    places = jnp.broadcast_to(jnp.arange(q.shape[1]), q.shape[:2]) if segments is None else segments.positions
    reach = places if scoring.window is None else jnp.minimum(places, scoring.window - 1)
    return attention.attend(q, k, v, reach, scoring.scale or q.shape[3] ** -0.5, scoring.sinks)


@jax.named_scope("attention")
def _fused(q: Array, k: Array, v: Array, scoring: Scoring, segments: Segments | None) -> Array:
    """JAX refuses to differentiate cuDNN's attention at an odd length, so that gets a token which no other sees."""
    tokens, mask = q.shape[1], None
    window = scoring.window if scoring.window and scoring.window < tokens else None
    if segments is not None and segments.offsets is not None and ragged_attention.suits(q, segments.offsets):
        return ragged_attention.attend(q, k, v, segments.offsets, scoring.scale, window)
    if segments is not None and tokens > LONGEST_WHOLE:
        return _fused_in_tiles(q, k, v, scoring, segments)
    q, k, v = (jnp.pad(part, ((0, 0), (0, tokens % 2), (0, 0), (0, 0))) for part in (q, k, v))
    if segments is not None:  # The mask holds the window too.
        mask, window = jnp.pad(segments.mask(window), ((0, 0), *[(0, tokens % 2)] * 2), "edge")[:, None], None
    reach = None if window is None else (window - 1, 0)
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask, scale=scoring.scale, is_causal=True, local_window_size=reach, implementation="cudnn"
    )[:, :tokens]


@jax.named_scope("attention")
def _attend_in_tiles(
    q: Array,
    k: Array,
    v: Array,
    scoring: Scoring,
    segments: Segments | None,
    before: Array | int = 0,
    dropout_rate: float = 0,
    keys: Array | None = None,
) -> Array:
    """Holds the scores of one tile of queries at a time, and computes them again in the backward pass.

    A tile reads only the keys that its window reaches. The first query stands at the key number `before`.
    """
    tokens, dtype = q.shape[1], q.dtype
    size = min(QUERY_TILE, tokens)
    q, k, v = (jnp.pad(part, ((0, 0), (0, -tokens % size), (0, 0), (0, 0))) for part in (q, k, v))
    span = min(k.shape[1], size + (scoring.window or k.shape[1]))
    k, v = k.astype(sum_dtype(k)), v.astype(sum_dtype(v))  # So that their gradients are summed in this type.
    if segments is not None:
        beginnings = jnp.pad(jnp.arange(tokens) - segments.positions, ((0, 0), (0, -tokens % size)))

    @functools.partial(jax.checkpoint, prevent_cse=size == tokens)
    def attend(tile: tuple[Array, Array]) -> Array:
        queries, start = tile
        first = jnp.maximum(start + size - span, 0)
        near = [lax.dynamic_slice_in_dim(part, first, span, 1).astype(dtype) for part in (k, v)]

        def visible() -> Array:
            return first + jnp.arange(span) >= lax.dynamic_slice_in_dim(beginnings, start, size, 1)[..., None]

        places = start - first + jnp.arange(size)
        own_keys = None if keys is None else fold_each(keys, start[None])[..., 0]
        return _attend(queries, near[0], near[1], places, scoring, segments and visible, dropout_rate, own_keys)

    return _over_tiles(attend, q, size, before)[:, :tokens]


def _is_cudnn(primitive: Any, *_: Any, **__: Any) -> bool:
    """A checkpoint with this policy keeps the results of cuDNN's attention, and computes only its operands again."""
    return primitive.name.startswith("dot_product_attention_fwd")


@functools.partial(jax.checkpoint, static_argnums=3, policy=_is_cudnn)  # Else the wider keys and values would be kept.
def _fused_in_tiles(q: Array, k: Array, v: Array, scoring: Scoring, segments: Segments) -> Array:
    """Give cuDNN one tile of queries at a time, with the mask of that tile alone.

    cuDNN is told how many keys the tile sees, so it skips the later tokens and the earlier records.
    """
    tokens, size, dtype = q.shape[1], FUSED_QUERY_TILE, q.dtype
    padding = -tokens % size
    span = min(tokens + padding, size + -(-(scoring.window or tokens) // size) * size)
    reach = segments.positions if scoring.window is None else jnp.minimum(segments.positions, scoring.window - 1)
    beginnings = jnp.arange(tokens + padding) - jnp.pad(reach, ((0, 0), (0, padding)))
    q = jnp.pad(q, ((0, 0), (0, padding), (0, 0), (0, 0)))
    # Their gradients are summed over the tiles in the wider type.
    k, v = (jnp.pad(part.astype(sum_dtype(part)), ((0, 0), (span - size, padding), (0, 0), (0, 0))) for part in (k, v))

    @functools.partial(jax.checkpoint, prevent_cse=False, policy=_is_cudnn)
    def attend(tile: tuple[Array, Array]) -> Array:
        queries, start = tile
        own = lax.dynamic_slice_in_dim(beginnings, start, size, 1)
        # The keys are read backwards from the tile's end, so that those which it sees come first in every row.
        sources = start + size - 1 - jnp.arange(span)
        used = sources >= own[:, :1]

        def near(part: Array) -> Array:
            # Selecting keeps out of the gradient whatever cuDNN leaves in that of the keys which it skips.
            backwards = lax.dynamic_slice_in_dim(part, start, span, 1)[:, ::-1]
            return jnp.where(used[..., None, None], backwards, 0).astype(dtype)

        mask = (sources >= own[..., None]) & (sources <= start + jnp.arange(size)[:, None])
        return jax.nn.dot_product_attention(
            queries,
            near(k),
            near(v),
            mask=mask[:, None],
            scale=scoring.scale,
            key_value_seq_lengths=used.sum(axis=1, dtype=jnp.int32),
            implementation="cudnn",
        )

    return _over_tiles(attend, q, size)[:, :tokens]


def _over_tiles(attend: Callable[[tuple[Array, Array]], Array], q: Array, size: int, before: Array | int = 0) -> Array:
    """Call `attend` with each tile of `size` queries and the place of its first, and join the results."""
    tiles = q.reshape(len(q), -1, size, *q.shape[2:]).swapaxes(0, 1)
    return lax.map(attend, (tiles, before + size * jnp.arange(len(tiles)))).swapaxes(0, 1).reshape(q.shape)


@jax.named_scope("attention")
def _attend(
    q: Array,
    k: Array,
    v: Array,
    positions: Array,
    scoring: Scoring,
    visible: Callable[[], Array] | None,
    dropout_rate: float = 0,
    keys: Array | None = None,
) -> Array:
    """Attend with all probabilities in memory, so that they can be dropped. `keys` is `[batch, heads]`.

    `visible()` is a further mask, bool `[batch, queries, keys]`.
    On a CPU it is faster to put the heads first than to leave that to the matmuls, and to add the mask than to select.
    """
    batch, tokens, heads, size = q.shape
    q, k, v = (part.swapaxes(1, 2) for part in (q, k, v))
    grouped = q.reshape(batch, k.shape[1], -1, size)  # The queries of all heads that share these keys.
    sources, places = jnp.arange(k.shape[2]), jnp.tile(positions, heads // k.shape[1])[:, None]
    seen = sources <= places
    mask = jnp.where(seen if scoring.window is None else seen & (places - sources < scoring.window), 0, -jnp.inf)
    if visible is not None:
        mask = jnp.where(jnp.tile(visible(), (1, heads // k.shape[1], 1)), mask, -jnp.inf)[:, None]
    scores = jnp.einsum("bktd,bksd->bkts", grouped, k, preferred_element_type=sum_dtype(q))
    scores = soft_cap(scores * (scoring.scale or size**-0.5), scoring.softcap) + mask
    weights = _softmax(scores)
    if scoring.sinks is not None:
        sinks = scoring.sinks.repeat(tokens).reshape(k.shape[1], -1, 1)
        weights *= jax.nn.sigmoid(jax.nn.logsumexp(scores, axis=-1, keepdims=True) - sinks)
    weights = dropout(weights.reshape(batch, heads, tokens, -1), dropout_rate, keys).reshape(weights.shape)
    return (weights.astype(v.dtype) @ v).reshape(q.shape).swapaxes(1, 2)


@jax.custom_jvp
def _softmax(x: Array) -> Array:
    """The backward pass reads only the result. JAX's own keeps the exponentials too."""
    return jax.nn.softmax(x)


@_softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y, (dx,) = _softmax(*primals), tangents
    return y, y * (dx - jnp.sum(y * dx, axis=-1, keepdims=True))


@jax.named_scope("attention")
def _rotate(x: Array, positions: Array, rotary: Rotary, total: ArrayLike | None) -> Array:
    """Apply rotary positions to `[batch, tokens, heads, size]`. Of the first `2 n` features, `i` pairs with `i + n`."""
    dtype, pairs = sum_dtype(x), len(rotary.frequencies)
    frequencies: Any = np.asarray(rotary.frequencies, dtype)
    if rotary.short_length is not None:
        is_long = jnp.asarray(total)[..., None, None] > rotary.short_length
        frequencies = jnp.where(is_long, np.asarray(rotary.long_frequencies, dtype), frequencies)
    angles = positions[..., None, None].astype(dtype) * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    if rotary.amplitude != 1:
        cos, sin = rotary.amplitude * cos, rotary.amplitude * sin
    a, b, *rest = jnp.split(x.astype(dtype), [end for end in (pairs, 2 * pairs) if end < x.shape[-1]], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, *rest], axis=-1).astype(x.dtype)
