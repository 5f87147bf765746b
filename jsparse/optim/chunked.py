"""Any optax optimizer, made to move only the active chunks."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jsparse.chunks.layout import Compact, Selection
from jsparse.kernels.array_types import varying_axes, varying_over
from jsparse.names import named_leaves, replace_leaves
from jsparse.optim.active import active_chunks, check_chunk_size, count_slices, either_gradient

Leaves = dict[str, Array]

_MAX_BATCHES = 8  # Of one layer's chunks. More would launch more kernels; fewer would compute more filler.
_MIN_BATCH = 4


class ChunkedState(NamedTuple):
    count: Array  # type: ignore[assignment]  # optax's name for it, although it hides `tuple.count`.
    """int32 `[]`: updates that were not skipped."""
    dense: Any
    """The optimizer's own state for the leaves that are not cut, or `None` if all are."""
    chunks: dict[str, Leaves]
    """For each leaf that is cut, the arrays of the optimizer's state by name, each `[chunks, ...]`."""


@jax.tree_util.register_static
class _Absent(jax.ShapeDtypeStruct):
    """Stands for a leaf that is left out. `jax.tree.map` skips it, like `None`, but a mask may still ask its shape."""


class _Subtrees:
    """Runs `optimizer` on some leaves of `tree`, by name, in a tree that its masks and labels still recognise."""

    def __init__(self, optimizer: optax.GradientTransformation, tree: Any) -> None:
        self.optimizer, self.structure = optax.with_extra_args_support(optimizer), jax.tree.structure(tree)
        self.absent = {name: _Absent(jnp.shape(leaf), leaf.dtype) for name, leaf in named_leaves(tree).items()}

    def init(self, params: Mapping[str, Array]) -> Any:
        """Return the optimizer's own state, with `None` for the other leaves."""
        state = self.optimizer.init(self._tree(params))
        return jax.tree.map(
            lambda x: None if isinstance(x, _Absent) else jnp.asarray(x),
            state,
            is_leaf=lambda x: isinstance(x, _Absent),
        )

    def update(
        self, grads: Mapping[str, Array], state: Any, params: Mapping[str, Array] | None, **extras: Any
    ) -> tuple[dict[str, Array], Any]:
        """Take one step. `state` is that of `init` or its `named_leaves`, and keeps its form and its types."""
        tree, old = self._tree(grads), named_leaves(state)
        inner = replace_leaves(jax.eval_shape(self.optimizer.init, tree), old)
        updates, inner = self.optimizer.update(tree, inner, None if params is None else self._tree(params), **extras)
        new = {name: jnp.asarray(leaf, old[name].dtype) for name, leaf in named_leaves(inner).items()}
        return named_leaves(updates), replace_leaves(state, new)

    def mixes(self, leaves: Mapping[str, Any], sources: Collection[str]) -> bool:
        """Tell whether, within two steps, the gradients of `sources` reach the update of any other of `leaves`."""

        def other_updates(leaves: dict[str, Array], source_grads: dict[str, Array]) -> list[Array]:
            state = self.init(leaves)
            for _ in range(2):
                updates, state = self.update(leaves | source_grads, state, leaves)
            return [update for name, update in updates.items() if name not in sources]

        # `vmap` follows which values depend on a batched argument, and refuses `out_axes=None` for one that does.
        batch = {name: jax.ShapeDtypeStruct((2, *leaves[name].shape), leaves[name].dtype) for name in sources}
        try:
            jax.eval_shape(jax.vmap(other_updates, in_axes=(None, 0), out_axes=None), dict(leaves), batch)
        except ValueError:
            return True
        return False

    def _tree(self, leaves: Mapping[str, Array]) -> Any:
        return jax.tree.unflatten(self.structure, [leaves.get(name, absent) for name, absent in self.absent.items()])


