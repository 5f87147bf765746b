"""The norm at the start of a residual branch."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jsparse.kernels import dispatch
from jsparse.kernels.array_types import like_varying
from jsparse.kernels.xla.norm import forward
from jsparse.ops.fp8 import FP8Activation, quantize_activation


def norm_and_bypass(
    x: Array, weight: Array, bias: Array | None, *, eps: float, implementation: str | None = None
) -> tuple[Array, Array]:
    """Return the LayerNorm of `x` `[..., width]` (RMSNorm if `bias` is `None`), and `x` for the residual path.

    Both cotangents then reach one backward rule, which adds them without another pass over memory.
    """
    return _norm(eps, dispatch.resolve_dense(implementation, x), False, *like_varying((x, weight, bias)))


def fp8_norm_and_bypass(
    x: Array, weight: Array, bias: Array | None, *, eps: float, implementation: str | None = None
) -> tuple[FP8Activation, Array]:
    """Do the same for an 8-bit matmul. The scale is known, as no entry of a row of RMS 1 exceeds `sqrt(width)`.

    XLA takes the forward pass, and joins its first stage with the sum that made `x`, and its second with the cast.
    """
    y, x = _norm(eps, dispatch.resolve_dense(implementation, x), True, *like_varying((x, weight, bias)))
    bound = x.shape[-1] ** 0.5 * jnp.abs(weight) + (0 if bias is None else jnp.abs(bias))
    return quantize_activation(y, bound=bound.max()), x


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _norm(
    eps: float, implementation: str, staged: bool, x: Array, weight: Array, bias: Array | None
) -> tuple[Array, Array]:
    """It takes the same kernel without a gradient, since DPO's reference must round as its steps do."""
    if staged:
        return forward(x, weight, bias, eps, staged=True), x
    return dispatch.backend("norm", implementation).fork(x, weight, bias, eps)


def _forward(eps: float, implementation: str, staged: bool, *operands: Any) -> tuple:
    return _norm(eps, implementation, staged, *operands), operands


def _backward(eps: float, implementation: str, staged: bool, saved: tuple, cotangents: tuple[Array, Array]) -> tuple:
    return dispatch.backend("norm", implementation).backward(*saved, eps, *cotangents)


_norm.defvjp(_forward, _backward)
