"""Chunks of output rows: which exist, which are active, and where their gradients lie in the pool.

The pool is one array `[lines, chunk_size]`. An active chunk owns consecutive lines: one for each input column of its
weight, then one for its bias. Counting lines keeps every address in 32 bits, also in a pool of over 2^31 numbers.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jsparse.kernels.array_types import sum_dtype
from jsparse.kernels.chunk_operands import ActiveChunks


class ChunkedLayer(NamedTuple):
    """A linear layer: the names of its weight `[out_features, in_features]` and of its bias, if it has one."""

    weight: str
    bias: str | None
    out_features: int
    in_features: int

    @property
    def names(self) -> tuple[str, ...]:
        return (self.weight,) if self.bias is None else (self.weight, self.bias)


@dataclasses.dataclass(frozen=True)
class ChunkLayout:
    """All chunks of a model, numbered layer by layer."""

    layers: tuple[ChunkedLayer, ...]
    chunk_size: int

    def __post_init__(self) -> None:
        if self.chunk_size < 1:
            raise ValueError(f"chunk_size must be at least 1, not {self.chunk_size}")
        for layer in self.layers:
            if layer.out_features % self.chunk_size:
                common = np.gcd.reduce([other.out_features for other in self.layers])
                raise ValueError(
                    f"chunk_size {self.chunk_size} does not divide the {layer.out_features} rows of {layer.weight}; "
                    f"use a divisor of {common}, or keep that layer dense, as sparsify does with `where`"
                )
        if self.lines.sum() >= 2**31:
            raise ValueError(f"chunk_size {self.chunk_size} is too small to address a model this large; raise it")

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """`[layers + 1]`: layer `i` owns the chunks from `offsets[i]` up to `offsets[i + 1]`."""
        return np.cumsum([0, *(layer.out_features // self.chunk_size for layer in self.layers)])

    @functools.cached_property
    def lines(self) -> np.ndarray:
        """`[chunks]`: the lines of the pool that each chunk takes while it is active."""
        return self.per_chunk([layer.in_features + (layer.bias is not None) for layer in self.layers])

    @property
    def n_chunks(self) -> int:
        return int(self.offsets[-1])

    @property
    def names(self) -> tuple[str, ...]:
        """The weights and biases that the chunks cover."""
        return tuple(name for layer in self.layers for name in layer.names)

    def per_chunk(self, per_layer: Sequence[int]) -> np.ndarray:
        """Repeat each layer's number for its chunks: `[layers]` -> `[chunks]`."""
        return np.repeat(np.asarray(per_layer, np.int64), np.diff(self.offsets))

    def squared_norms(self, leaves: Mapping[str, Array]) -> Array:
        """Sum the squares of each chunk's weights and biases in full-size arrays, into `[chunks]`."""

        def squares(name: str) -> Array:
            leaf = leaves[name].astype(sum_dtype(leaves[name]))
            return jnp.square(leaf.reshape(len(leaf) // self.chunk_size, -1)).sum(axis=1)

        return jnp.concatenate([functools.reduce(jnp.add, map(squares, layer.names)) for layer in self.layers])


class Lines(NamedTuple):
    """What each line of a pool holds. All are `[capacity]`."""

    chunk: Array
    column: Array
    """The input column; the one after the last is the bias."""
    owned: Array
    """False past the last active chunk, where the others mean nothing."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Selection:
    """The chunks that train in one step. Only `layout` and `capacity` are static: a new choice compiles nothing."""

    active: Array
    """bool `[chunks]`."""
    starts: Array
    """int32 `[chunks + 1]`: chunk `c` owns the pool's lines from `starts[c]` up to `starts[c + 1]`."""
    ids: Array
    table: Array
    layout: ChunkLayout = dataclasses.field(metadata={"static": True})
    capacity: int = dataclasses.field(metadata={"static": True})
    """Lines in the pool."""

    @classmethod
    def from_mask(cls, layout: ChunkLayout, active: ArrayLike, capacity: int | None = None) -> Self:
        """Select the chunks where `active` (bool `[chunks]`) is true, in a pool of `capacity` lines.

        The default pool holds every chunk. A mask that does not fit is refused; under `jit`, where its values are
        unknown, the chunks that do not fit are left out of the result's `active`.
        """
        traced = isinstance(active, jax.core.Tracer)
        mask = jnp.asarray(active)
        if mask.shape != (layout.n_chunks,) or mask.dtype != bool:
            raise ValueError(f"active must be bool[{layout.n_chunks}], one a chunk, not {mask.dtype}{list(mask.shape)}")
        capacity = int(layout.lines.sum()) if capacity is None else capacity
        if capacity < layout.lines.max():
            raise ValueError(
                f"capacity counts the pool's lines, and one chunk takes up to {layout.lines.max()}, over {capacity}; "
                "for n chunks, give n * layout.lines.max()"
            )
        needed = 0 if traced else layout.lines[np.asarray(active)].sum()
        if needed > capacity:
            raise ValueError(f"active needs a pool of {needed} lines, but capacity is {capacity}; raise capacity")

        lines = layout.lines.astype(np.int32)
        mask &= jnp.cumsum(lines * mask) <= capacity
        sums = jnp.cumsum(jnp.stack([mask.astype(jnp.int32), lines * mask]), axis=1, dtype=jnp.int32)
        places, starts = jnp.pad(sums, ((0, 0), (1, 0)))
        chunks = jnp.arange(layout.n_chunks, dtype=jnp.int32)
        ids = jnp.zeros_like(places[1:]).at[jnp.where(mask, places[:-1], layout.n_chunks)].set(chunks, mode="drop")
        first, last = layout.offsets[:-1].astype(np.int32), layout.offsets[1:]
        table = jnp.stack([places[first], places[last] - places[first], starts[first], first], axis=1)
        return cls(mask, starts, ids, table, layout, capacity)

    @property
    def pool_shape(self) -> tuple[int, int]:
        return self.capacity, self.layout.chunk_size

    def of_layers(self, *layers: int) -> ActiveChunks:
        # As constants they would be fused into what reads them, and each layer would compile its own kernels.
        return ActiveChunks(self.ids, self.table, jax.lax.optimization_barrier(jnp.asarray(layers, jnp.int32)))

    def lines(self) -> Lines:
        line = jnp.arange(self.capacity, dtype=jnp.int32)
        chunk = jnp.searchsorted(self.starts[:-1], line, side="right") - 1
        return Lines(chunk, line - self.starts[chunk], line < self.starts[-1])

    def bias_lines(self) -> Array:
        """Mark the lines that hold a bias, as bool `[capacity]`."""
        biased = self.layout.per_chunk([layer.bias is not None for layer in self.layout.layers]) > 0
        last = jnp.where(self.active & biased, self.starts[1:] - 1, self.capacity)
        return jnp.zeros_like(last, bool, self.capacity).at[last].set(True, mode="drop")

    def squared_norms(self, pool: Array, *, lines: ArrayLike | None = None) -> Array:
        """Sum the squares of each chunk's part of `pool`, or of its first `lines`, into `[chunks]`; 0 if inactive."""
        lines = self.layout.lines if lines is None else lines
        line = jnp.arange(self.layout.lines.max())
        squares = jnp.take(jnp.square(pool).sum(axis=1), self.starts[:-1, None] + line, mode="clip")
        return jnp.where(line < jnp.where(self.active, lines, 0)[:, None], squares, 0).sum(axis=1)


class Compact(NamedTuple):
    """A gradient or an update without the inactive chunks. Its `Selection` says what the pool's lines mean."""

    dense: dict[str, Array]
    """The parameters that are not cut into chunks, by name."""
    pool: Array
    """`[capacity, chunk_size]`; lines that no chunk owns are zero."""


# `nnx.Optimizer` drops all of a gradient but its `nnx.Param`s. So NNX sees the fields as such, and JAX as arrays.
nnx.graphlib.register_pytree_node_type(
    Compact,
    flatten=lambda compact: ([(field, nnx.Param(value)) for field, value in compact._asdict().items()], None),
    unflatten=lambda fields, _: Compact(*(param.get_value() for _, param in fields)),
)
