"""Ways to hold less of a long row for the backward pass, at the price of computing it again."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jsparse.layers.chunks import Pool
from jsparse.layers.input_squares import RealTokens

MLP_TILE = 2048
"""The most tokens in a tile. So many keep its matmuls far longer than the passes over the weights that it adds."""


def recomputed_from_host(run: Callable[..., Any], *, scanned: bool) -> Callable[..., Any]:
    """Do as `nnx.remat` for `run(block, x, ...)`, and let `x` wait for the backward pass in the host's memory."""
    if not scanned:
        return _with_timely_copy(run)
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["input"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    return nnx.remat(lambda block, x, *rest: run(block, checkpoint_name(x, "input"), *rest), policy=policy)


def _with_timely_copy(run: Callable[..., Any]) -> Callable[..., Any]:
    """Outside a scan, XLA would put each copy off until the backward pass, so a barrier ties it to the block's result.

    The forward pass of `again` is dead code. Inside a scan, XLA cannot follow the host's array through the barrier.
    """

    @nnx.remat
    def again(block: Any, x: Array, on_host: Array, *rest: Any) -> Any:
        return run(block, _with_value(x, jax.device_put(on_host, jax.memory.Space.Device)), *rest)

    def call(block: Any, x: Array, *rest: Any) -> Any:
        graph, state = nnx.split(block)
        state, fixed, others = lax.stop_gradient((state, x, rest))
        result = run(nnx.merge(graph, state, copy=True), fixed, *others)
        result, on_host = lax.optimization_barrier((result, jax.device_put(fixed, jax.memory.Space.Host)))
        return jax.tree.map(_with_value, again(block, x, on_host, *rest), result)

    return call


@jax.custom_jvp
def _with_value(differentiated: Array, value: Array) -> Array:
    """Return `value`, with the derivative of an equal array that need then not be computed."""
    return value


_with_value.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def in_tiles(function: Callable[[Any, Array], Array], modules: Any, x: Array) -> Array:
    """Compute `function(modules, x)`, which treats each token of `x` `[batch, tokens, width]` alone, a tile at a time.

    The backward pass computes each tile again. Under a recomputed block that is free, as the block then need not.
    """
    tokens = x.shape[0] * x.shape[1]
    count = -(-tokens // MLP_TILE)

    def cut(array: Array) -> Array:
        flat = array.reshape(tokens, *array.shape[2:])
        flat = jnp.pad(flat, [(0, -tokens % count)] + [(0, 0)] * (flat.ndim - 1))
        return flat.reshape(count, 1, -1, *flat.shape[1:])

    graph, *states = nnx.split(modules, Pool, RealTokens, ...)
    pool, real, rest = states

    def of_tile(pool: Any, tile: tuple[Array, Any]) -> tuple[Any, Array]:
        own = nnx.merge(graph, pool, tile[1], rest, copy=True)
        y = function(own, tile[0])
        return nnx.state(own, Pool), y

    pool, y = lax.scan(jax.checkpoint(of_tile, prevent_cse=count == 1), pool, jax.tree.map(cut, (x, real)))
    nnx.update(modules, pool)
    return y.reshape(-1, y.shape[-1])[:tokens].reshape(x.shape)
