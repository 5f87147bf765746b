"""A key/value cache whose slots hold texts of different lengths, and attention that reads only its filled blocks.

Attention is taken block by block, and the results are weighted by each block's share of the softmax.
"""

from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsparse.kernels import dispatch
from jsparse.kernels.array_types import sum_dtype
from jsparse.ops.activations import soft_cap

if TYPE_CHECKING:
    from jsparse.models.attention import Scoring

_UNSEEN = -1e30  # The score of a hidden key. It is finite, so that a block with no visible key gives no NaN.
_TURNS = 8  # A full cache is read in so many turns of a loop, and an emptier one in fewer.
_LEAST_TURN_BYTES = 2**24  # Of keys. An accelerator waits for the host at every turn, so it takes no smaller ones.


class Slots(NamedTuple):
    """One layer's cache. `k` and `v` are `[slots, blocks, tokens in a block, key/value heads, head size]`."""

    k: Array
    v: Array
    slot: Array
    """int32 `[batch]`: the slot of each row. A row whose slot is past the last is idle, and writes nothing."""

    def written(self, k: Array, v: Array, positions: Array) -> Self:
        """Write `k` and `v` `[batch, tokens, heads, size]` at `positions` `[batch, tokens]`."""
        where = self.slot[:, None], *jnp.divmod(positions, self.k.shape[2])
        return self._replace(k=self.k.at[where].set(k, mode="drop"), v=self.v.at[where].set(v, mode="drop"))

    @jax.named_scope("attention")
    def attend(self, q: Array, positions: Array, scoring: "Scoring") -> Array:
        """Attend with `q` `[batch, tokens, heads, size]` to what each row's slot holds up to `positions`."""
        grouped = q.reshape(*q.shape[:2], self.k.shape[3], -1, q.shape[3])
        attend = _attend_one_token if q.shape[1] == 1 else _attend_many_tokens
        y, log_sum = attend(self, grouped, positions, scoring)
        if scoring.sinks is not None:
            y *= jax.nn.sigmoid(log_sum - scoring.sinks.reshape(log_sum.shape[2:]))
        return y.reshape(q.shape).astype(q.dtype)


def _attend_one_token(cache: Slots, q: Array, positions: Array, scoring: "Scoring") -> tuple[Array, Array]:
    """List the blocks that any row sees, and go through that list. A short or idle row thus costs little."""
    slots, blocks, block_size = cache.k.shape[:3]
    starts = block_size * jnp.arange(blocks)
    is_seen = (cache.slot[:, None] < slots) & (starts <= positions)
    if scoring.window is not None:
        is_seen &= positions - (starts + block_size - 1) < scoring.window
    count = is_seen.size
    least = 1 if dispatch.target()[0] == "cpu" else _LEAST_TURN_BYTES // (cache.k.nbytes // (slots * blocks))
    each = min(count, max(least, -(-count // _TURNS)))
    (listed,) = jnp.nonzero(is_seen.ravel(), size=count + -count % each, fill_value=count)

    def turn(number: Array | int, results: tuple[Array, Array]) -> tuple[Array, Array]:
        ids = lax.dynamic_slice_in_dim(listed, number * each, each)
        row, block = jnp.divmod(jnp.minimum(ids, count - 1), blocks)
        attended = _attend_block(cache, cache.slot[row], block, q[row], positions[row], scoring)
        y, log_sum = lax.optimization_barrier(attended)  # Or XLA would sum the values inside the scatter's kernel.
        return results[0].at[ids].set(y, mode="drop"), results[1].at[ids].set(log_sum, mode="drop")

    results = _nothing_seen((count, *q.shape[1:]), sum_dtype(q))
    results = turn(0, results) if each == count else lax.fori_loop(0, -(-is_seen.sum() // each), turn, results)
    y, log_sums = (part.reshape(len(q), blocks, *part.shape[1:]) for part in results)
    return (y * jax.nn.softmax(log_sums, axis=1)).sum(axis=1), jax.nn.logsumexp(log_sums, axis=1)


def _attend_many_tokens(cache: Slots, q: Array, positions: Array, scoring: "Scoring") -> tuple[Array, Array]:
    """Go through the blocks of all rows together, up to the last position."""

    def turn(block: Array, earlier: tuple[Array, Array]) -> tuple[Array, Array]:
        y, log_sum = _attend_block(cache, cache.slot, jnp.full(len(q), block), q, positions, scoring)
        share = jax.nn.sigmoid(log_sum - earlier[1])
        return share * y + (1 - share) * earlier[0], jnp.logaddexp(log_sum, earlier[1])

    blocks = jnp.minimum(positions.max() // cache.k.shape[2] + 1, cache.k.shape[1])
    return lax.fori_loop(0, blocks, turn, _nothing_seen(q.shape, sum_dtype(q)))


def _nothing_seen(shape: tuple[int, ...], dtype: jnp.dtype) -> tuple[Array, Array]:
    return jnp.zeros(shape, dtype), jnp.full((*shape[:-1], 1), _UNSEEN, dtype)


def _attend_block(
    cache: Slots, slot: Array, block: Array, q: Array, positions: Array, scoring: "Scoring"
) -> tuple[Array, Array]:
    """Attend with each row of `q` `[rows, tokens, key/value heads, group, size]` to one `block` of one `slot`.

    Return the result, and the logarithm of the softmax's denominator.
    """
    k, v = (part.at[slot, block].get(mode="clip") for part in (cache.k, cache.v))
    dtype, block_size = sum_dtype(q), k.shape[1]
    distance = positions[:, :, None] - (block_size * block[:, None, None] + jnp.arange(block_size))
    is_seen = (distance >= 0) if scoring.window is None else (distance >= 0) & (distance < scoring.window)
    # Sums of products fuse with the gather, while a matmul needs a copy of the blocks.
    by_matmul = q.shape[1] > 1
    if by_matmul:
        scores = jnp.einsum("bthgd,bshd->btshg", q, k, preferred_element_type=dtype)
    else:
        scores = (q[:, :, None].astype(dtype) * k[:, None, :, :, None].astype(dtype)).sum(axis=-1)
    scores = soft_cap(scores * (scoring.scale or q.shape[-1] ** -0.5), scoring.softcap)
    scores = jnp.where(is_seen[..., None, None], scores, _UNSEEN)
    top = scores.max(axis=2)
    weights = jnp.exp(scores - top[:, :, None])
    if by_matmul:
        y = jnp.einsum("btshg,bshd->bthgd", weights.astype(v.dtype), v, preferred_element_type=dtype)
    else:
        y = (weights[..., None] * v[:, None, :, :, None].astype(dtype)).sum(axis=2)
    total = weights.sum(axis=2)[..., None]
    return y / total, top[..., None] + jnp.log(total)
