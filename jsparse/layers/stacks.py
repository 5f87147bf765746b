"""Stacks: the arrays of blocks that are alike, held as one with a leading axis, so that a program handles them once.

A stack goes by the name of its first block's array. Only compiled programs work on stacks: files and NumPy hold
every block's arrays under their own names.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse.ops.slices import split
from jsparse.parallel.mesh import ON_HOST

Value = TypeVar("Value")

_BLOCK = re.compile(r"(?<=\bblocks\.)\d+(?=\.)")


@dataclasses.dataclass(frozen=True)
class Stacks:
    """The model's first `period` blocks recur `repeats` times. Any blocks after those stand alone."""

    period: int = 0
    repeats: int = 0

    @classmethod
    def of(cls, kinds: Sequence[Hashable]) -> "Stacks":
        """Return the stacks that leave the fewest blocks to compile, for blocks of these `kinds`."""
        options = [cls()]
        for period in range(1, len(kinds) // 2 + 1):
            alike = next((i for i, kind in enumerate(kinds) if kind != kinds[i % period]), len(kinds))
            options.append(cls(period, alike // period))
        return max(options, key=lambda stacks: stacks.folded)

    @property
    def blocks(self) -> int:
        """The number of blocks that lie in stacks."""
        return self.period * self.repeats

    @property
    def folded(self) -> int:
        """The number of blocks that need no tracing and no compiling of their own."""
        return self.blocks - self.period

    def holds(self, name: str) -> bool:
        """Say whether the array of this name lies in a stack. The name may be a longer path, as in a checkpoint."""
        return 0 <= block_of(name) < self.blocks

    def members(self, name: str) -> list[str]:
        """Return the names of the arrays that the stack `name` holds, or just `name` if that is no stack."""
        if not self.holds(name):
            return [name]
        return [_BLOCK.sub(str(block), name) for block in range(block_of(name), self.blocks, self.period)]

    def stack_of(self, name: str) -> str:
        """Return the name under which the devices hold the array `name`."""
        return _BLOCK.sub(str(block_of(name) % self.period), name) if self.holds(name) else name

    def shape(self, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape in which the devices hold the array `name`, from that of one block."""
        return (self.repeats, *shape) if self.holds(name) else tuple(shape)

    def over(self, name: str, function: Callable[..., Value]) -> Callable[..., Value]:
        """Turn a function of one block's arrays into one of those that the devices hold for `name`."""
        return jax.vmap(function) if self.holds(name) else function

    def for_each_block(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """Give each member of a stack its stack's value, in the order of the blocks. Other names come last."""
        each = {own: value for name, value in values.items() for own in self.members(name)}
        order = sorted(each, key=lambda name: (block_of(name) < 0, block_of(name))) if self.blocks else each
        return {name: each[name] for name in order}

    def unstacked(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Return every block's own array. Those of a NumPy stack are views, and those of a device's are copies."""
        each = {name: array for name, array in arrays.items() if not self.holds(name)}
        for name in filter(self.holds, arrays):
            stack = arrays[name]
            for index, own in enumerate(self.members(name)):
                each[own] = _member(stack, np.uint32(index)) if isinstance(stack, Array) else stack[index, ...]
        return each

    def places(self, sizes: Mapping[str, int], order: Callable[[Any], Iterable[str]] = list) -> dict[str, np.ndarray]:
        """Lay out a vector with so many entries for each array. Return their places, `[repeats, size]` for a stack.

        `order` sorts the names of all blocks' arrays, so the vector is the same with stacks as without.
        """
        each = self.for_each_block(sizes)
        names = list(order(each))
        bounds = itertools.pairwise(itertools.accumulate(map(each.__getitem__, names), initial=0))
        own = dict(zip(names, itertools.starmap(np.arange, bounds), strict=True))
        return {
            name: np.reshape([own[m] for m in self.members(name)], self.shape(name, [sizes[name]])) for name in sizes
        }

    def parts(self, vector: Array, places: Mapping[str, np.ndarray]) -> dict[str, Array]:
        """Cut `vector` into the entries of each array, at the `places` that fill it."""
        if self.blocks or not places:
            return {name: vector[where] for name, where in places.items()}
        names = sorted(places, key=lambda name: places[name][0])
        return dict(zip(names, split(vector, [len(places[name]) for name in names]), strict=True))

    def put(self, arrays: dict[str, Array], name: str, array: Array, *, on_host: bool = False) -> None:
        """Add one block's `array` to the devices' `arrays`. A stack is filled in place, so none is held twice.

        With `on_host`, a new stack lies in the host's pinned memory.
        """
        if not self.holds(name):
            arrays[name] = array
            return
        stack, shape = self.stack_of(name), self.shape(name, array.shape)
        if stack not in arrays and on_host:  # JAX's own zeros would pass through the device.
            arrays[stack] = jax.device_put(np.zeros(shape, array.dtype), array.sharding.with_memory_kind(ON_HOST))
        elif stack not in arrays:
            arrays[stack] = jnp.zeros(shape, array.dtype, device=array.sharding)
        arrays[stack] = _with_member(arrays[stack], array, np.uint32(block_of(name) // self.period))


NO_STACKS = Stacks()


def block_of(name: str) -> int:
    """Return the number of the block that the array `name` belongs to, or -1."""
    found = _BLOCK.search(name)
    return -1 if found is None else int(found[0])


def is_on_host(array: Any) -> bool:
    """Say whether an array, which may be abstract or traced, lies in the host's pinned memory."""
    return jax.typeof(array).memory_space == jax.memory.Space.Host


def member(stack: Array, index: Array) -> Array:
    """Return one block's array on the device, wherever the stack lies."""
    own = lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)
    return jax.device_put(own, jax.memory.Space.Device) if is_on_host(stack) else own


def with_member(stack: Array, array: Array, index: Array) -> Array:
    """Return `stack` with one block's `array` from the device."""
    own = jax.device_put(array[None], jax.memory.Space.Host) if is_on_host(stack) else array[None]
    return lax.dynamic_update_slice_in_dim(stack, own, index, 0, allow_negative_indices=False)


def to_numpy(array: Array) -> np.ndarray:
    """Fetch an array. An offloaded stack goes by way of the device, since a view of it would forbid its donation."""
    if not is_on_host(array):
        return np.asarray(array)
    copy = np.empty(array.shape, array.dtype)
    for index in range(len(copy)):
        copy[index] = _member(array, np.uint32(index))
    return copy


_member, _with_member = jax.jit(member), jax.jit(with_member, donate_argnums=0)
