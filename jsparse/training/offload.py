"""Offload: which stacks of a state lie in the host's pinned memory, and how a compiled program works on them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsparse.layers.stacks import NO_STACKS, Stacks, member, with_member
from jsparse.layers.window import ColumnWindow
from jsparse.training.state import TrainState

Path = tuple[Any, ...]

_WORD, _MOST_WORDS = 4, 190_000
"""A kernel writes a window to the host in words of so many bytes, and so many words at a time. For more, XLA would give
each thread several words, and the bus would carry them one by one."""


@dataclasses.dataclass(frozen=True)
class Columns:
    """Stands for an offloaded matrix of which only the frame of the `window` at `start` changes, to these `values`."""

    values: Array
    start: Array
    window: ColumnWindow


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
    each = math.gcd(max(_WORD // stack.dtype.itemsize, 1), result.window.alignment)

    def in_words(array: Array, width: int) -> Array:
        grouped = array.reshape(*array.shape[:2], -1, width // each, *[each] * (each > 1))
        return lax.bitcast_convert_type(grouped, f"uint{8 * each * array.dtype.itemsize}")

    frame, start = result.window.frame, result.window.frame_start(result.start[0]).astype(jnp.int32) // each
    words, values = in_words(stack, frame.span), in_words(result.values.astype(stack.dtype), frame.width)
    rows = max(_MOST_WORDS // values[0, 0].size, 1)
    for row in range(0, values.shape[1], rows):
        piece = jax.device_put(values[:, row : row + rows], jax.memory.Space.Host)
        words = lax.dynamic_update_slice(words, piece, (index, row, 0, start), allow_negative_indices=False)
    return lax.bitcast_convert_type(words, stack.dtype).reshape(stack.shape)


def _key(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True)
