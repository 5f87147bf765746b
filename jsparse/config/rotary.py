"""The frequencies of rotary positions, and how they are stretched for long contexts."""

import math
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from jsparse.config.model import GPTConfig


class Rotary(NamedTuple):
    frequencies: tuple[float, ...]
    """Radians a token, for each pair of features."""
    amplitude: float = 1.0
    long_frequencies: tuple[float, ...] = ()
    """LongRoPE takes these for every token of a text that has more than `short_length`."""
    short_length: int | None = None


def plain_frequencies(theta: float, size: int) -> tuple[float, ...]:
    return tuple(theta ** (-i / size) for i in range(0, size, 2))


def scaled_rotary(config: "GPTConfig", size: int) -> Rotary:
    """`size` is the number of a head's features that are paired."""
    plain = plain_frequencies(config.rope_theta, size)
    if config.rope_scaling == "proportional":
        turning = int(config.rope_fraction * size // 2)
        plain = plain[:turning] + (0.0,) * (len(plain) - turning)
    if config.rope_scaling == "longrope":
        short, long = (
            tuple(f / factor for f, factor in zip(plain, factors, strict=True))
            for factors in (config.rope_short_factors, config.rope_long_factors)
        )
        return Rotary(short, config.rope_attention_factor, long, config.rope_original_positions)
    shares = [min(max(share, 0), 1) for share in _stretched_shares(config, plain)]
    blended = (f * (1 - share + share / config.rope_factor) for f, share in zip(plain, shares, strict=True))
    return Rotary(tuple(blended), config.rope_attention_factor)


def _stretched_shares(config: "GPTConfig", plain: tuple[float, ...]) -> list[float]:
    """From the short wavelength to the long, Llama 3's share rises with the frequency, and YaRN's with the index."""
    if config.rope_scaling in ("linear", "proportional"):
        return [1] * len(plain)
    low, high = (2 * math.pi / length for length in (config.rope_long_wavelength, config.rope_short_wavelength))
    if config.rope_scaling == "llama3":
        return [(high - frequency) / (high - low) for frequency in plain]
    first, last = (-len(plain) * math.log(frequency, config.rope_theta) for frequency in (high, low))
    if config.yarn_truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    return [(index - first) / (last - first or 1e-3) for index in range(len(plain))]
