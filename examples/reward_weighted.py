"""Tune a pretrained model with a loss of one's own, which weights each answer by its record's reward.

python examples/reward_weighted.py HuggingFaceTB/SmolLM2-135M-Instruct answers.jsonl run

A record is a chat, or a prompt with its completion, and has a number beside it:
{"prompt": "What is 7 x 8?", "completion": "56", "reward": 1.0}
"""

import sys
from collections.abc import Mapping
from typing import Any

from jax import Array

import jsparse


def reward_weighted(log_probs: Array, batch: Mapping[str, Array]) -> Array:
    """Return each target's loss. Every array is `[rows, length]`, and a token has the reward of its record."""
    return -batch["reward"] * log_probs


def main(model: str, data: str, out: str, **settings: Any) -> jsparse.Run:
    return jsparse.tune(model, data=data, loss=reward_weighted, out=out, **settings)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
