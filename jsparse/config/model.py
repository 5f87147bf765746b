"""The GPT's architecture."""

import dataclasses
import json
from typing import Any, Literal

from jsparse.checks import check_choices, check_range, check_size, divisors
from jsparse.config.blocks import BlockKind, block_kind, lenders
from jsparse.config.rotary import Rotary, plain_frequencies, scaled_rotary

VOCABULARY_MULTIPLE = 128
MAX_LAYERS, MAX_WIDTH, MAX_TAPS, MAX_EXPERTS = 1024, 2**20, 64, 4096

BLOCK_LISTS = "full_attention_layers no_rope_layers linear_attention_layers"
_LISTS = f"{BLOCK_LISTS} rope_short_factors rope_long_factors yarn_unused_keys"
_LINEAR_SIZES = "linear_key_heads linear_value_heads linear_key_dim linear_value_dim linear_conv_size"
_NEEDS = {
    "use_swiglu": "swiglu_intermediate_size gate_activation n_experts",
    "use_bias": "biased_layers",
    "use_qk_norm": "qk_norm_across_heads",
    "sliding_window": "full_attention_layers rope_local_theta",
    "use_rope": "no_rope_layers rope_fraction rope_local_theta rope_scaling rope_attention_factor",
    "rope_original_positions": "query_growth yarn_truncate",
    "linear_attention_layers": _LINEAR_SIZES,
    "shared_kv_layers": "double_shared_mlp",
    "n_experts": "active_experts normalize_routing shared_expert_size clamped_swiglu",
}


