"""An axis of the device mesh as code inside `shard_map` sees it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsparse.kernels.array_types import varying_over


@dataclasses.dataclass(frozen=True)
class Axis:
    """The default, with no name, is a single device: every collective is then the identity."""

    name: str | None = None
    size: int = 1

    def index(self) -> Array:
        return jnp.int32(0) if self.name is None else lax.axis_index(self.name)

    def vary(self, tree: Any) -> Any:
        """Let each device treat its copy of `tree` as its own, so that gradients stay local until they are summed."""
        return tree if self.name is None else varying_over(tree, [self.name])

    def sum(self, tree: Any) -> Any:
        return tree if self.name is None else lax.psum(self.vary(tree), self.name)

    def stack(self, own: Array) -> Array:
        """Stack the devices' arrays into `[devices, ...]`. It is a sum, so `shard_map` knows that all get the same."""
        places = jnp.arange(self.size).reshape(-1, *[1] * own.ndim)
        return self.sum(jnp.where(places == self.index(), own, 0))

    def gather(self, rows: Array) -> Array:
        """Join the devices' `rows`. The gradient is summed, and each device takes its own rows of it."""
        return rows if self.size == 1 else lax.all_gather(rows, self.name, tiled=True)

    def scatter(self, array: Array) -> Array:
        """Sum over the devices, and return this device's rows."""
        return array if self.size == 1 else lax.psum_scatter(array, self.name, tiled=True)

    def own(self, array: Array) -> Array:
        """Return this device's rows of an array that all hold."""
        rows = len(array) // self.size
        return array if self.size == 1 else lax.dynamic_slice_in_dim(array, self.index() * rows, rows)

    def enter(self, x: Array) -> Array:
        """Megatron's f: every shard takes `x` as it is, and their gradients are summed."""
        return x if self.name is None else _enter(self, x)

    def leave(self, x: Array) -> Array:
        """Megatron's g: the shards' partial results are summed, and each takes the gradient as it is."""
        return x if self.name is None else _leave(self, x)


# The two rules are written out, so they also hold where `check_vma` is off, as the Pallas interpreter needs it to be.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _enter(axis: Axis, x: Array) -> Array:
    return axis.vary(x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _leave(axis: Axis, x: Array) -> Array:
    return axis.sum(x)


_enter.defvjp(lambda axis, x: (axis.vary(x), None), lambda axis, _, g: (axis.sum(g),))
_leave.defvjp(lambda axis, x: (axis.sum(x), None), lambda axis, _, g: (axis.vary(g),))

SINGLE = Axis()
