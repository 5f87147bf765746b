"""Linear layers with weights `[out, in]`."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jsparse.chunks.tap import Tap
from jsparse.ops.linear import check_operands, linear


class Linear(nnx.Module):
    """`x @ weight.T + bias` in the type of `x`. It starts as PyTorch's does, and always trains densely."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        if min(in_features, out_features) < 1:
            raise ValueError(f"in_features and out_features must be at least 1, not {in_features} and {out_features}")

        def draw(*shape: int) -> nnx.Param:
            bound = in_features**-0.5
            return nnx.Param(jax.random.uniform(rngs.params(), shape, param_dtype, -bound, bound))

        self.weight = draw(out_features, in_features)
        self.bias = draw(out_features) if use_bias else None

    def __call__(self, x: Array) -> Array:
        """`[..., in]` -> `[..., out]`."""
        return self.product(x, self.bias_value)

    @property
    def bias_value(self) -> Array | None:
        return None if self.bias is None else self.bias[...]

    @property
    def matrix(self) -> Array:
        """`[out, in]`: what the layer multiplies by, from which a fused kernel may compute its result."""
        return self.weight[...]

    @property
    def exact_dx(self) -> bool:
        return True

    def product(self, x: Array, bias: Array | None) -> Array:
        check_operands(x, self.weight[...], bias)
        return linear(x, self.weight[...], bias)


class ChunkLinear(Linear):
    """A `Linear` whose output rows train in chunks.

    Under `sparse_value_and_grad` it computes dW and db for the selection's chunks only, straight into the gradient
    pool. Anywhere else, `nnx.grad` included, it is an ordinary dense layer.
    """

    tap: Tap | None = None
    """Computes the product of `(x, weight, bias)` in the layer's place."""

    def product(self, x: Array, bias: Array | None) -> Array:
        if self.tap is not None:
            self.tap.check_unchanged(self.weight, self.bias)
        return super().product(x, bias) if self.tap is None else self.tap(x, self.weight[...], bias)

    @property
    def exact_dx(self) -> bool:
        return self.tap is None or self.tap.exact_dx