@dataclasses.dataclass(frozen=True)
class GPTConfig:
    """The model."""

    vocab_size: int = 50257
    """Token ids."""
    block_size: int = 256
    """Most tokens in a row. auto is the model's context up to 1024 (256 from scratch), or what a record needs."""
    n_layer: int = 6
    """Transformer blocks."""
    n_head: int = 8
    """Attention heads."""
    n_embd: int = 512
    """Width: features for each token."""
    dropout: float = 0.1
    """Share of each MLP's outputs that is dropped in training."""
    attention_dropout: float = 0.0
    """Share of attention probabilities dropped in training. Above 0, attention leaves the fused kernel."""
    n_kv_head: int | None = None
    """Key/value heads, for grouped-query attention. Default: n_head."""
    norm: Literal["layer", "rms"] = "layer"
    """LayerNorm or RMSNorm."""
    norm_eps: float = 1e-5
    """Added to the variance in every norm."""
    use_rope: bool = False
    """Rotary positions in place of learned ones."""
    rope_theta: float = 10000.0
    """Base of the rotary wavelengths."""
    rope_factor: float = 1.0
    """Scaling for long contexts: how much the longest rotary wavelengths are stretched."""
    rope_short_wavelength: float = 2048.0
    """Wavelengths up to this many tokens are not stretched."""
    rope_long_wavelength: float = 8192.0
    """Wavelengths from this many tokens on are stretched by the whole of rope_factor."""
    gelu: Literal["erf", "tanh"] = "erf"
    """The exact GELU, or GPT-2's approximation."""
    use_bias: bool = True
    """Biases in the blocks' linear layers."""
    use_head_bias: bool = True
    """A bias in the head, unless it is tied."""
    use_swiglu: bool = False
    """SwiGLU in place of the GELU MLP."""
    swiglu_intermediate_size: int | None = None
    """Hidden width of SwiGLU. Default: 8/3 of n_embd, rounded up to a multiple of 64."""
    use_qk_norm: bool = False
    """RMSNorm on each head's queries and keys."""
    weight_tying: bool = False
    """One matrix for the token embedding and the head, which then has no bias."""
    causal_window_size: int = 0
    """Tokens that the causal convolution gate sees; 0 leaves the gate out."""
    sae_k: int = 0
    """Entries that the sparse autoencoder keeps for each token; 0 leaves it out."""
    ntm_memory_slots: int = 0
    """Slots of the causal memory; 0 leaves it out."""
    use_bridge: bool = False
    """A linear layer between the final norm and the head."""
    max_positions: int | None = None
    """The longest context that the weights serve, where block_size is shorter. Default: block_size."""
    head_dim: int | None = None
    """Features in each attention head. Default: n_embd / n_head."""
    intermediate_size: int | None = None
    """Hidden width of the GELU MLP. Default: 4 n_embd."""
    gate_activation: Literal["silu", "gelu"] = "silu"
    """With use_swiglu; gelu makes it GeGLU."""
    biased_layers: Literal["all", "attention", "qkv", "mlp"] = "all"
    """Which of the blocks' linear layers use_bias means."""
    norm_placement: Literal["pre", "post", "sandwich"] = "pre"
    """Whether the input of each residual branch is normalised, or its output, or both."""
    zero_centered_norm: bool = False
    """Norms scale by 1 + weight."""
    qk_norm_across_heads: bool = False
    """With use_qk_norm, a token's queries are normalised together, as are its keys."""
    parallel_residual: bool = False
    """A block's MLP reads the block's input, and not the attention's result."""
    scale_embeddings: bool = False
    """Multiply the token embeddings by the root of n_embd."""
    attention_scale: float | None = None
    """What attention scores are multiplied by. Default: 1 over the root of the head size."""
    attention_softcap: float | None = None
    """Attention scores become cap * tanh(score / cap)."""
    logit_softcap: float | None = None
    """Logits become cap * tanh(logit / cap)."""
    sliding_window: int | None = None
    """Tokens that each attends to, itself included. Default: all before it."""
    full_attention_layers: tuple[int, ...] = ()
    """Blocks, counted from 0, that have no sliding window."""
    no_rope_layers: tuple[int, ...] = ()
    """Blocks, counted from 0, that have no rotary positions."""
    rope_fraction: float = 1.0
    """Share of each head's features that is rotated."""
    rope_local_theta: float | None = None
    """Blocks with a sliding window take this in place of rope_theta, and no scaling."""
    rope_scaling: Literal["llama3", "linear", "yarn", "longrope", "proportional"] = "llama3"
    """How rotary wavelengths are stretched. llama3 and yarn blend between the two wavelengths; linear stretches all.
    So does proportional, which pairs all of a head's features and turns the fastest rope_fraction of the pairs."""
    rope_attention_factor: float = 1.0
    """What the rotated features of queries and keys are multiplied by, as in YaRN and LongRoPE."""
    rope_original_positions: int | None = None
    """The context before it was extended by YaRN or LongRoPE."""
    rope_short_factors: tuple[float, ...] = ()
    """LongRoPE's stretch of each wavelength, in a text of up to rope_original_positions tokens."""
    rope_long_factors: tuple[float, ...] = ()
    """The same in a longer text."""
    model_type: str | None = None
    """The Hugging Face family to export as, such as qwen3. Default: the first that can hold the model."""
    yarn_unused_keys: tuple[str, ...] = ()
    """Settings of a model's YaRN that Transformers and jsparse ignore, as KEY=JSON. Exports hand them on."""
    embedding_multiplier: float = 1.0
    """What the token embeddings are multiplied by."""
    residual_multiplier: float = 1.0
    """What the output of each residual branch is multiplied by."""
    logit_divisor: float = 1.0
    """What the head's input is divided by."""
    query_growth: float = 0.0
    """Queries are multiplied by 1 + this * log(1 + position // rope_original_positions)."""
    attention_gate: bool = False
    """Each query comes with a sigmoid gate on what it reads."""
    linear_attention_layers: tuple[int, ...] = ()
    """Blocks, counted from 0, that have gated DeltaNet in place of attention."""
    linear_key_heads: int = 16
    """DeltaNet's heads of queries and of keys."""
    linear_value_heads: int = 32
    """Its heads of values, a multiple of those."""
    linear_key_dim: int = 128
    """Features in each of its queries and keys."""
    linear_value_dim: int = 128
    """Features in each of its values."""
    linear_conv_size: int = 4
    """Tokens that its causal convolution sees."""
    full_head_dim: int | None = None
    """Features in each head of the blocks that have no sliding window. Default: as in the others."""
    full_kv_heads: int | None = None
    """Key/value heads of those blocks. Default: as in the others."""
    keys_as_values: bool = False
    """In those blocks one matrix gives both the keys and the values."""
    use_v_norm: bool = False
    """RMSNorm without a weight on each head's values."""
    shared_kv_layers: int = 0
    """So many last blocks read the keys and values of the last block before them that has the same window."""
    double_shared_mlp: bool = False
    """Those blocks have an MLP of twice the width."""
    layer_input_dim: int = 0
    """Features of the embedding that each block has of its own for each token; 0 leaves these out."""
    scale_blocks: bool = False
    """Each block's output is multiplied by a number of its own."""
    n_experts: int = 0
    """Experts in place of each MLP, each as wide as that; 0 leaves the MLP. No loss balances their load."""
    active_experts: int = 2
    """Experts that each token passes through."""
    normalize_routing: bool = True
    """The weights of a token's experts sum to 1, and are not their shares of a softmax over all experts."""
    shared_expert_size: int = 0
    """Hidden width of a further expert that every token passes, behind a sigmoid gate; 0 leaves it out."""
    clamped_swiglu: bool = False
    """The experts have gpt-oss's SwiGLU, which clamps its inputs at 7 and adds 1 to the values."""
    attention_sinks: bool = False
    """Each head's softmax has a learned score more, whose share of the attention goes to no token."""
    yarn_truncate: bool = True
    """YaRN's blend begins and ends at whole pairs of features."""

    def __post_init__(self) -> None:
        for name in _LISTS.split():
            object.__setattr__(self, name, tuple(getattr(self, name)))  # JSON has only lists.
        check_choices(self)
        check_range(self, "head_dim intermediate_size sliding_window rope_original_positions", 1)
        check_range(self, "attention_scale attention_softcap logit_softcap", 0, ends="()")
        check_range(self, "rope_local_theta rope_attention_factor", 0, ends="()")
        check_range(self, "embedding_multiplier residual_multiplier logit_divisor", 0, ends="()")
        check_range(self, "query_growth", 0)
        check_range(self, f"{_LINEAR_SIZES} full_head_dim full_kv_heads", 1)
        check_size(self, f"{_LINEAR_SIZES} full_head_dim full_kv_heads layer_input_dim", MAX_WIDTH)
        check_size(self, "linear_conv_size", MAX_TAPS)
        check_range(self, "rope_fraction", 0, 1, ends="(]")
        check_range(self, "vocab_size block_size n_layer n_head n_embd n_kv_head swiglu_intermediate_size", 1)
        check_range(self, "dropout attention_dropout", 0, 1)
        check_size(self, "n_layer", MAX_LAYERS)
        check_size(self, "n_head n_embd n_kv_head head_dim causal_window_size ntm_memory_slots", MAX_WIDTH)
        check_size(self, "intermediate_size swiglu_intermediate_size", MAX_WIDTH)
        check_size(self, "vocab_size block_size max_positions sliding_window rope_original_positions", 2**31 - 1)
        check_range(self, "norm_eps rope_theta rope_factor rope_short_wavelength", 0, ends="()")
        check_range(self, "rope_long_wavelength", self.rope_short_wavelength, ends="()")
        check_range(self, "causal_window_size ntm_memory_slots layer_input_dim", 0)
        check_range(self, "shared_kv_layers", 0, self.n_layer)
        check_range(self, "sae_k", 0, self.n_embd, ends="[]")
        if self.block_size > self.positions:
            raise ValueError(f"`block_size` {self.block_size} is more than the model's {self.positions} positions")
        if self.head_dim is None:
            self._check_divides("n_head", "n_embd")
        self._check_divides("n_kv_head", "n_head")
        self._check_divides("full_kv_heads", "n_head")
        self._check_divides("linear_key_heads", "linear_value_heads")
        for needed, names in _NEEDS.items():
            for name in names.split():
                if getattr(self, name) != getattr(GPTConfig, name) and not getattr(self, needed):
                    raise ValueError(f"`{name}` has no effect without `{needed}`; add that, or drop it")
        if self.intermediate_size and self.use_swiglu:
            raise ValueError("`intermediate_size` has no effect with `use_swiglu`; give `swiglu_intermediate_size`")
        for name in BLOCK_LISTS.split():
            outside = [layer for layer in getattr(self, name) if layer not in range(self.n_layer)]
            if outside:
                raise ValueError(f"`{name}` holds {outside[0]}, and the blocks are 0 to {self.n_layer - 1}")
        self._check_rotary()
        self._check_experts()
        lenders(self)  # It refuses a block that has none.

    def _check_divides(self, part: str, whole: str) -> None:
        divisor, number = getattr(self, part), getattr(self, whole)
        if number % (divisor or 1):
            raise ValueError(f"`{part}` {divisor} does not divide `{whole}` {number}; use one of {divisors(number)}")

    def _check_experts(self) -> None:
        check_range(self, "n_experts shared_expert_size", 0)
        check_size(self, "n_experts", MAX_EXPERTS)
        check_size(self, "shared_expert_size", MAX_WIDTH)
        if self.n_experts:
            check_range(self, "n_experts", 2)
            check_range(self, "active_experts", 1, self.n_experts, ends="[]")
            if self.gate_activation != "silu" or self.double_shared_mlp:
                raise ValueError("`n_experts` goes with neither `gate_activation` gelu nor `double_shared_mlp`")

    def _check_rotary(self) -> None:
        sizes = {"`head_dim`" if self.head_dim else "`n_embd` / `n_head`": self.rotary_size}
        if self.full_head_dim:
            sizes["`full_head_dim`"] = self._paired(self.full_head_dim)
        share = "" if self.rope_fraction == 1 or self.rope_scaling == "proportional" else " times `rope_fraction`"
        for name, size in sizes.items():
            if self.use_rope and (size % 2 or not size):
                raise ValueError(f"`use_rope` needs an even head size, and {name}{share} is {size}")
        if self.rope_scaling == "longrope" and self.full_head_dim:
            raise ValueError("`rope_scaling` longrope has factors for one head size; drop `full_head_dim`")
        if (self.rope_scaling in ("yarn", "longrope")) != (self.rope_original_positions is not None):
            raise ValueError("`rope_original_positions` goes with `rope_scaling` yarn or longrope; give both or none")
        if self.rope_scaling == "yarn":
            check_range(self, "rope_theta", 1, ends="()")
        if self.yarn_unused_values and self.rope_scaling != "yarn":
            raise ValueError("`yarn_unused_keys` has no effect without `rope_scaling` yarn; add that, or drop it")
        pairs = self.rotary_size // 2 if self.rope_scaling == "longrope" else 0
        for name in ("rope_short_factors", "rope_long_factors"):
            factors = getattr(self, name)
            if len(factors) != pairs or not all(factor > 0 for factor in factors):
                raise ValueError(f"`{name}` must be {pairs} numbers above 0 with `rope_scaling` {self.rope_scaling}")

    @property
    def yarn_unused_values(self) -> dict[str, Any]:
        try:
            return {key: json.loads(value) for key, value in (item.split("=", 1) for item in self.yarn_unused_keys)}
        except (ValueError, RecursionError):
            raise ValueError("`yarn_unused_keys` must each be KEY=JSON, such as attn_factor=0.9") from None

    @property
    def positions(self) -> int:
        return self.block_size if self.max_positions is None else self.max_positions

    @property
    def head_size(self) -> int:
        return self.head_dim or self.n_embd // self.n_head

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def linear_widths(self) -> tuple[int, int, int]:
        """The widths of DeltaNet's queries, keys and values."""
        keys, values = self.linear_key_heads * self.linear_key_dim, self.linear_value_heads * self.linear_value_dim
        return keys, keys, values

    def kind(self, layer: int) -> BlockKind:
        return block_kind(self, layer)

    @property
    def kinds(self) -> list[BlockKind]:
        return [self.kind(layer) for layer in range(self.n_layer)]

    def kv_layer(self, layer: int) -> int:
        """Return the block whose memory of the tokens `layer` reads. That is its own, unless it borrows."""
        return lenders(self).get(layer, layer)

    def head_size_of(self, layer: int) -> int:
        return self.head_size if self.window(layer) else self.full_head_dim or self.head_size

    def _paired(self, head_size: int) -> int:
        """Count the features of a head that rotary positions pair."""
        return head_size if self.rope_scaling == "proportional" else int(head_size * self.rope_fraction)

    @property
    def rotary_size(self) -> int:
        return self._paired(self.head_size)

    def rotary(self, layer: int) -> Rotary | None:
        if not self.use_rope or layer in self.no_rope_layers:
            return None
        if self.rope_local_theta and self.window(layer):
            return Rotary(plain_frequencies(self.rope_local_theta, self.rotary_size))
        return scaled_rotary(self, self._paired(self.head_size_of(layer)))

    def window(self, layer: int) -> int | None:
        return None if layer in self.full_attention_layers else self.sliding_window

    def has_bias(self, linear: Literal["qkv", "output", "mlp"]) -> bool:
        """`output` is the attention's."""
        return self.use_bias and self.biased_layers in ("all", linear, "mlp" if linear == "mlp" else "attention")

    @property
    def mlp_width(self) -> int:
        if not self.use_swiglu:
            return self.intermediate_size or 4 * self.n_embd
        return self.swiglu_intermediate_size or _round_up(8 * self.n_embd // 3, 64)

    @property
    def tables(self) -> tuple[str, ...]:
        """The model's layers that have a row for each token."""
        return ("tok_emb",) if self.weight_tying else ("tok_emb", "lm_head")

    @property
    def padded_vocab_size(self) -> int:
        """Rows of the embedding and the head. Tensor cores are much slower on an odd size."""
        return _round_up(self.vocab_size, VOCABULARY_MULTIPLE)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
