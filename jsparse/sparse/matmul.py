"""Differentiable matmuls with a sparse matrix `W`, given as a `CSRPattern` and its values.

Dense operands are bfloat16 or float32. Values, sums and the values' gradient are float32. `method` is `"sparse"`,
`"dense"` or `None`, the faster one for the density and shape. The dense method multiplies as a dense layer would: it
rounds the values to the type of the activations, and follows JAX's default matmul precision.
"""

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, custom_vjp_primal_tree_values
from jax.typing import ArrayLike

from jsparse.kernels.array_types import like_varying
from jsparse.kernels.choice import Method, choose_method
from jsparse.kernels.dispatch import Implementation, backend
from jsparse.sparse.pattern import CSRPattern, check_pattern


def csr_linear(
    x: ArrayLike,
    values: ArrayLike,
    pattern: CSRPattern,
    *,
    implementation: Implementation | None = None,
    method: Method | None = None,
    feature_major: bool = False,
) -> Array:
    """Compute `x @ W.T` in the type of `x`: `[..., in]` -> `[..., out]`, for `values` [nnz] and a `pattern` [out, in].

    With `feature_major` it is `[in, ...]` -> `[out, ...]`. That is the layout that the sparse kernels read and write,
    so a stack of layers that keeps it needs no transposes.
    """
    out_features, in_features = _shape_of(pattern)
    pattern.check_values(values)
    x = checked_operand("x", x, 0 if feature_major else -1, in_features)
    batch = x.shape[1:] if feature_major else x.shape[:-1]
    tokens = math.prod(batch)
    plan = _plan(pattern, tokens, x.dtype, implementation, method, feature_major)
    shape = (out_features, *batch) if feature_major else (*batch, out_features)
    x, values, pattern = like_varying((x, jnp.asarray(values, jnp.float32), pattern))
    if not tokens or not pattern.nnz:
        return jnp.zeros_like(x, shape=shape)
    flat = x.reshape((in_features, tokens) if feature_major else (tokens, in_features))
    return _linear(plan, flat, values, pattern).reshape(shape)


def spmm(
    values: ArrayLike,
    pattern: CSRPattern,
    b: ArrayLike,
    *,
    implementation: Implementation | None = None,
    method: Method | None = None,
) -> Array:
    """Compute `W @ b` in the type of `b`: `[columns, ...]` -> `[rows, ...]`, for `values` [nnz]."""
    b = checked_operand("b", b, 0, _shape_of(pattern)[1])
    return csr_linear(b, values, pattern, implementation=implementation, method=method, feature_major=True)


def sddmm(
    a: ArrayLike,
    b: ArrayLike,
    pattern: CSRPattern,
    *,
    implementation: Implementation | None = None,
    method: Method | None = None,
) -> Array:
    """Compute `a @ b.T` at the pattern's entries, float32 [nnz], for `a` [rows, k] and `b` [columns, k]."""
    rows, columns = _shape_of(pattern)
    a, b = checked_operand("a", a, 0, rows), checked_operand("b", b, 0, columns)
    if a.ndim != 2 or a.shape[1:] != b.shape[1:]:
        raise ValueError(f"a and b must have shapes ({rows}, k) and ({columns}, k), not {a.shape} and {b.shape}")
    dtype = jnp.promote_types(a.dtype, b.dtype)
    plan = _plan(pattern, a.shape[1], dtype, implementation, method, feature_major=True)
    a, b, pattern = like_varying((a.astype(dtype), b.astype(dtype), pattern))
    if not a.size or not pattern.nnz:
        return jnp.zeros_like(a, jnp.float32, (pattern.nnz,))
    return _sddmm(plan, a, b, pattern)


