"""Running stacked blocks whose matrices lie on the host: the next block's arrive while this one computes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from jsparse.kernels.array_types import sum_dtype
from jsparse.layers.input_squares import RealTokens
from jsparse.layers.stacks import Stacks, is_on_host, member

RunBlock = Callable[[Any, Array, Array | None, Any], Array]
"""It maps a block, its input, its dropout keys and what else is known of the rows to its output."""


@dataclasses.dataclass(frozen=True)
class Streaming:
    """Each block takes all `micro_batches` in turn, so its matrices cross once in each pass.

    The backward pass computes each block again, from an input that has waited on the host if `offloads_inputs`.
    """

    micro_batches: int = 1
    offloads_inputs: bool = False

    def through(
        self, run: RunBlock, blocks: Sequence[Any], stacks: Stacks, x: Array, keys: Array | None, rows: Any
    ) -> Array:
        """Pass `x` through the stacked blocks. `keys` is `[repeats, period, batch, 2]`, and `rows` `[batch, ...]`."""
        graphs, real, states = zip(*(nnx.split(blocks[i], RealTokens, ...) for i in range(stacks.period)), strict=True)
        leaves, structure = jax.tree.flatten(states)

        def period(leaves: list[Array], x: Array, of_rows: Any) -> Array:
            (real, keys), rows = of_rows
            for i, state in enumerate(jax.tree.unflatten(structure, leaves)):
                x = run(nnx.merge(graphs[i], real[i], state, copy=True), x, None if keys is None else keys[:, i], rows)
            return x

        return self._differentiable(period)(leaves, x, (real, None if keys is None else keys.swapaxes(1, 2)), rows)

    def _differentiable(self, period: Callable[..., Array]) -> Callable[..., Array]:
        """A scan's own backward pass would keep every block's matrices on the device."""

        def forward(leaves: list[Array], x: Array, stacked_rows: Any, rows: Any) -> tuple[Array, Array]:
            def turn(x: Array, own: Any) -> tuple[Array, Array]:
                y = self._in_micro_batches(lambda *part: (None, period(own[0], *part)), x, (own[1], rows))[1]
                return y, jax.device_put(x, jax.memory.Space.Host) if self.offloads_inputs else x

            return scan_with_prefetch(turn, x, (leaves, stacked_rows))

        def saving(*given: Any) -> tuple[Array, Any]:
            leaves, *others = jax.custom_derivatives.custom_vjp_primal_tree_values(given)
            trained = {place: leaves[place] for place, leaf in enumerate(given[0]) if leaf.perturbed}
            y, inputs = forward(leaves, *others)
            return y, (leaves, trained, inputs, *others[1:])

        def backward(saved: Any, g: Array) -> tuple[Any, ...]:
            leaves, trained, inputs, stacked_rows, rows = saved

            def turn(g: Array, own: Any) -> tuple[Array, Any]:
                leaves, x, own_rows = own

                def pull_back(x: Array, g: Array, of_rows: Any) -> tuple[Any, Array]:
                    def of_trained(some: dict[int, Array], x: Array) -> Array:
                        return period([some.get(place, leaf) for place, leaf in enumerate(leaves)], x, of_rows)

                    return jax.vjp(of_trained, {place: leaves[place] for place in trained}, x)[1](g)

                grads, g = self._in_micro_batches(pull_back, x, g, (own_rows, rows))
                return g, grads

            g, grads = scan_with_prefetch(turn, g, (leaves, inputs, stacked_rows), reverse=True)
            return list(map(grads.get, range(len(leaves)))), g, None, None

        streamed = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
        streamed.defvjp(saving, backward, symbolic_zeros=True)
        return streamed

    def _in_micro_batches(self, function: Callable[..., tuple[Any, Array]], *rows: Any) -> tuple[Any, Array]:
        """Sum the function's first result over the micro-batches in float32, and join the rows of its second."""
        if self.micro_batches == 1:
            return function(*rows)
        parts = jax.tree.map(lambda x: x.reshape(self.micro_batches, -1, *x.shape[1:]), rows)
        shapes = jax.eval_shape(function, *jax.tree.map(lambda x: x[0], parts))[0]

        def add(total: Any, part: Any) -> tuple[Any, Array]:
            term, y = function(*part)
            return jax.tree.map(jnp.add, total, term), y

        total, y = lax.scan(add, jax.tree.map(lambda s: jnp.zeros(s.shape, sum_dtype(s)), shapes), parts)
        return jax.tree.map(lambda x, s: x.astype(s.dtype), total, shapes), y.reshape(-1, *y.shape[2:])


def scan_with_prefetch(function: Callable[[Any, Any], Any], carry: Any, stacks: Any, *, reverse: bool = False) -> Any:
    """Do as `lax.scan`, and copy the next slices of the `stacks` that lie on the host while a turn computes."""
    leaves, structure = jax.tree.flatten(stacks)
    on_host = {place: leaf for place, leaf in enumerate(leaves) if is_on_host(leaf)}
    on_device = {place: leaf for place, leaf in enumerate(leaves) if place not in on_host}
    last = len(leaves[0]) - 1

    def fetched(turn: Any) -> dict[int, Array]:
        """The last turn asks for a slice past the end, and gets the last one again."""
        return {place: member(leaf, last - turn if reverse else turn) for place, leaf in on_host.items()}

    def turn(state: Any, own: dict[int, Array]) -> tuple[Any, Any]:
        count, carry, arrived = state
        coming = fetched(lax.div(2 * count + 2, 2))  # XLA would take `count + 1` from the loop, at the turn's end.
        # XLA starts a copy only a few kernels before it must end, unless it is told that these take no time.
        with set_xla_metadata(latency_metadata=1):
            carry, result = function(carry, jax.tree.unflatten(structure, map((own | arrived).get, range(len(leaves)))))
        # XLA cannot know that this choice is always the same. Without it, a copy would wait until the arrays in use are
        # free, and go there. It reads the carry so that nothing waits for the copy before the turn has ended.
        always = (count >= 0) | (jax.tree.leaves(carry)[0].ravel()[0] > 0)
        result = jax.tree.map(lambda x: x if is_on_host(x) else jnp.where(always, x, 0), result)
        return (count + 1, carry, jax.tree.map(lambda *both: jnp.where(always, *both), coming, arrived)), result

    first = jnp.int32(0), carry, fetched(0)
    (_, carry, _), results = lax.scan(turn, first, on_device, last + 1, reverse=reverse)
    return carry, results
