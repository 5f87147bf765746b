"""Linear layers with weights `[out, in]`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jsparse.layers.formats import PLAIN, WeightFormat
from jsparse.layers.fsdp import gathered_matmul
from jsparse.names import dotted
from jsparse.ops.fp8 import Quantized, unquantized
from jsparse.ops.linear import check_operands
from jsparse.parallel.axis import SINGLE, Axis
from jsparse.parallel.split import Split, SplitModule


class Linear(SplitModule):
    """Computes `x @ weight.T + bias` in the type of `x`. It is initialised as in PyTorch, and always trains densely.

    `dtype`, `kernel_init` and `bias_init` are those of `nnx.Linear`, so `kernel_init` draws `[in, out]`. The trainer
    gives the rest: `split` cuts the weight among tensor-parallel shards, and `replicas` share out its rows (FSDP).
    """

    # A layer that `sparsify` has converted has these defaults.
    format: WeightFormat = PLAIN
    split: Split | None = None
    replicas: Axis = SINGLE
    experts = 1
    """The number of matrices that lie one under another in the weight, of which a token meets only some."""
    promotes = False
    """Whether, without a `dtype`, the matmul takes the widest type of its operands, as in `nnx.Linear`."""
    tap: Any = None
    """What a training method attaches to its own copy of the layer while it takes a gradient."""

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
        weight_format: WeightFormat = PLAIN,
        split: Split | None = None,
        replicas: Axis = SINGLE,
        rngs: nnx.Rngs,
    ) -> None:
        if min(in_features, out_features) < 1:
            raise ValueError(f"in_features and out_features must be at least 1, not {in_features} and {out_features}")

        def initial(init: Initializer | None, *shape: int) -> nnx.Param:
            if init is not None:
                return nnx.Param(init(rngs.params(), shape, param_dtype))
            bound = in_features**-0.5
            return nnx.Param(jax.random.uniform(rngs.params(), shape, param_dtype, -bound, bound))

        self.in_features, self.out_features, self.dtype = in_features, out_features, dtype
        if kernel_init is None:
            self.weight = initial(None, out_features, in_features)
        else:
            self.weight = transposed(initial(kernel_init, in_features, out_features))
        self.bias = initial(bias_init, out_features) if use_bias else None
        self.format, self.split, self.replicas = weight_format.for_layer(in_features, split), split, replicas
        if weight_format.quantized:
            shape = (out_features,) if weight_format.scales_rows else ()
            setattr(self, weight_format.scale_name, nnx.Param(jnp.ones(shape, jnp.float32)))

    def __call__(self, x: Array) -> Array:
        """Map `[..., in]` to `[..., out]`."""
        return self.matmul(x, self.bias_value)

    def matmul(self, x: Array, bias: Array | None) -> Array:
        """Apply the layer with `bias` in place of its own."""
        return self.local_matmul(x, bias) if self.replicas.name is None else gathered_matmul(self, x, bias)

    def local_matmul(self, x: Array, bias: Array | None) -> Array:
        """Do the same with the rows of the weight that are at hand."""
        x = self._cast(x, bias)
        check_operands(x, self.operand, bias)
        return self.format.matmul(x, self.operand, bias)

    def splits(self) -> dict[str, Split]:
        if self.split is None:
            return {}
        splits = {"weight": self.split}
        if self.bias is not None:
            splits["bias"] = Split(0, (self.out_features,), copied=True) if self.split.dim else self.split
        if self.format.scales_rows and not self.split.dim:
            splits[self.format.scale_name] = self.split
        return splits

    @property
    def row_parts(self) -> tuple[int, ...]:
        """The number of rows of each matrix that is fused in the weight, such as q, k and v."""
        return fused_rows(self.split, self.out_features)

    @property
    def bias_value(self) -> Array | None:
        return None if self.bias is None else self.bias[...]

    @property
    def operand(self) -> Array | Quantized:
        scale = getattr(self, self.format.scale_name)[...] if self.format.quantized else None
        return self.format.operand(self.weight[...], scale)

    @property
    def fusable(self) -> bool:
        """Whether a fused kernel may compute the layer's result from `matrix`."""
        return self.format == PLAIN and self.replicas.name is None

    @property
    def matrix(self) -> Array:
        """The matrix `[out, in]` that a `fusable` layer multiplies by."""
        return self.weight[...]

    @property
    def exact_dx(self) -> bool:
        return self.tap is None or self.tap.exact_dx

    @property
    def keeps_input(self) -> bool:
        """Whether the backward pass reads all of the layer's input."""
        return self.tap is None or self.tap.keeps_input

    def _cast(self, x: Array, bias: Array | None) -> Array:
        if self.dtype is None and self.promotes:
            return jnp.asarray(x, jnp.result_type(*jax.tree.leaves((jnp.asarray(x), self.weight[...], bias))))
        return x if self.dtype is None else jnp.asarray(x, self.dtype)


class ChunkLinear(Linear):
    """A `Linear` whose output rows train in chunks.

    Under `sparse_value_and_grad` it computes dW and db for the selection's chunks only, straight into the gradient
    pool. Anywhere else, `nnx.grad` included, it is an ordinary dense layer.
    """

    def local_matmul(self, x: Array, bias: Array | None) -> Array:
        if self.tap is None:
            return super().local_matmul(x, bias)
        y = self.tap(self._cast(x, bias), self.operand, bias, self.format)
        return self.tap.witness(y, self.weight[...], self.bias_value)


def quantized_formats(model: nnx.Module) -> dict[str, WeightFormat]:
    """Return the format of each quantised weight of `model`, by name."""
    layers = {path: module for path, module in nnx.iter_modules(model) if isinstance(module, Linear)}
    return {dotted(*path, "weight"): layer.format for path, layer in layers.items() if layer.format.quantized}


def fused_rows(split: Split | None, out_features: int) -> tuple[int, ...]:
    """Return the `row_parts` of a layer that is built with `split`."""
    return split.parts if split is not None and split.dim == 0 else (out_features,)


def takes_fp8_input(layer: Any, x: Any) -> bool:
    """Whether `layer` may be given `x` as an `FP8Activation`. A float16 matmul would overflow before its scaling."""
    if not isinstance(layer, Linear) or layer.dtype is not None or layer.promotes:
        return False
    return layer.format.fp8_matmul and unquantized(x).dtype != jnp.float16


def transposed(kernel: nnx.Variable) -> Any:
    """Transpose a kernel `[in, out]`, which may be abstract, together with the names of its sharding."""
    value, metadata = kernel.get_value(), kernel.get_metadata()
    value = jax.eval_shape(jnp.transpose, value) if isinstance(value, jax.ShapeDtypeStruct) else value.T
    axes = metadata.get("out_sharding")
    if isinstance(axes, tuple | list | jax.P):
        rows, columns = (axes[dim] if dim < len(axes) else None for dim in range(2))
        metadata["out_sharding"] = jax.P(columns, rows) if isinstance(axes, jax.P) else (columns, rows)
    return type(kernel).from_metadata(value, metadata)
