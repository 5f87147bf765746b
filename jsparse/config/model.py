"""The GPT's architecture."""

import dataclasses
import math
from typing import Literal

from jsparse.checks import check_choices, check_range, divisors

VOCABULARY_MULTIPLE = 128


@dataclasses.dataclass(frozen=True)
class GPTConfig:
    """The model."""

    vocab_size: int = 50257
    """Token ids."""
    block_size: int = 256
    """Context, in tokens."""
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
    """Llama 3's scaling for long contexts: how much the longest rotary wavelengths are stretched."""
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

    def __post_init__(self) -> None:
        check_choices(self)
        check_range(self, "vocab_size block_size n_layer n_head n_embd n_kv_head swiglu_intermediate_size", 1)
        check_range(self, "dropout attention_dropout", 0, 1)
        check_range(self, "norm_eps rope_theta rope_factor rope_short_wavelength", 0, ends="()")
        check_range(self, "rope_long_wavelength", self.rope_short_wavelength, ends="()")
        check_range(self, "causal_window_size ntm_memory_slots", 0)
        check_range(self, "sae_k", 0, self.n_embd, ends="[]")
        if self.block_size > self.positions:
            raise ValueError(f"`block_size` {self.block_size} is more than the model's {self.positions} positions")
        for part, whole in (("n_head", "n_embd"), ("n_kv_head", "n_head")):
            if getattr(self, whole) % (getattr(self, part) or 1):
                raise ValueError(
                    f"`{part}` {getattr(self, part)} does not divide `{whole}` {getattr(self, whole)}; "
                    f"use one of {divisors(getattr(self, whole))}"
                )
        if self.use_rope and self.head_size % 2:
            raise ValueError(f"`use_rope` needs an even head size, and `n_embd` / `n_head` is {self.head_size}")
        if self.swiglu_intermediate_size and not self.use_swiglu:
            raise ValueError("`swiglu_intermediate_size` has no effect without `use_swiglu`; add that, or drop it")

    @property
    def positions(self) -> int:
        return self.block_size if self.max_positions is None else self.max_positions

    @property
    def head_size(self) -> int:
        return self.n_embd // self.n_head

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def rope_frequencies(self) -> tuple[float, ...] | None:
        """Radians a token for each pair of a head's features. Between the two wavelengths, the stretch blends in."""
        if not self.use_rope:
            return None
        low, high = (2 * math.pi / length for length in (self.rope_long_wavelength, self.rope_short_wavelength))
        plain = [self.rope_theta ** (-i / self.head_size) for i in range(0, self.head_size, 2)]
        stretched = [min(max((high - frequency) / (high - low), 0), 1) for frequency in plain]
        return tuple(f * (1 - share + share / self.rope_factor) for f, share in zip(plain, stretched, strict=True))

    @property
    def mlp_width(self) -> int:
        if not self.use_swiglu:
            return 4 * self.n_embd
        return self.swiglu_intermediate_size or _round_up(8 * self.n_embd // 3, 64)

    @property
    def padded_vocab_size(self) -> int:
        """Rows of the embedding and the head. Tensor cores are much slower on an odd size."""
        return _round_up(self.vocab_size, VOCABULARY_MULTIPLE)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
