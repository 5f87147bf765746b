"""Adam that moves only the active chunks."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jsparse.chunks.layout import Compact, Selection
from jsparse.chunks.pool import add_pool, map_active
from jsparse.kernels.array_types import sum_dtype
from jsparse.kernels.chunk_operands import RowUpdate
from jsparse.names import named_leaves, replace_leaves
from jsparse.optim.active import active_chunks, check_chunk_size, count_slices, either_gradient

Params = TypeVar("Params")


class ChunkedAdamState(NamedTuple):
    count: Array  # type: ignore[assignment]  # optax's name for it, although it hides `tuple.count`.
    """int32 `[]`: updates so far."""
    chunk_counts: Array
    """int32 `[chunks]`: updates of each chunk, leaf after leaf as `count_slices` says."""
    mu: Any
    nu: Any


def chunked_adam(
    learning_rate: optax.ScalarOrSchedule,
    *,
    chunk_size: int,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    bias_correction: bool = True,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    decay_mask: Any | Callable[[Any], Any] = None,
    chunked: Collection[str] | None = None,
    implementation: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Build an AdamW in which an inactive chunk keeps its weights, its moments and its step count, bit for bit.

    In an active chunk that has now had `t` updates:

        m = b1 m + (1 - b1) g
        v = b2 v + (1 - b2) g^2
        update = -learning_rate (m / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + eps) + weight_decay w)

    `update(grads, state, params, active=..., skip=False)` takes one of:

    - full-size `grads`, and as `active` a tree like `params` with a bool `[chunks]`, or `None` for a dense leaf;
    - the compact gradient of `sparse_value_and_grad`, and its `Selection`. The updates are then compact too, for
      `apply_sparse_updates`, and only the active rows of the moments are read and written.

    Where `skip` is true nothing changes, whatever `grads` holds.

    Args:
        learning_rate: a number or an optax schedule.
        chunk_size: rows (along the first axis) in a chunk.
        weight_decay: a number or a schedule; decoupled, as in `optax.adamw`.
        bias_correction: if false, the two divisions by `1 - b^t` are left out.
        b1, b2, eps: as in `optax.adam`.
        decay_mask: which leaves decay: bools in a prefix of `params`, or a function that makes them. Default: all.
        chunked: dotted names of the leaves that may get a mask. Default: all whose rows `chunk_size` divides.
        implementation: the back end for compact gradients.
    """
    if any(isinstance(setting, jax.core.Tracer) for setting in (chunk_size, b1, b2, eps)):
        raise ValueError("chunk_size, b1, b2 and eps must be static; name them in inject_hyperparams' static_args")
    check_chunk_size(chunk_size)
    if not (0 <= b1 < 1 and 0 <= b2 < 1):
        raise ValueError(f"b1 and b2 must lie in [0, 1), not {b1} and {b2}")
    step = RowUpdate(functools.partial(_adam, b1=b1, b2=b2, eps=eps), written=2, writes_pool=True)
    decays = not (isinstance(weight_decay, int | float) and weight_decay == 0)

    def init(params: Any) -> ChunkedAdamState:
        leaves = named_leaves(params)
        for name, leaf in leaves.items():
            if jnp.iscomplexobj(leaf) or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                raise ValueError(
                    f"chunked_adam trains real numbers, and {name!r} holds {leaf.dtype}; leave it out, as "
                    "nnx.split(model, nnx.Param, ...) does with keys"
                )
        slices = count_slices(leaves, chunk_size, chunked)
        counts = jnp.zeros(sum(s.stop - s.start for s in slices.values()), jnp.int32)
        mu, nu = (jax.tree.map(lambda p: jnp.zeros_like(p, sum_dtype(p)), params) for _ in range(2))
        return ChunkedAdamState(jnp.zeros((), jnp.int32), counts, mu, nu)

    def update(
        grads: Any,
        state: ChunkedAdamState,
        params: Any = None,
        *,
        active: Any = None,
        skip: ArrayLike = False,
        **_: Any,
    ) -> tuple[Any, ChunkedAdamState]:
        compact = isinstance(grads, Compact)
        if decays and params is None:
            raise ValueError("chunked_adam needs params for weight_decay: call update(grads, state, params)")
        mu, nu = named_leaves(state.mu), named_leaves(state.nu)
        arrays = [mu, nu, named_leaves(params)] if decays else [mu, nu]
        slices = count_slices(mu, chunk_size, chunked)
        lr, strength = (value(state.count) if callable(value) else value for value in (learning_rate, weight_decay))
        decaying = named_leaves(decay_mask(state.mu) if callable(decay_mask) else decay_mask)
        decay: dict[str, Any] = {name: strength * (decay_mask is None or _decays(name, decaying)) for name in mu}
        dtype = sum_dtype(*mu.values())

        def coefficients(live: Array, count: Array) -> Array:
            """Stack the numbers that `_adam` reads, but for the decay, into `[4, ...]`."""
            corrections = [_correction(b, count.astype(dtype)) if bias_correction else 1 for b in (b1, b2)]
            return jnp.stack([jnp.broadcast_to(c, live.shape).astype(dtype) for c in (live, lr, *corrections)])

        live = jnp.logical_not(skip)
        chunk_live = live & active_chunks(active, slices, mu, chunk_size)
        count, chunk_counts = state.count + live, state.chunk_counts + chunk_live
        whole, by_chunk = coefficients(live, count), coefficients(chunk_live, chunk_counts)

        updates, new_mu, new_nu = {}, {}, {}
        for name, g in (grads.dense if compact else named_leaves(grads)).items():
            numbers = whole
            if name in slices:
                numbers = jnp.repeat(by_chunk[:, slices[name]], chunk_size, axis=1).reshape(4, -1, *[1] * (g.ndim - 1))
            updates[name], moments = step.apply(g, [a[name] for a in arrays], [*numbers, decay[name]])
            new_mu[name], new_nu[name] = (moment.astype(mu[name].dtype) for moment in moments)
        if compact:
            table = _by_selection(by_chunk, decay, active, slices)
            pool, (chunk_mu, chunk_nu) = map_active(step, arrays, grads.pool, active, implementation, table)
            new_mu, new_nu = new_mu | chunk_mu, new_nu | chunk_nu
        state = ChunkedAdamState(
            count, chunk_counts, replace_leaves(state.mu, new_mu), replace_leaves(state.nu, new_nu)
        )
        return (Compact(updates, pool) if compact else replace_leaves(grads, updates)), state

    return optax.GradientTransformationExtraArgs(init, either_gradient(update, implementation))


