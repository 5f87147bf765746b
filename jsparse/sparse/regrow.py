"""Prune and regrow: now and then, move the weakest weights of every sparse layer to positions that were empty."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jsparse.sparse.block_layer import block_norms
from jsparse.sparse.layer import SparseLinear, largest
from jsparse.sparse.pattern import draw_positions

State = TypeVar("State")
Path = tuple[Any, ...]

# RigL looks at this much of a layer's dense gradient in one pass: 64 MiB.
PROBE_ELEMENTS = 2**24


def prune_and_regrow(
    model: nnx.Module,
    opt_state: State,
    fraction: float | Mapping[str, float],
    *,
    key: Array | None = None,
    loss: Callable[..., Array] | None = None,
    batch: Sequence[Any] = (),
) -> State:
    """In every `CSRLinear` of `model`, replace the `fraction` of weights that are smallest in magnitude.

    In a `BlockSparseLinear` whole blocks move, and a block's magnitude is its Euclidean norm.
    `fraction` may also be given by layer, as in `{"layers.0": 0.3}`; the layers that it leaves out stay as they are.

    With `key`, the new positions are random (SET). With `loss`, they are where the gradient of `loss(model, *batch)`
    is largest in magnitude (RigL). New weights start at zero, and each layer keeps its count, so a jitted step is not
    compiled again. Call it between steps, outside `jit`.

    The model changes in place. `opt_state` is returned with the moments of kept weights at their new places, and zeros
    for new ones. It is an optax state over the model's parameters, an `nnx.Optimizer` (changed in place), or `None`.
    """
    if (key is None) == (loss is None):
        raise ValueError("give either key, to regrow at random (SET), or loss, to regrow by gradient (RigL)")
    if not isinstance(batch, tuple | list):
        raise ValueError("batch must be a tuple of the arguments that loss takes after the model, as in (x,)")
    layers = _sparse_layers(model)
    counts = {path: _count_to_move(layers[path], share) for path, share in _fractions(fraction, layers).items()}
    owners = _moment_owners(opt_state, layers)
    if key is not None:
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        grown = {path: _random_positions(rng, layers[path], count) for path, count in counts.items()}
    else:
        grown = _steepest_positions(model, loss, batch, counts)
    sources = {path: _rewire(layer, grown[path]) for path, layer in layers.items()}
    leaves, structure = jax.tree.flatten(opt_state)
    leaves = [leaf if at is None else _carry(leaf, sources[at]) for leaf, at in zip(leaves, owners, strict=True)]
    carried = jax.tree.unflatten(structure, leaves)
    if isinstance(opt_state, nnx.Optimizer):
        nnx.update(opt_state, nnx.state(carried))
        return opt_state
    return carried


def _sparse_layers(model: nnx.Module) -> dict[Path, SparseLinear]:
    layers = {path: node for path, node in nnx.iter_graph(model) if isinstance(node, SparseLinear)}
    if not layers:
        raise ValueError(f"model, a {type(model).__name__}, has no CSRLinear or BlockSparseLinear layer to prune")
    stacked = any(layer.pattern.by_row.columns.ndim != 1 for layer in layers.values())
    if stacked or any(isinstance(layer.values[...], jax.core.Tracer) for layer in layers.values()):
        raise ValueError("prune_and_regrow runs on the host: call it outside jit, on layers that vmap has not stacked")
    return layers


def _fractions(fraction: float | Mapping[str, float], layers: dict[Path, SparseLinear]) -> dict[Path, float]:
    paths = {".".join(map(str, path)): path for path in layers}
    given = fraction if isinstance(fraction, Mapping) else dict.fromkeys(paths, fraction)
    for name, share in given.items():
        if name not in paths:
            raise ValueError(
                f"fraction names {name!r}, which is no sparse layer of model; there are {', '.join(paths)}"
            )
        if not 0 <= share <= 1:
            raise ValueError(f"fraction must be between 0 and 1, not {share}")
    return {path: given.get(name, 0) for name, path in paths.items()}


def _side(layer: SparseLinear) -> int:
    """Return the side of the squares that move as one, and in which positions count. A single weight has side 1."""
    return getattr(layer.pattern, "block_size", 1)


def _empty(layer: SparseLinear) -> int:
    return (math.prod(layer.pattern.shape) - layer.pattern.nnz) // _side(layer) ** 2


def _count_to_move(layer: SparseLinear, fraction: float) -> int:
    return min(round(fraction * len(layer.values)), _empty(layer))


def _moment_owners(opt_state: Any, layers: dict[Path, SparseLinear]) -> list[Path | None]:
    """Find the layer whose values each leaf of the state mirrors. Optax nests copies of the parameter tree."""
    endings = {
        path: "".join(f"/{part}" for part in (*path, "values")) for path in sorted(layers, key=len, reverse=True)
    }

    def owner(keys: Any, leaf: Any) -> Path | None:
        name = "/" + jax.tree_util.keystr(keys, simple=True, separator="/").removesuffix("/value")
        path = next((path for path, ending in endings.items() if name.endswith(ending)), None)
        if path is None or np.shape(leaf) != layers[path].values.shape:
            return None
        # Optax holds a copy in a tuple or a field. Under a dictionary's key it is part of a larger model.
        depth = name.removesuffix(endings[path]).count("/")
        if depth and isinstance(keys[depth - 1], jax.tree_util.DictKey):
            raise ValueError(
                f"opt_state holds {name[1:]}, so it is for a larger model; give the whole model, and fraction by layer"
            )
        return path

    return [owner(keys, leaf) for keys, leaf in jax.tree.leaves_with_path(opt_state)]


def _random_positions(rng: np.random.Generator, layer: SparseLinear, count: int) -> np.ndarray:
    """Draw ranks among the empty positions, and step over the entries that come before each."""
    ranks = draw_positions(rng, _empty(layer), count)
    empty_before = layer.pattern.positions() - np.arange(len(layer.values))
    return ranks + np.searchsorted(empty_before, ranks, side="right")


class _ProbeWeight(nnx.Variable):
    """Zeros that are added to some rows of a sparse matrix. Their gradient is the dense gradient of those rows."""


class _Probe(nnx.Module):
    def __init__(self, layer: SparseLinear, rows: np.ndarray) -> None:
        self.weight = _ProbeWeight(jnp.zeros((len(rows), layer.pattern.shape[1]), jnp.float32))
        self.rows, self.feature_major = nnx.Variable(jnp.asarray(rows)), layer.feature_major

    def __call__(self, x: Array, y: Array) -> Array:
        if self.feature_major:
            return y.at[self.rows[...]].add(jnp.tensordot(self.weight[...], x, 1).astype(y.dtype), mode="drop")
        return y.at[..., self.rows[...]].add((x @ self.weight[...].T).astype(y.dtype), mode="drop")


@functools.partial(jax.jit, static_argnums=(0, 1))
def _probe_gradients(loss: Any, graph: Any, probes: Any, rest: Any, batch: Sequence[Any]) -> Any:
    return jax.grad(lambda probes: loss(nnx.merge(graph, probes, rest, copy=True), *batch))(probes)


def _steepest_positions(
    model: nnx.Module, loss: Any, batch: Sequence[Any], counts: dict[Path, int]
) -> dict[Path, np.ndarray]:
    """Find the empty positions with the largest gradients. A large layer takes a pass for each band of rows."""
    probed = nnx.clone(model)
    layers = _sparse_layers(probed)
    shapes = {path: layer.pattern.shape for path, layer in layers.items()}
    sides = {path: _side(layer) for path, layer in layers.items()}
    bands = {
        path: min(height, max(PROBE_ELEMENTS // (width * sides[path]), 1) * sides[path])
        for path, (height, width) in shapes.items()
    }
    taken = {path: layer.pattern.positions() for path, layer in layers.items()}
    best = {path: (np.zeros(0, np.int64), np.zeros(0, np.float32)) for path in layers}
    for step in range(max(-(-shapes[path][0] // band) for path, band in bands.items())):
        for path, layer in layers.items():
            layer.probe = nnx.data(_Probe(layer, step * bands[path] + np.arange(bands[path])))
        gradients = dict(nnx.to_flat_state(_probe_gradients(loss, *nnx.split(probed, _ProbeWeight, ...), tuple(batch))))
        for path, (height, width) in shapes.items():
            top = step * bands[path]
            gradient = np.asarray(gradients[*path, "probe", "weight"][...])[: max(height - top, 0)]
            first, scores = top * width // sides[path] ** 2, block_norms(gradient, sides[path]).ravel()
            if not np.isfinite(scores).all():
                raise ValueError("the gradient of loss is not finite on this batch, so RigL cannot rank the positions")
            best[path] = _best_so_far(best[path], scores, first, taken[path], counts[path])
    return {path: positions for path, (positions, _) in best.items()}


def _best_so_far(
    best: tuple[np.ndarray, np.ndarray], scores: np.ndarray, first: int, taken: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `count` best positions and their scores, after a band of `scores` that starts at `first`."""
    scores[taken[(taken >= first) & (taken < first + len(scores))] - first] = -1
    top = largest(scores, count)
    positions, scores = np.append(best[0], first + top), np.append(best[1], scores[top])
    top = largest(scores, count)
    return positions[top], scores[top]


