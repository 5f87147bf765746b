"""Whether a model's widths suit a chunk size and a number of shards."""

import math

from jsparse.checks import divisors
from jsparse.config.model import GPTConfig


def check_fit(model: GPTConfig, chunk_size: int | None, shards: int) -> None:
    """Refuse sizes that do not divide, naming some that would. `chunk_size` is `None` for dense training."""
    if (splittable := math.gcd(model.kv_heads, model.mlp_width)) % shards:
        raise ValueError(
            f"`tensor_parallel` {shards} must divide the {model.kv_heads} key/value heads and the MLP's width "
            f"{model.mlp_width}; use one of {divisors(splittable)}"
        )
    if chunk_size is None:
        return
    keys = model.kv_heads * model.head_size
    outputs = [model.n_embd, model.n_embd + 2 * keys, model.mlp_width * (1 + model.use_swiglu)]
    # No chunk may lie across two shards, and a shard holds a piece of each of q, k, v, gate and values.
    widths = outputs if shards == 1 else [width // shards for width in (model.n_embd, keys, model.mlp_width)]
    if (common := math.gcd(*widths)) % chunk_size:
        where = "the layers' widths" if shards == 1 else f"the widths on each of the `tensor_parallel` {shards} shards"
        raise ValueError(
            f"`chunk_size` {chunk_size} does not divide {where} ({', '.join(map(str, sorted(set(widths))))}); "
            f"use one of {divisors(common)}"
        )
