"""Offload: which stacks of a state lie in the host's pinned memory, and how a compiled program works on them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsparse.layers.stacks import NO_STACKS, Stacks, member, with_member
from jsparse.training.state import TrainState

Path = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Columns:
    """Stands for an offloaded matrix of which only these `values` change, from `start` on in each group of `span`."""

    values: Array
    start: Array
    span: int


@dataclasses.dataclass(frozen=True, eq=False)
class Offload:
    """The stacks named in `matrices` lie on the host. With `optimizer`, so do their windows' masters and moments."""

    stacks: Stacks = NO_STACKS
    matrices: frozenset[str] = frozenset()
    optimizer: bool = False

    def holds(self, path: Path) -> bool:
        """Say whether the host holds the leaf at this path of a `TrainState`."""
        fields = [_key(key) for key in path]
        of_optimizer = fields[0] == "opt_state" or fields[:2] == ["method_state", "master"]
        return fields[-1] in self.matrices and (fields[0] == "params" or (of_optimizer and self.optimizer))

    def by_block(self, function: Callable[..., Any], state: TrainState, *given: Any) -> tuple[TrainState, Any]:
        """Return `function(state, *given, None)`, which is a state and a tree of other results.

        If anything is offloaded, the function runs on one block of each stack at a time, still with a leading axis,
        and its last argument is that block's place `[1]` in the stacks. A leaf is a stack if its key names one. The
        state's stacks are changed where they lie. Those that the function hands back as they came are not written, and
        it may give `Columns` in place of a matrix on the host.
        """
        if not self.matrices:
            return function(state, *given, None)
        stacks = self._stacks_in((state, *given))

        def applied(blocks: dict[Path, Array], index: Array) -> Any:
            arguments = jax.tree.map_with_path(blocks.get, (state, *given))
            return function(*arguments, index[None])

        # No result outside the stacks depends on them, so zeros serve to compute those.
        zeros = {path: jnp.zeros((1, *stack.shape[1:]), stack.dtype) for path, stack in stacks.items()}
        outline = applied(zeros, jnp.int32(0))
        made = {path: leaf for path, leaf in self._stacks_in(outline).items() if leaf is not zeros.get(path)}
        in_place = made.keys() & self._stacks_in((state,)).keys()

        def turn(index: Array, values: list[Array]) -> list[Array]:
            written = dict(zip(made, values, strict=True))
            read = stacks | {path: written[path] for path in in_place}
            results = self._stacks_in(applied({path: member(read[path], index)[None] for path in read}, index))
            return [_stored(written[path], results[path], index) for path in made]

        first = [stacks[path] if path in in_place else self._empty(path, leaf) for path, leaf in made.items()]
        final = stacks | dict(zip(made, lax.fori_loop(0, self.stacks.repeats, turn, first), strict=True))
        return jax.tree.map_with_path(final.get, outline)

    def _stacks_in(self, tree: Any) -> dict[Path, Any]:
        return {path: leaf for path, leaf in jax.tree.leaves_with_path(tree) if self.stacks.holds(_key(path[-1]))}

    def _empty(self, path: Path, block: Array) -> Array:
        stack = jnp.zeros((self.stacks.repeats, *block.shape[1:]), block.dtype)
        return jax.device_put(stack, jax.memory.Space.Host) if path[0].idx == 0 and self.holds(path[1:]) else stack


def _stored(stack: Array, result: Array | Columns, index: Array) -> Array:
    if not isinstance(result, Columns):
        return with_member(stack, result[0], index)
    grouped = stack.reshape(*stack.shape[:2], -1, result.span)
    values = result.values.astype(stack.dtype).reshape(1, *grouped.shape[1:3], -1)
    values, corner = jax.device_put(values, jax.memory.Space.Host), (index, 0, 0, result.start[0].astype(jnp.int32))
    return lax.dynamic_update_slice(grouped, values, corner, allow_negative_indices=False).reshape(stack.shape)


def _key(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True)