def chunked(
    rule: optax.GradientTransformation,
    *,
    chunk_size: int,
    chunked: Collection[str] | None = None,
    implementation: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Run an optax optimizer on each chunk apart, as if it had seen only that chunk's active steps.

    An inactive chunk keeps its weights and its state, bit for bit. The optimizer takes a chunk for a whole leaf: Muon
    orthogonalises it alone, and a schedule reads its own count of steps. The leaves that are not cut are stepped
    together. `init` refuses an optimizer that needs the loss, or that mixes the gradients of several leaves.

    `update(grads, state, params, active=..., skip=False)` is as that of `chunked_adam`.

    Args:
        rule: the optimizer, such as `optax.lion(1e-4)`.
        chunk_size: rows (along the first axis) in a chunk.
        chunked: dotted names of the leaves to cut. Default: all whose rows `chunk_size` divides.
        implementation: the back end that widens compact updates for `nnx.Optimizer`.
    """
    check_chunk_size(chunk_size)
    if not (hasattr(rule, "init") and hasattr(rule, "update")):
        raise ValueError(f"`rule` must be an optax transformation such as optax.adam(1e-3), not {type(rule).__name__}")

    def cut(leaf: Array) -> Array:
        return leaf.reshape(-1, chunk_size, *leaf.shape[1:])

    def init(params: Any) -> ChunkedState:
        subtrees, leaves = _Subtrees(rule, params), named_leaves(params)
        names = list(count_slices(leaves, chunk_size, chunked))
        dense = {name: leaf for name, leaf in leaves.items() if name not in names}
        if names:
            _check_separable(subtrees, leaves, names, dense)
        chunks = {name: named_leaves(jax.vmap(subtrees.init)({name: cut(leaves[name])})) for name in names}
        return ChunkedState(jnp.zeros((), jnp.int32), subtrees.init(dense) if dense else None, chunks)

    def update(
        grads: Any, state: ChunkedState, params: Any = None, *, active: Any, skip: ArrayLike = False, **extras: Any
    ) -> tuple[Any, ChunkedState]:
        compact = isinstance(grads, Compact)
        if compact and params is None:
            raise ValueError("chunked needs params with a compact gradient: call update(grads, state, params, ...)")
        subtrees = _Subtrees(rule, params if compact else grads)
        step = functools.partial(subtrees.update, **extras)
        full = grads.dense if compact else named_leaves(grads)
        weights = None if params is None else named_leaves(params)
        leaves = weights or full
        slices = count_slices(leaves, chunk_size, state.chunks)
        live = jnp.logical_not(skip)
        chunk_live = live & active_chunks(active, slices, leaves, chunk_size)

        updates: Leaves = {}
        dense, chunks = state.dense, dict(state.chunks)
        uncut = {name: g for name, g in full.items() if name not in slices}
        if uncut:
            updates, dense = _step_if(step, live, uncut, dense, _pick(weights, uncut))
        for name in (name for name in full if name in slices):
            g, w = jax.tree.map(cut, (_pick(full, [name]), _pick(weights, [name])))
            moved, chunks[name] = jax.vmap(functools.partial(_step_if, step))(
                chunk_live[slices[name]], g, chunks[name], w
            )
            updates[name] = moved[name].reshape(full[name].shape)
        if not compact:
            return replace_leaves(grads, updates), ChunkedState(state.count + live, dense, chunks)
        pool = jnp.full_like(grads.pool, -0.0)
        for index, layer in enumerate(active.layout.layers):
            states = {name: chunks[name] for name in layer.names}
            rows = {name: cut(leaves[name]) for name in layer.names}
            pool, states = _step_layer(step, live, grads.pool, pool, states, rows, active, index)
            chunks |= states
        return Compact(updates, pool), ChunkedState(state.count + live, dense, chunks)

    return optax.GradientTransformationExtraArgs(init, either_gradient(update, implementation))


def _pick(leaves: Mapping[str, Array] | None, names: Iterable[str]) -> Leaves | None:
    return None if leaves is None else {name: leaves[name] for name in names}


def _step_if(step: Callable, live: Array, grads: Leaves, state: Any, params: Leaves | None) -> tuple[Leaves, Any]:
    updates, new = step(grads, state, params)
    # Adding -0.0 changes no number, whereas adding 0.0 changes -0.0.
    updates = {name: jnp.where(live, update, -0.0) for name, update in updates.items()}
    return updates, jax.tree.map(functools.partial(jnp.where, live), new, state)


def _step_layer(
    step: Callable,
    live: Array,
    grad_pool: Array,
    update_pool: Array,
    states: dict[str, Leaves],
    params: Leaves,
    selection: Selection,
    index: int,
) -> tuple[Array, dict[str, Leaves]]:
    """Step the active chunks of layer `index`, a batch at a time. `params` are `[chunks, chunk_size, ...]`."""
    layer, (first, count, start, offset) = selection.layout.layers[index], selection.table[index]
    n_chunks, width = len(params[layer.weight]), layer.in_features
    lines = width + (layer.bias is not None)
    batch = min(max(-(-n_chunks // _MAX_BATCHES), _MIN_BATCH), n_chunks, selection.capacity // lines)

    def places(turn: ArrayLike) -> tuple[Array, Array]:
        """Return the batch's chunks within the layer, and their first lines.

        Filler lies past the end, and is not written.
        """
        slots = turn * batch + jnp.arange(batch, dtype=jnp.int32)
        ids = jnp.take(selection.ids, first + slots, mode="clip") - offset
        return jnp.where(slots < count, ids, n_chunks), jnp.where(slots < count, start + slots * lines, len(grad_pool))

    def read(turn: ArrayLike, tree: Any) -> Any:
        ids, _ = places(turn)
        return jax.tree.map(lambda array: array.at[ids].get(mode="clip"), tree)

    def step_batch(turn: Array, carry: tuple) -> tuple:
        pool, states, current = carry
        (ids, starts), weights = places(turn), read(turn, params)
        block = jax.vmap(lambda line: lax.dynamic_slice_in_dim(grad_pool, line, lines))(starts)
        grads = dict(zip(layer.names, (block[:, :width].mT, block[:, -1]), strict=False))
        updates, new = [], {}
        for name in layer.names:
            moved, new[name] = jax.vmap(step)({name: grads[name]}, current[name], {name: weights[name]})
            updates.append(jnp.atleast_3d(moved[name]).mT.astype(pool.dtype))
        dimensions = lax.ScatterDimensionNumbers((1, 2), (), (0,))
        pool = lax.scatter(pool, starts[:, None], jnp.concatenate(updates, axis=1), dimensions, mode="drop")
        states = jax.tree.map(lambda array, rows: array.at[ids].set(rows, mode="drop"), states, new)
        # A batch is read one turn early. XLA copies whole arrays if one turn reads them and then writes.
        return pool, states, read(turn + 1, states)

    turns = jnp.where(live, (count + batch - 1) // batch, 0)
    axes = varying_axes((live, grad_pool, update_pool, states, params, selection))
    return lax.fori_loop(0, turns, step_batch, varying_over((update_pool, states, read(0, states)), axes))[:2]


def _check_separable(subtrees: _Subtrees, leaves: Leaves, names: list[str], dense: Leaves) -> None:
    """Refuse an optimizer that cannot step the leaves `names` apart. The first and last few stand for all."""
    sample = list(dict.fromkeys(names[:4] + names[-3:]))
    try:
        for name in sample:
            jax.eval_shape(lambda leaf: subtrees.update(leaf, subtrees.init(leaf), leaf), {name: leaves[name]})
        tried = dense | {name: leaves[name] for name in sample}
        jax.eval_shape(lambda leaves: subtrees.update(leaves, subtrees.init(leaves), leaves), tried)
    except (TypeError, ValueError, AttributeError, KeyError) as error:
        cause = str(error).partition("\n")[0][:160]
        raise ValueError(
            "the optimizer cannot step one chunk from its gradient and weights alone, as one that needs the loss "
            f"(lbfgs, polyak_sgd) cannot; choose adamw, lion, sgd or the like, or train densely (it said: {cause})"
        ) from error
    # Numbered from 1, with 0 for the dense leaves, any two differ in some bit.
    for bit in range(len(sample).bit_length()):
        if subtrees.mixes(tried, [name for number, name in enumerate(sample, 1) if number >> bit & 1]):
            raise ValueError(
                "the optimizer mixes the gradients of several parameters, so its chunks cannot step apart; put that "
                "part first, as in optax.chain(optax.clip_by_global_norm(1.0), chunked(...)), or train densely"
            )
