"""What the chunk-sparse optimizers share: which leaves are cut into chunks, and which chunks an update moves."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jsparse.chunks.layout import Compact, Selection
from jsparse.chunks.pool import write_pool
from jsparse.names import named_leaves, replace_leaves

Update = Callable[..., tuple[Any, Any]]


def check_chunk_size(chunk_size: int) -> None:
    if isinstance(chunk_size, jax.core.Tracer):
        raise ValueError("chunk_size must be static; name it in inject_hyperparams' static_args")
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")


def count_slices(leaves: Mapping[str, Any], chunk_size: int, chunked: Collection[str] | None) -> dict[str, slice]:
    """Place the chunks of each cut leaf in one flat array, which takes one kernel a step and not one a leaf."""
    slices, end = {}, 0
    for name, leaf in leaves.items():
        if (chunked is None or name in chunked) and leaf.ndim and leaf.size and leaf.shape[0] % chunk_size == 0:
            start, end = end, end + leaf.shape[0] // chunk_size
            slices[name] = slice(start, end)
    return slices


def active_chunks(active: Any, slices: Mapping[str, slice], leaves: Mapping[str, Array], chunk_size: int) -> Array:
    """Turn a selection or a tree of masks into bool `[chunks]`, ordered as `slices`.

    Leaves that it omits are active.
    """
    return _selected(active, slices) if isinstance(active, Selection) else _masked(active, slices, leaves, chunk_size)


def either_gradient(update: Update, implementation: str | None) -> Update:
    """Wrap `update` so that it checks that `active` suits the gradient, and serves `nnx.Optimizer`.

    That hands over a `Compact` as a state of its two fields, and can only add full-size updates.
    """

    @functools.wraps(update)
    def checked(grads: Any, state: Any, params: Any = None, *, active: Any = None, **extras: Any) -> tuple[Any, Any]:
        from_nnx = isinstance(grads, nnx.State) and set(grads) == set(Compact._fields)
        if isinstance(grads, nnx.State) and not grads and isinstance(active, Selection):
            raise ValueError("nnx.Optimizer has dropped the compact gradient; build it with wrt=nnx.Param, graph=True")
        if (from_nnx or isinstance(grads, Compact)) != isinstance(active, Selection):
            raise ValueError("active must be the Selection for a compact gradient, and masks for a full-size one")
        if not from_nnx:
            return update(grads, state, params, active=active, **extras)
        compact = Compact(named_leaves(grads["dense"]), grads["pool"])
        (dense, pool), state = update(compact, state, params, active=active, **extras)
        leaves = named_leaves(params)
        zeros = {name: jnp.full_like(leaves[name], -0.0, pool.dtype) for name in active.layout.names}
        return replace_leaves(params, dense | write_pool(zeros, pool, active, implementation)), state

    return checked


def _masked(masks: Any, slices: Mapping[str, slice], leaves: Mapping[str, Array], chunk_size: int) -> Array:
    given = named_leaves(masks)
    for name, mask in given.items():
        if name not in slices:
            raise ValueError(
                f"active has a mask for {name!r}, which "
                + (f"is not cut into chunks of {chunk_size} rows" if name in leaves else "is no leaf of params")
                + "; active must mirror params, with None for a dense leaf"
            )
        n_chunks = len(leaves[name]) // chunk_size
        if jnp.shape(mask) != (n_chunks,) or jnp.result_type(mask) != np.bool_:
            raise ValueError(f"the mask of {name!r} must be bool[{n_chunks}], not {jax.typeof(mask).str_short()}")
    pieces = [given.get(name, np.ones(s.stop - s.start, bool)) for name, s in slices.items()]
    return jnp.concatenate(pieces) if pieces else jnp.ones(0, bool)


def _selected(selection: Selection, slices: Mapping[str, slice]) -> Array:
    layout = selection.layout
    source = np.full(max((s.stop for s in slices.values()), default=0), layout.n_chunks)
    for layer, first, last in zip(layout.layers, layout.offsets, layout.offsets[1:], strict=False):
        for name in layer.names:
            if name not in slices or slices[name].stop - slices[name].start != last - first:
                raise ValueError(
                    f"the selection cuts {name!r} into chunks of {layout.chunk_size} rows, and the optimizer does not; "
                    "give both the same chunk_size and the same model"
                )
            source[slices[name]] = np.arange(first, last)
    return jnp.append(selection.active, True)[source]
