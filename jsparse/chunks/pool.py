"""In-place updates of the active rows of full-size arrays, from the pool."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array

from jsparse.chunks.layout import Selection
from jsparse.kernels import dispatch
from jsparse.kernels.chunk_operands import RowUpdate

_LAYERS_A_LAUNCH = 4  # One Transformer block: every block then shares one compiled kernel.


def map_active(
    update: RowUpdate,
    arrays: Sequence[Mapping[str, Array]],
    pool: Array,
    selection: Selection,
    implementation: str | None,
    coefficients: Array | None = None,
) -> tuple[Array, list[dict[str, Array]]]:
    """Apply `update` to `pool` and the active rows of `arrays`, each of which holds the layout's leaves by name.

    `coefficients` is `[n, 2, chunks]`, for weights and biases. Gives the pool and the leaves that the update wrote.
    """
    kernels = dispatch.backend("chunk", dispatch.resolve(implementation, pool.dtype))
    layers = selection.layout.layers
    if coefficients is None:
        coefficients = jnp.zeros((1, 2, selection.layout.n_chunks), pool.dtype)
    results: list[dict[str, Array]] = [{} for _ in range(update.written)]
    for first in range(0, len(layers), _LAYERS_A_LAUNCH):
        group = layers[first : first + _LAYERS_A_LAUNCH]
        operands = [[[leaves[name] for leaves in arrays] for name in layer.names] for layer in group]
        chunks = selection.of_layers(*range(first, first + len(group)))
        pool, written = kernels.map_active(update, pool, chunks, operands, coefficients)
        for layer, parts in zip(group, written, strict=True):
            for name, part in zip(layer.names, parts, strict=True):
                for result, array in zip(results, part, strict=True):
                    result[name] = array
    return pool, results


def add_pool(
    arrays: Sequence[Mapping[str, Array]], pool: Array, selection: Selection, implementation: str | None
) -> list[dict[str, Array]]:
    """Add `pool` to the active rows of `arrays[0]`. Further arrays are copies of it, and get the rounded sums."""
    return map_active(RowUpdate(_add, len(arrays), writes_pool=False), arrays, pool, selection, implementation)[1]


def write_pool(
    leaves: Mapping[str, Array], pool: Array, selection: Selection, implementation: str | None
) -> dict[str, Array]:
    """Return the layout's leaves with `pool` in their active rows, rounded to their types."""
    return map_active(RowUpdate(_write, 1, writes_pool=False), [leaves], pool, selection, implementation)[1][0]


def read_pool(
    leaves: Mapping[str, Array], pool: Array, selection: Selection, which: Array, implementation: str | None
) -> Array:
    """Copy the active chunks among `which`, bool `[chunks]`, from the layout's leaves into `pool`."""
    coefficients = jnp.broadcast_to(which.astype(pool.dtype), (1, 2, len(which)))
    return map_active(RowUpdate(_read, 0, writes_pool=True), [leaves], pool, selection, implementation, coefficients)[0]


def _write(pooled: Array, *_: Sequence[Array]) -> tuple[Array, list[Array]]:
    return pooled, [pooled]


def _read(pooled: Array, rows: Sequence[Array], which: Sequence[Array]) -> tuple[Array, list[Array]]:
    return jnp.where(which[0] > 0, rows[0].astype(pooled.dtype), pooled), []


def _add(pooled: Array, rows: Sequence[Array], _: Sequence[Array]) -> tuple[Array, list[Array]]:
    return pooled, [rows[0] + pooled] * len(rows)