class _Plan(NamedTuple):
    """How one call runs. `weight` is `W` as its method reads it: the values [nnz], or the dense matrix."""

    kernels: ModuleType
    dense: bool
    feature_major: bool

    def orient(self, x: Array) -> Array:
        """Convert between the caller's layout and the method's. Only the sparse kernels insist on one."""
        return x if self.dense or self.feature_major else x.T

    def weight(self, pattern: CSRPattern, values: Array, dtype: jnp.dtype) -> Array:
        return self.kernels.densify(pattern, values, dtype) if self.dense else values

    def matmul(self, pattern: CSRPattern, weight: Array, x: Array, *, transpose: bool = False) -> Array:
        if not self.dense:
            return self.kernels.spmm(pattern, weight, x, transpose=transpose)
        matrix = weight.T if transpose else weight
        return matrix @ x if self.feature_major else x @ matrix.T

    def sampled(self, pattern: CSRPattern, dy: Array, x: Array) -> Array:
        if not self.dense:
            return self.kernels.sddmm(pattern, dy, x)
        contraction = "ot,it->oi" if self.feature_major else "to,ti->oi"
        return self.kernels.sample(pattern, jnp.einsum(contraction, dy, x, preferred_element_type=jnp.float32))


def _plan(
    pattern: CSRPattern, tokens: int, dtype: Any, implementation: str | None, method: str | None, feature_major: bool
) -> _Plan:
    chosen = choose_method(pattern, tokens, dtype, implementation=implementation, method=method)
    return _Plan(backend("csr", implementation), chosen == "dense", feature_major)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linear(plan: _Plan, x: Array, values: Array, pattern: CSRPattern) -> Array:
    return plan.orient(plan.matmul(pattern, plan.weight(pattern, values, x.dtype), plan.orient(x)))


def _linear_forward(plan: _Plan, x: CustomVJPPrimal, values: CustomVJPPrimal, pattern: Any) -> tuple[Array, Any]:
    pattern = custom_vjp_primal_tree_values(pattern)
    weight, oriented = plan.weight(pattern, values.value, x.value.dtype), plan.orient(x.value)
    # dX needs the weight and dValues needs x. What is not asked for, as in a first or a frozen layer, is skipped.
    saved = pattern, weight if x.perturbed else None, oriented if values.perturbed else None
    return plan.orient(plan.matmul(pattern, weight, oriented)), saved


def _linear_backward(plan: _Plan, saved: Any, dy: Array) -> tuple[Array | None, Array | None, None]:
    (pattern, weight, x), dy = saved, plan.orient(dy)
    if weight is not None and x is not None and not plan.dense:
        dx, dvalues = plan.kernels.backward(pattern, weight, dy, x)
    else:
        dx = None if weight is None else plan.matmul(pattern, weight, dy, transpose=True)
        dvalues = None if x is None else plan.sampled(pattern, dy, x)
    return None if dx is None else plan.orient(dx), dvalues, None


_linear.defvjp(_linear_forward, _linear_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sddmm(plan: _Plan, a: Array, b: Array, pattern: CSRPattern) -> Array:
    return plan.sampled(pattern, a, b)


def _sddmm_forward(plan: _Plan, a: Array, b: Array, pattern: CSRPattern) -> tuple[Array, Any]:
    return plan.sampled(pattern, a, b), (a, b, pattern)


def _sddmm_backward(plan: _Plan, saved: Any, cotangent: Array) -> tuple[Array, Array, None]:
    a, b, pattern = saved
    weight = plan.weight(pattern, cotangent, a.dtype)
    return plan.matmul(pattern, weight, b), plan.matmul(pattern, weight, a, transpose=True), None


_sddmm.defvjp(_sddmm_forward, _sddmm_backward)


def _shape_of(pattern: CSRPattern) -> tuple[int, int]:
    check_pattern(pattern)
    return pattern.shape


def checked_operand(
    name: str, array: ArrayLike, axis: int, features: int, types: Sequence[str] = ("bfloat16", "float32")
) -> Array:
    array = jnp.asarray(array)
    if array.dtype.name not in types:
        raise ValueError(f"{name} must be {' or '.join(types)}, not {array.dtype}; convert it with astype")
    if not array.ndim or array.shape[axis] != features:
        place = "first" if axis == 0 else "last"
        raise ValueError(f"the {place} axis of {name} must have length {features}, but its shape is {array.shape}")
    return array
