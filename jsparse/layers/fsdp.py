"""FSDP: the replicas share out a layer's rows, and gather them only for as long as a matmul takes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax import Array, lax

from jsparse.kernels.array_types import like_varying
from jsparse.names import named_leaves, replace_leaves

_SHARDED_BY_ROW = "weight", "tap.sink"


def gathered_matmul(layer: Any, x: Array, bias: Array | None) -> Array:
    """Run the layer's `local_matmul` on the gathered weight, and gather the weight again for dX.

    dW is reduce-scattered. No gather waits for an activation, so XLA can start it during the layer before.
    """
    graph, state = nnx.split(layer)
    replicas = layer.replicas

    def gathered(state: Any) -> Any:
        rows = {name: leaf for name, leaf in named_leaves(state).items() if name in _SHARDED_BY_ROW}
        return nnx.merge(graph, replace_leaves(state, jax.tree.map(replicas.gather, rows)), copy=True)

    def without_tap(x: Array, state: Any) -> Array:
        whole = gathered(state)
        whole.tap = None
        return whole.local_matmul(x, None)

    y = gathered(state).local_matmul(lax.stop_gradient(x), bias)
    return _with_dx(without_tap, *like_varying((y, x)), lax.stop_gradient(state))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_dx(matmul: Callable[[Array, Any], Array], y: Array, x: Array, state: Any) -> Array:
    """Return `y`, which is `matmul(x, state)` of an `x` whose gradient was stopped, and restore that gradient."""
    return y


def _pull_back(matmul: Callable[[Array, Any], Array], saved: tuple[Array, Any], g: Array) -> tuple[Array, Array, None]:
    # Without the barrier XLA would keep what the forward pass gathered. It drops the matmul, and `x` with it.
    x, state = saved[0], lax.optimization_barrier(saved[1])
    return g, jax.vjp(lambda x: matmul(x, state), x)[1](g)[0], None


_with_dx.defvjp(lambda _, y, x, state: (y, (x, state)), _pull_back)