def apply_sparse_updates(
    params: Params, updates: Compact, selection: Selection, *, implementation: str | None = None
) -> Params:
    """Apply compact updates, as `optax.apply_updates` does full ones.

    Under `jit`, donate `params` to spare inactive rows.
    """
    leaves = named_leaves(params)
    dense = optax.apply_updates({name: leaves[name] for name in updates.dense}, updates.dense)
    return replace_leaves(params, dense | add_pool([leaves], updates.pool, selection, implementation)[0])


def _decays(name: str, mask: Mapping[str, Any]) -> Any:
    """Return the entry of `mask` for the leaf `name`, or for a subtree that holds it."""
    parts = name.split(".")
    for length in range(len(parts), -1, -1):
        prefix = ".".join(parts[:length])
        if prefix in mask:
            return mask[prefix]
    raise ValueError(f"decay_mask says nothing of {name!r}; it must mirror params")


def _adam(
    g: Array, rows: Sequence[Array], coefficients: Sequence[Array], *, b1: float, b2: float, eps: float
) -> tuple[Array, list[Array]]:
    """Step a dense leaf, a masked leaf or the pool. `rows` ends with the weights only if they decay."""
    m, v, *weights = rows
    live, lr, m_correction, v_correction, decay = coefficients
    g = g.astype(m.dtype)
    new_m, new_v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
    direction = new_m * m_correction / (jnp.sqrt(new_v * v_correction) + eps)
    if weights:
        direction += decay * weights[0]
    # Adding -0.0 changes no number, whereas adding 0.0 changes -0.0.
    return jnp.where(live > 0, -lr * direction, -0.0), [jnp.where(live > 0, new_m, m), jnp.where(live > 0, new_v, v)]


def _correction(beta: float, count: Array) -> Array:
    """Compute `1 / (1 - beta^count)`, without the cancellation that float32 suffers for `beta` near 1."""
    return -1 / jnp.expm1(jnp.maximum(count, 1) * (math.log(beta) if beta else -math.inf))


def _by_selection(
    by_chunk: Array, decay: Mapping[str, Any], selection: Selection, slices: Mapping[str, slice]
) -> Array:
    """Return the coefficients `[5, 2, chunks]` of each chunk's weights and biases, in the selection's numbering."""
    layout = selection.layout
    parts = [[layer.names[part] for layer in layout.layers] for part in (0, -1)]
    chunks = np.arange(by_chunk.shape[1])
    places = np.stack([np.concatenate([chunks[slices[name]] for name in names]) for names in parts])
    decays = jnp.asarray([[decay[name] for name in names] for names in parts], by_chunk.dtype)
    return jnp.concatenate([by_chunk[:, places], decays[None, :, layout.per_chunk(range(len(layout.layers)))]])
