"""A mixture of experts in place of a block's MLP."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jsparse.config.model import GPTConfig
from jsparse.kernels import dispatch
from jsparse.kernels.array_types import sum_dtype
from jsparse.kernels.choice import grouped_backend_name, grouped_tiling
from jsparse.kernels.xla.grouped import GATHERED_BYTES
from jsparse.layers.experts import Routed
from jsparse.layers.linear import Linear
from jsparse.ops.activations import clamped_gate, silu_gate, weighted_glu
from jsparse.ops.grouped import collect, route, spread
from jsparse.parallel.axis import Axis
from jsparse.parallel.split import Split


class Experts(nnx.Module):
    """Each token's result is a weighted sum over the experts that the router scores highest.

    An expert's rows of `c_fc` are its gate and then its values. Tensor parallelism cuts every expert as it does an MLP.
    `mlp(width, linear)` builds the shared expert.
    """

    def __init__(
        self,
        config: GPTConfig,
        axis: Axis,
        implementation: str | None,
        linear: Callable[..., Any],
        mlp: Callable[..., Any],
        rngs: nnx.Rngs,
    ) -> None:
        count, width, hidden = config.n_experts, config.n_embd, config.mlp_width
        options: dict[str, Any] = {"use_bias": config.has_bias("mlp"), "rngs": rngs}
        by_row, by_column = Split(0, (hidden,) * 2 * count), Split(1, (hidden,))
        self.c_fc = linear(width, count * 2 * hidden, experts=count, split=by_row, name="mlp.c_fc", **options)
        self.c_proj = linear(hidden, count * width, experts=count, split=by_column, name="mlp.c_proj", **options)
        self.router = Linear(width, count, **options)
        self.active, self.normalizes, self.axis = config.active_experts, config.normalize_routing, axis
        self.clamped, self.implementation = config.clamped_swiglu, implementation

        def shared_linear(*sizes: int, name: str, **options: Any) -> Any:
            return linear(*sizes, name=name.replace("mlp.", "mlp.shared."), **options)

        shared = config.shared_expert_size
        self.shared = mlp(shared, shared_linear) if shared else None
        self.shared_gate = Linear(width, 1, use_bias=False, rngs=rngs) if shared else None

    def __call__(self, x: Array) -> Array:
        y = self._routed(x.reshape(-1, x.shape[-1])).reshape(x.shape)
        if self.shared is None:
            return y
        return (y + jax.nn.sigmoid(_scores(self.shared_gate, x)) * self.shared(x)).astype(x.dtype)

    @jax.named_scope("experts")
    def _routed(self, x: Array) -> Array:
        """The weights multiply the hidden rows, so that the backward pass need not keep the wider results."""
        count = self.router.out_features
        weights, chosen = self._choose(_scores(self.router, x))
        implementation = self.implementation or ("xla" if dispatch.partitioned(x) else None)
        widths = x.shape[-1], self.c_proj.weight.shape[-1]
        routing = route(chosen, count, grouped_backend_name(x.dtype, widths, implementation))
        hidden = self.c_fc(Routed(spread(self.axis.enter(x), routing), routing))
        by_row = spread(self.axis.enter(weights).ravel(), routing.by_choice)
        hidden = weighted_glu(clamped_gate if self.clamped else silu_gate, hidden, by_row, self.implementation)
        y = self.axis.leave(collect(self.c_proj.matmul(Routed(hidden, routing), None), routing))
        if self.c_proj.bias is None:
            return y
        by_expert = (weights[..., None] * jax.nn.one_hot(chosen, count, dtype=weights.dtype)).sum(axis=1)
        return y + by_expert.astype(y.dtype) @ self.c_proj.bias[...].reshape(count, -1).astype(y.dtype)

    def _choose(self, scores: Array) -> tuple[Array, Array]:
        """Return the weights and the numbers of each token's experts, both `[tokens, active]`."""
        chosen = lax.top_k(lax.stop_gradient(scores), self.active)[1]
        if self.normalizes:
            return jax.nn.softmax(jnp.take_along_axis(scores, chosen, axis=-1)), chosen
        return jnp.take_along_axis(jax.nn.softmax(scores), chosen, axis=-1), chosen


def _scores(layer: Any, x: Array) -> Array:
    """Apply `layer` with a float32 result, since bfloat16 would make ties between experts."""
    scores = _unrounded(x, layer.weight[...].astype(x.dtype))
    return scores if layer.bias is None else scores + layer.bias[...]


@jax.custom_jvp
def _unrounded(x: Array, weight: Array) -> Array:
    """Compute `x @ weight.T`. The derivative stays in the type of `x`, or dX would be written in float32."""
    return jnp.einsum("...i,oi->...o", x, weight, preferred_element_type=sum_dtype(x))


_unrounded.defjvps(
    lambda dx, y, x, weight: (dx @ weight.T).astype(y.dtype), lambda dw, y, x, weight: (x @ dw.T).astype(y.dtype)
)


def held_by_experts(
    config: GPTConfig, tokens: int, shards: int, backend: str, *, remat: bool, inputs_kept: float
) -> float:
    """Count the numbers that all blocks' experts keep for `tokens`, and those that one holds while it runs."""
    if not config.n_experts:
        return 0
    tiles, height = grouped_tiling(backend, tokens * config.active_experts, config.n_experts)
    width, hidden = config.n_embd, config.mlp_width / shards
    kept = tiles * height * ((2 + inputs_kept) * hidden + inputs_kept * width)
    # XLA gathers the matrices of some tiles at a time, and holds every tile's part of dW in float32. As a count of
    # numbers, `GATHERED_BYTES` is room for two such batches in bfloat16.
    copies = 2 * tiles * hidden * width if backend == "xla" else 0
    copies = min(copies, GATHERED_BYTES + 2 * inputs_kept * copies)
    return kept * (1 if remat else config.n_layer) + copies + 2 * tiles * height * (hidden + width)
