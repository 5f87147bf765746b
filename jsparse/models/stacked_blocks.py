"""Running blocks whose arrays are `Stacks`."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax import Array, lax

from jsparse.config.model import GPTConfig
from jsparse.layers.stacks import NO_STACKS, Stacks
from jsparse.models.streamed_blocks import RunBlock, Streaming
from jsparse.ops.slices import unstack


def stacks_of(config: GPTConfig) -> Stacks:
    """Return the stacks that the model allows. A scan hands a block nothing but the result of the one before."""
    return NO_STACKS if config.layer_input_dim or config.shared_kv_layers else Stacks.of(config.kinds)


def scan_blocks(
    run: RunBlock,
    blocks: Sequence[Any],
    stacks: Stacks,
    x: Array,
    keys: Array | None,
    rows: Any,
    streaming: Streaming | None,
) -> Array:
    """Pass `x` through the stacked blocks. `keys` is `[batch, all blocks, 2]`, and `rows` goes to `run` as it is."""
    if keys is not None:
        keys = keys[:, : stacks.blocks].reshape(len(keys), stacks.repeats, stacks.period, 2).transpose(1, 2, 0, 3)
    if streaming is not None:
        return streaming.through(run, blocks, stacks, x, keys, rows)
    graphs, states = zip(*(nnx.split(blocks[index]) for index in range(stacks.period)), strict=True)

    def through_period(x: Array, own: tuple[Any, Array | None]) -> tuple[Array, None]:
        states, keys = own
        for index, (graph, state) in enumerate(zip(graphs, states, strict=True)):
            x = run(nnx.merge(graph, state, copy=True), x, None if keys is None else keys[index], rows)
        return x, None

    return lax.scan(through_period, x, (states, keys))[0]


def unstacked_blocks(blocks: Sequence[Any], stacks: Stacks) -> list[Any]:
    """Return every block, each with its own slices of the stacks."""
    each = list(blocks)
    for first in range(stacks.period):
        graph, state = nnx.split(blocks[first])
        leaves, structure = jax.tree.flatten(state)
        states = [jax.tree.unflatten(structure, own) for own in zip(*map(unstack, leaves), strict=True)]
        each[first : stacks.blocks : stacks.period] = [nnx.merge(graph, state, copy=True) for state in states]
    return each
