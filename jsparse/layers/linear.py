"""Linear layers with weights `[out, in]`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jsparse.layers.taps import Tap
from jsparse.ops.fp8 import Quantized, unquantized
from jsparse.ops.linear import check_operands, linear


class Linear(nnx.Module):
    """`x @ weight.T + bias` in the type of `x`. It starts as PyTorch's does, and always trains densely.

    `dtype`, `kernel_init` and `bias_init` are those of `nnx.Linear`, so `kernel_init` draws `[in, out]`.
    """

    promotes = False
    """Whether, without a `dtype`, the product takes the widest type of its operands, as that of `nnx.Linear` does."""
    fp8 = False
    """Whether the forward product and dX round their operands to 8 bits."""
    weight_scale: nnx.Param | None = None
    """What `weight` is multiplied by, where the trainer holds it in 8 bits."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if min(in_features, out_features) < 1:
            raise ValueError(f"in_features and out_features must be at least 1, not {in_features} and {out_features}")

        def draw(init: Initializer | None, *shape: int) -> nnx.Param:
            if init is not None:
                return nnx.Param(init(rngs.params(), shape, param_dtype))
            bound = in_features**-0.5
            return nnx.Param(jax.random.uniform(rngs.params(), shape, param_dtype, -bound, bound))

        self.in_features, self.out_features, self.dtype = in_features, out_features, dtype
        if kernel_init is None:
            self.weight = draw(None, out_features, in_features)
        else:
            self.weight = transposed(draw(kernel_init, in_features, out_features))
        self.bias = draw(bias_init, out_features) if use_bias else None

    def __call__(self, x: Array) -> Array:
        """`[..., in]` -> `[..., out]`."""
        return self.product(x, self.bias_value)

    @property
    def bias_value(self) -> Array | None:
        return None if self.bias is None else self.bias[...]

    @property
    def operand(self) -> Any:
        weight = self.weight[...]
        return weight if self.weight_scale is None else Quantized(weight, self.weight_scale[...])

    @property
    def fusable(self) -> bool:
        """Whether a fused kernel may compute the result from `matrix`."""
        return not self.fp8 and self.weight_scale is None

    @property
    def matrix(self) -> Array:
        """`[out, in]`: what the layer multiplies by, from which a fused kernel may compute its result."""
        return self.weight[...]

    @property
    def exact_dx(self) -> bool:
        return True

    def product(self, x: Array, bias: Array | None) -> Array:
        x = self._cast(x, bias)
        check_operands(x, self.weight[...], bias)
        return linear(x, self.operand, bias, fp8=self.fp8)

    def _cast(self, x: Array, bias: Array | None) -> Array:
        if self.dtype is None and self.promotes:
            return jnp.asarray(x, jnp.result_type(*jax.tree.leaves((jnp.asarray(x), self.weight[...], bias))))
        return x if self.dtype is None else jnp.asarray(x, self.dtype)


class ChunkLinear(Linear):
    """A `Linear` whose output rows train in chunks.

    Under `sparse_value_and_grad` it computes dW and db for the selection's chunks only, straight into the gradient
    pool. Anywhere else, `nnx.grad` included, it is an ordinary dense layer.
    """

    tap: Tap | None = None
    """Computes the product of `(x, weight, bias)` in the layer's place."""

    def product(self, x: Array, bias: Array | None) -> Array:
        if self.tap is None:
            return super().product(x, bias)
        y = self.tap(self._cast(x, bias), self.operand, bias, fp8=self.fp8)
        return self.tap.witness(y, self.weight[...], self.bias_value)

    @property
    def exact_dx(self) -> bool:
        return self.tap is None or self.tap.exact_dx


def takes_fp8_input(layer: Any, x: Any) -> bool:
    """Whether `layer` may be given `x` as an `FP8Activation`. A float16 matmul would overflow before its scaling."""
    plain = isinstance(layer, Linear) and layer.fp8 and layer.dtype is None and not layer.promotes
    return plain and unquantized(x).dtype != jnp.float16


def transposed(kernel: nnx.Variable) -> Any:
    """`[in, out]` -> `[out, in]`, also for an abstract kernel, and with the names of its sharding in the new order."""
    value, metadata = kernel.get_value(), kernel.get_metadata()
    value = jax.eval_shape(jnp.transpose, value) if isinstance(value, jax.ShapeDtypeStruct) else value.T
    if isinstance(axes := metadata.get("out_sharding"), tuple | list | jax.P):
        rows, columns = (axes[dim] if dim < len(axes) else None for dim in range(2))
        metadata["out_sharding"] = jax.P(columns, rows) if isinstance(axes, jax.P) else (columns, rows)
    return type(kernel).from_metadata(value, metadata)
