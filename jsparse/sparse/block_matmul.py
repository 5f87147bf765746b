"""The differentiable matmul with a block-sparse matrix `W`, given as a `BlockPattern` and its values."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, custom_vjp_primal_tree_values
from jax.typing import ArrayLike

from jsparse.kernels.array_types import like_varying
from jsparse.kernels.choice import block_backend
from jsparse.kernels.dispatch import Implementation, resolve
from jsparse.sparse.block_pattern import BlockPattern, check_block_pattern
from jsparse.sparse.matmul import checked_operand


def block_linear(
    x: ArrayLike, values: ArrayLike, pattern: BlockPattern, *, implementation: Implementation | None = None
) -> Array:
    """Compute `x @ W.T` in the type of `x`: `[..., in]` -> `[..., out]`, for `values` [blocks, size, size].

    `x` is bfloat16, float16 or float32. As in a dense layer, the values are rounded to that type, sums are float32,
    and float32 matmuls follow JAX's default matmul precision.
    """
    check_block_pattern(pattern)
    pattern.check_values(values)
    out_features, in_features = pattern.shape
    x = checked_operand("x", x, -1, in_features, ("bfloat16", "float16", "float32"))
    tokens, shape = math.prod(x.shape[:-1]), (*x.shape[:-1], out_features)
    x, values, pattern = like_varying((x, jnp.asarray(values, jnp.float32), pattern))
    resolve(implementation)  # A wrong name is refused even where nothing is multiplied.
    if not tokens or not pattern.n_blocks:
        return jnp.zeros_like(x, shape=shape)
    return _linear(implementation, x.reshape(tokens, in_features), values, pattern).reshape(shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linear(implementation: str | None, x: Array, values: Array, pattern: BlockPattern) -> Array:
    return block_backend("forward", pattern, x, implementation).matmul(pattern, values.astype(x.dtype), x)


def _forward(
    implementation: str | None, x: CustomVJPPrimal, values: CustomVJPPrimal, pattern: Any
) -> tuple[Array, Any]:
    pattern, rounded = custom_vjp_primal_tree_values(pattern), values.value.astype(x.value.dtype)
    # dX needs the values and dW needs x. What is not asked for, as in a first or a frozen layer, is skipped.
    saved = pattern, rounded if x.perturbed else None, x.value if values.perturbed else None
    return _linear.fun(implementation, x.value, rounded, pattern), saved


def _backward(implementation: str | None, saved: Any, dy: Array) -> tuple[Array | None, Array | None, None]:
    (pattern, values, x), dx, dw = saved, None, None
    if values is not None:
        dx = block_backend("dx", pattern, dy, implementation).matmul(pattern, values, dy, transpose=True)
    if x is not None:
        dw = block_backend("dw", pattern, dy, implementation).sampled(pattern, dy, x)
    return dx, dw, None


_linear.defvjp(_forward, _backward, symbolic_zeros=True)
