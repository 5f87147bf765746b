"""A loop over tiles of tokens, which can leave out the tokens that have no target.

Those that have one are then moved to the front, and the loop ends after the last tile that holds any. Its shapes are
static and its length is not, so one program is exact for every batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsparse.kernels import dispatch
from jsparse.kernels.array_types import varying_axes, varying_over

MAX_LOGIT_BYTES = 10**9

# With more tiles, less of the last one is wasted. But a GPU waits for the host before each, and reads the head again,
# so a tile needs enough tokens to be bound by its matmul, and enough multiplications to outlast the wait.
_SKIPPING_TILES = 8
_LEAST_TOKENS, _LEAST_MULTIPLICATIONS, _LEAST_TOKENS_ON_CPU = 512, 2**34, 64


class Tiles(NamedTuple):
    number: int
    skip_ignored: bool

    def padded(self, hidden: Array, targets: Array) -> tuple[Array, Array]:
        """Fill the last tile of `hidden` `[tokens, width]` and `targets` `[tokens]`."""
        padding = -len(hidden) % self.number
        return jnp.pad(hidden, ((0, padding), (0, 0))), jnp.pad(targets, (0, padding), constant_values=-1)

    def scan(self, function: Callable[..., Any], carry: Any, hidden: Array, targets: Array) -> tuple[Any, Any]:
        """Do as `lax.scan` over the tiles of the `padded` pair. The results of a tile that is skipped are zero.

        `function` may hold collectives among devices that have the same `targets`, as they take the same turns.
        """
        if not self.skip_ignored:
            return lax.scan(function, carry, (self._cut(hidden), self._cut(targets)))
        order = self._cut(jnp.argsort(targets < 0, stable=True))
        function = jax.jit(function)  # It is traced once, for its shapes and for the loop.

        def tile(index: Any) -> tuple[Array, Array]:
            return hidden[order[index]], targets[order[index]]

        def turn(index: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
            carry, results = function(state[0], tile(index))
            return carry, jax.tree.map(
                lambda stack, result: lax.dynamic_update_index_in_dim(stack, result, index, 0), state[1], results
            )

        def zeros(result: Any) -> Array:
            return varying_over(jnp.zeros((self.number, *result.shape), result.dtype), varying_axes(result))

        stacks = jax.tree.map(zeros, function.eval_shape(carry, tile(0))[1])
        turns = jnp.sum(targets[order[:, 0]] >= 0)
        return lax.fori_loop(jnp.zeros_like(turns), turns, turn, (carry, stacks))

    def map(self, function: Callable[..., Any], hidden: Array, targets: Array) -> Any:
        """Stack `function(hidden, targets)` of each tile."""
        return self.scan(lambda _, tile: ((), function(*tile)), (), hidden, targets)[1]

    def in_order(self, values: Array, targets: Array) -> Array:
        """Bring a loop's `values` `[tokens, ...]` into the order of `targets`. A token that was skipped gets zeros."""
        if not self.skip_ignored:
            return values
        places = jnp.where(targets >= 0, jnp.cumsum(targets >= 0) - 1, len(values))
        return values.at[places].get(mode="fill", fill_value=0)

    def joined(self, stacks: Any, targets: Array) -> Any:
        """Turn each of a loop's `stacks` `[tiles, tokens in a tile, ...]` into `[tokens, ...]`, `in_order`."""
        return jax.tree.map(lambda stack: self.in_order(stack.reshape(len(targets), *stack.shape[2:]), targets), stacks)

    def _cut(self, array: Array) -> Array:
        return array.reshape(self.number, -1, *array.shape[1:])


def choose_tiles(tokens: int, head: Array, itemsize: int, max_bytes: int, *, skip_ignored: bool) -> Tiles:
    """Cut `tokens` for a `head` `[vocabulary, width]`. Nothing is skipped if they are too few for two tiles."""
    needed = count_tiles(tokens, len(head) * itemsize, max_bytes)
    if not skip_ignored:
        return Tiles(needed, False)
    on_cpu = dispatch.target()[0] == "cpu"
    least = _LEAST_TOKENS_ON_CPU if on_cpu else max(_LEAST_TOKENS, _LEAST_MULTIPLICATIONS // head.size)
    number = _SKIPPING_TILES
    while number > 1 and tokens < number * least:
        number //= 2
    number = max(number, needed)
    return Tiles(number, number > 1)


def count_tiles(tokens: int, row_bytes: int, max_bytes: int = MAX_LOGIT_BYTES) -> int:
    """Return how many tiles keep the logits under `max_bytes`. A power of two keeps a round number of tokens round."""
    return 1 << max(0, (tokens - 1) // max(1, max_bytes // row_bytes)).bit_length()
