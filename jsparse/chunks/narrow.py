"""A weight gradient for a few features of a layer's input."""

import jax
import jax.numpy as jnp
from jax import Array

from jsparse.kernels.dtypes import sum_dtype
from jsparse.kernels.varying import like_varying


def with_narrow_gradient(y: Array, narrow: Array, sink: Array) -> Array:
    """`y` `[..., out]`. The cotangent of `sink` `[out, k]` becomes `dy.T @ narrow`, for `narrow` `[..., k]`."""
    return _observed(*like_varying((y, narrow, sink)))


@jax.custom_vjp
def _observed(y: Array, narrow: Array, sink: Array) -> Array:
    return y


def _backward(saved: tuple[Array, Array], g: Array) -> tuple[Array, None, Array]:
    narrow, sink = saved
    product = jnp.einsum(
        "...o,...r->or", g, narrow, preferred_element_type=g.dtype if g.dtype == sink.dtype else sum_dtype(g)
    )
    # Without the barrier XLA may put this off to the end of the pass, and keep every layer's `g` until then.
    g, product = jax.lax.optimization_barrier((g, product.astype(sink.dtype)))
    return g, None, product


_observed.defvjp(lambda y, narrow, sink: (y, (narrow, sink)), _backward)
