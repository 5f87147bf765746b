"""A linear layer that stores, multiplies and trains only the non-zero weights."""

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from numpy.typing import ArrayLike

from jsparse.kernels.choice import Method
from jsparse.kernels.dispatch import Implementation
from jsparse.sparse.matmul import csr_linear
from jsparse.sparse.pattern import CSRPattern, check_pattern, count_at, csr_from_coordinates

Pattern = TypeVar("Pattern")


class Connectivity(nnx.Variable):
    """Holds a pattern. It is saved with the model but is no `nnx.Param`, so gradients and optimizers skip it."""


class SparseLinear(nnx.Module, Generic[Pattern]):
    """What layers of single weights and of blocks share: `values` at a `pattern` [out, in], and perhaps a `bias`."""

    feature_major = False
    probe: Callable[[Array, Array], Array] | None = None
    """Set only while RigL measures the gradient of absent weights: `probe(x, y)` replaces `y`."""

    def _initialise(self, pattern: Any, shape: tuple[int, ...], use_bias: bool, rngs: nnx.Rngs) -> None:
        # LeCun's scale, with the inputs that a unit really has. The dense fan-in would shrink the signal.
        fan_in = max(pattern.nnz / pattern.shape[0], 1)
        self.connectivity = Connectivity(pattern)
        self.values = nnx.Param(jax.random.normal(rngs.params(), shape, jnp.float32) * fan_in**-0.5)
        self.bias = nnx.Param(jnp.zeros(pattern.shape[0], jnp.float32)) if use_bias else None

    @classmethod
    def _with_values(cls, pattern: Any, values: ArrayLike, bias: ArrayLike | None, **options: Any) -> Self:
        pattern.check_values(values)
        if bias is not None and np.shape(bias) != pattern.shape[:1]:
            raise ValueError(f"bias must have shape {pattern.shape[:1]}, one for each row, not {np.shape(bias)}")
        options |= {"density": 0, "use_bias": bias is not None, "rngs": nnx.Rngs(0)}
        layer = cls(*pattern.shape[::-1], **options)
        layer.connectivity, layer.values = Connectivity(pattern), nnx.Param(jnp.asarray(values, jnp.float32))
        if bias is not None:
            layer.bias = nnx.Param(jnp.asarray(bias, jnp.float32))
        return layer

    @property
    def pattern(self) -> Pattern:
        return self.connectivity.get_value()

    def multiply(self, x: Array) -> Array:
        """Apply the layer without its bias."""
        raise NotImplementedError

    def __call__(self, x: Array) -> Array:
        """Map `[..., in]` to `[..., out]`, or if feature-major `[in, ...]` to `[out, ...]`."""
        y = self.multiply(x)
        if self.probe is not None:
            y = self.probe(x, y)
        if self.bias is None:
            return y
        bias = jnp.expand_dims(self.bias[...], range(1, y.ndim)) if self.feature_major else self.bias[...]
        return (y + bias).astype(y.dtype)


class CSRLinear(SparseLinear[CSRPattern]):
    """`x @ W.T + bias` in the type of `x`, where `W` [out, in] has `values` [nnz] at a random pattern of `density`.

    `implementation`, `method` and `feature_major` are those of `csr_linear`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        density: float,
        use_bias: bool = True,
        implementation: Implementation | None = None,
        method: Method | None = None,
        feature_major: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        pattern = CSRPattern.random(rngs.params(), (out_features, in_features), density)
        self._initialise(pattern, (pattern.nnz,), use_bias, rngs)
        self.implementation, self.method, self.feature_major = implementation, method, feature_major

    @classmethod
    def from_csr(cls, pattern: CSRPattern, values: ArrayLike, bias: ArrayLike | None = None, **options: Any) -> Self:
        """Build a layer from `values` [nnz] at `pattern` [out, in], as `load_csr` gives them, and a `bias` [out].

        `options` are `implementation`, `method` and `feature_major`.
        """
        check_pattern(pattern)
        return cls._with_values(pattern, values, bias, **options)

    @classmethod
    def from_dense(cls, weight: ArrayLike, bias: ArrayLike | None = None, *, density: float, **options: Any) -> Self:
        """Keep the share `density` of `weight` [out, in] that is largest in magnitude; of equals, the first.

        An `nnx.Linear` stores `[in, out]`: pass `linear.kernel[...].T`. `options` are those of `from_csr`.
        """
        weight = checked_weight(weight)
        kept = largest(np.abs(weight).ravel(), count_at(density, weight.shape))
        rows, columns = np.divmod(kept, weight.shape[1])
        return cls.from_csr(*csr_from_coordinates(rows, columns, weight[rows, columns], weight.shape), bias, **options)

    def multiply(self, x: Array) -> Array:
        return csr_linear(
            x,
            self.values[...],
            self.pattern,
            implementation=self.implementation,
            method=self.method,
            feature_major=self.feature_major,
        )


def checked_weight(weight: ArrayLike) -> np.ndarray:
    weight = np.asarray(weight)
    if weight.ndim != 2 or not np.isfinite(weight).all():
        raise ValueError(f"weight must be a matrix [out, in] of finite numbers; its shape is {weight.shape}")
    return weight


def largest(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` largest `scores` [n], ascending. Of equal scores the first win."""
    if count >= len(scores) or count == 0:
        return np.arange(min(count, len(scores)))
    threshold = np.partition(scores, -count)[-count]
    chosen = scores > threshold
    chosen[np.flatnonzero(scores == threshold)[: count - chosen.sum()]] = True
    return np.flatnonzero(chosen)
