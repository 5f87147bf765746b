"""The norm at the start of a residual branch."""

import functools

import jax
from jax import Array

from jsparse.kernels import dispatch
from jsparse.kernels.varying import like_varying
from jsparse.kernels.xla.norm import forward


def norm_and_bypass(
    x: Array, weight: Array, bias: Array | None, *, eps: float, implementation: str | None = None
) -> tuple[Array, Array]:
    """LayerNorm of `x` `[..., width]` (RMSNorm if `bias` is `None`), and `x` itself for the path around the branch.

    Both cotangents then reach one backward rule, which adds them without another pass over memory.
    """
    return _norm(eps, dispatch.resolve_dense(implementation, x), *like_varying((x, weight, bias)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _norm(eps: float, implementation: str, x: Array, weight: Array, bias: Array | None) -> tuple[Array, Array]:
    return forward(x, weight, bias, eps), x


def _forward(eps: float, implementation: str, x: Array, weight: Array, bias: Array | None) -> tuple:
    return dispatch.backend("norm", implementation).fork(x, weight, bias, eps), (x, weight, bias)


def _backward(eps: float, implementation: str, saved: tuple, cotangents: tuple[Array, Array]) -> tuple:
    return dispatch.backend("norm", implementation).backward(*saved, eps, *cotangents)


_norm.defvjp(_forward, _backward)