def rewire(positions: Any, magnitudes: Any, grown: Any, count: Any) -> tuple[Any, Any]:
    """Replace the `count` entries of least magnitude by the first `count` of the `grown` positions.

    `positions` and `magnitudes` are `[n]`, in NumPy or in JAX, where `count` may be traced. Return the new positions,
    ascending, and for each its index among the old ones, or `n` if it has grown. Of equal entries, the first stay.
    """
    xp, n = positions.__array_namespace__(), len(positions)
    strongest = xp.argsort(-magnitudes, stable=True)
    stays = xp.arange(n) < n - count
    new = xp.concatenate([positions[strongest], grown])[xp.arange(n) + xp.where(stays, 0, count)]
    ascending = xp.argsort(new)
    return new[ascending], xp.where(stays, strongest, n)[ascending]


def _rewire(layer: SparseLinear, grown: np.ndarray) -> np.ndarray:
    """Put `grown` in place of the smallest weights. Return each entry's old index, or their count if it had none."""
    old, values, side = layer.pattern, np.asarray(layer.values[...]), _side(layer)
    magnitudes = block_norms(values.reshape(-1, side), side).ravel()
    positions, sources = rewire(old.positions(), magnitudes, grown, len(grown))
    layer.connectivity.set_value(jax.tree.map(_placed_like, old.with_positions(positions), old))
    layer.values.set_value(_carry(layer.values[...], sources))
    return sources


def _carry(array: Array, sources: np.ndarray) -> Array:
    return _placed_like(np.concatenate([array, np.zeros((1, *array.shape[1:]), array.dtype)])[sources], array)


def _placed_like(new: Any, old: Any) -> Array:
    """Put `new` on the devices of `old`, as free to move as that was, or a jitted step would be compiled again."""
    return jax.device_put(new, old.sharding if getattr(old, "committed", False) else None)
