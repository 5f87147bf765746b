"""Time one layer of experts, forward and backward, beside a dense MLP with as many active weights.

    python kernels/time_experts.py qwen3-30b-a3b

Both take dX, and dW for a window of their columns. Weights and tokens are random, so the experts' loads are even.
"""

import dataclasses
import json
import timeit
from typing import Any

import jax
import jax.numpy as jnp
import tyro
from flax import nnx

from jsparse.bench.shapes import LLAMAS
from jsparse.config.model import GPTConfig
from jsparse.layers.taps import chunk_layers
from jsparse.layers.window import ColumnWindow, window_value_and_grad
from jsparse.models.gpt import GPT, default_dtype

CALLS = 10


def milliseconds(config: GPTConfig, tokens: int, fraction: float) -> float:
    dtype = default_dtype()
    mlp = nnx.jit(lambda: GPT(config, only_blocks=[0], rngs=nnx.Rngs(0)).blocks[0].mlp)()
    graph, state = nnx.split(mlp)
    state = jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.ndim == 2 else leaf, state)
    windows = {names.weight: ColumnWindow.of(layer.in_features, fraction) for layer, names in chunk_layers(mlp)}
    windows = {f"mlp.{name}": window for name, window in windows.items()}
    starts = dict.fromkeys(windows, jnp.uint32(0))

    @jax.jit
    def both_passes(state: Any, x: jax.Array) -> Any:
        def loss(layer: Any) -> jax.Array:
            return jnp.square(layer.mlp(layer.x[...])).sum(dtype=jnp.float32)

        layer = nnx.Dict(mlp=nnx.merge(graph, state), x=nnx.Param(x))
        _, grads, _ = window_value_and_grad(loss, layer, windows, starts, checked=False)
        return [grads[name] for name in ("x", *windows)]

    def calls() -> None:
        jax.block_until_ready([both_passes(state, x) for _ in range(CALLS)])

    x = jax.random.normal(jax.random.key(0), (1, tokens, config.n_embd), dtype)
    return 1e3 * min(timeit.repeat(calls, number=1, repeat=4)) / CALLS


def main(shape: str, /, tokens: int = 8192, active_fraction: float = 0.1) -> None:
    """Print milliseconds and their ratio, as JSON.

    Args:
        shape: A model of jsparse bench finetune that has experts.
        tokens: Tokens in a step.
        active_fraction: The window's share of the columns.
    """
    sparse = LLAMAS[shape].model
    if not sparse.n_experts:
        raise SystemExit(f"{shape} has no experts")
    of_experts = "n_experts", "active_experts", "normalize_routing", "shared_expert_size", "clamped_swiglu"
    dense = dataclasses.replace(
        sparse,
        **{name: getattr(GPTConfig, name) for name in of_experts},
        swiglu_intermediate_size=sparse.active_experts * sparse.mlp_width + sparse.shared_expert_size,
    )
    experts_ms, dense_ms = (milliseconds(config, tokens, active_fraction) for config in (sparse, dense))
    print(json.dumps({"experts_ms": experts_ms, "dense_ms": dense_ms, "ratio": experts_ms / dense_ms}))


if __name__ == "__main__":
    tyro.cli(main)
