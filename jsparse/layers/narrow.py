"""A weight gradient for a few features of a layer's input."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jsparse.kernels.array_types import like_varying, sum_dtype
from jsparse.ops.fp8 import FP8Activation, unquantized


def with_narrow_gradient(y: Array | FP8Activation, narrow: Array, sink: Array) -> Any:
    """`y` `[..., out]`. The cotangent of `sink` `[out, k]` becomes `dy.T @ narrow`, for `narrow` `[..., k]`."""
    return _observed(*like_varying((y, narrow, sink)))


@jax.custom_vjp
def _observed(y: Any, narrow: Array, sink: Array) -> Any:
    return y


def _backward(saved: tuple[Array, Array], g: Any) -> tuple[Any, None, Array]:
    (narrow, sink), dy = saved, unquantized(g)
    dtype = dy.dtype if dy.dtype == sink.dtype else sum_dtype(dy)
    product = jnp.einsum("...o,...r->or", dy, narrow, preferred_element_type=dtype)
    # Without the barrier XLA may put this off to the end of the pass, and keep every layer's `g` until then.
    g, product = jax.lax.optimization_barrier((g, product.astype(sink.dtype)))
    return g, None, product


_observed.defvjp(lambda y, narrow, sink: (y, (narrow, sink)), _backward)
