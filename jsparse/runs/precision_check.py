"""The check of bfloat16 and 8 bits on the model at hand, before a run trusts them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jsparse.config.run import RunConfig
from jsparse.config.settings import Settings
from jsparse.config.training import Execution
from jsparse.data.batches import IGNORE, BatchSource
from jsparse.training.memory import format_settings
from jsparse.training.rounding_error import RoundingError, Tokens, rounding_error
from jsparse.training.trainer import Trainer

LIMITS = RoundingError(activations=0.03, logits=0.002, eight_bits=0.1)
"""Each lies above the most that was measured on SmolLM2, which trains well with all three roundings."""
TOKENS = 1024

FALLBACKS: dict[str, tuple[str, Settings]] = {
    "activations": ("bfloat16 activations", {"dtype": "float32"}),
    "logits": ("bfloat16 logits", {"float32_logits": True}),
    "eight_bits": ("8 bits", {"precision": "bf16", "resting_precision": "bf16"}),
}
"""For each kind of error: its cause in words, and the settings that avoid it."""


def needs_check(trainer: Trainer, chosen: Execution) -> bool:
    """Say whether the trainer rounds anything that the user did not ask for. `chosen` are the user's settings."""
    in_bfloat16 = trainer.model_info.roles.compute_dtype.itemsize == 2
    if in_bfloat16 and (chosen.dtype == "auto" or not chosen.float32_logits):
        return True
    matmuls, weights = trainer.layers.format.precision != "bf16", trainer.layers.format.quantized
    return not chosen.names_eight_bits and (matmuls or (weights and chosen.resting_precision == "auto"))


def measure(config: RunConfig, trainer: Trainer, weights: Mapping[str, Any], source: BatchSource) -> RoundingError:
    """Return the errors on the beginning of the run's first batch. Those of bfloat16 are zero in a float32 run."""
    batch = source(0)
    length = min(batch.inputs.shape[1], TOKENS)
    real = np.maximum.accumulate(batch.targets[:, ::-1], axis=1)[:, ::-1] != IGNORE
    arrays = batch.inputs, getattr(batch, "segment_ids", np.zeros_like(batch.inputs)), real
    tokens = Tokens(*(array[: TOKENS // length, :length] for array in arrays))
    error = rounding_error(config.model, weights, tokens, trainer.layers.format, trainer.mesh.local_devices[0])
    return error if trainer.model_info.roles.compute_dtype.itemsize == 2 else error._replace(activations=0, logits=0)


def safer_settings(error: RoundingError, chosen: Execution, log: Callable[[str], None]) -> Settings:
    """Return the changes that avoid every error above its limit. What the user has named stays as it is."""
    safer: Settings = {}
    for kind, size in error._asdict().items():
        changes = _unasked(chosen, kind)
        if changes and not size <= getattr(LIMITS, kind):  # An error that is not a number is above every limit.
            taken, cause = format_settings(changes), FALLBACKS[kind][0]
            log(f"The run takes {taken}, as {cause} move this model's predictions by {size:.2g} nats")
            safer |= changes
    return safer


def _unasked(chosen: Execution, kind: str) -> Settings:
    """Return those of the fallback's settings that the user has left to the run."""
    if kind == "eight_bits" and chosen.names_eight_bits:
        return {}
    return {name: value for name, value in FALLBACKS[kind][1].items() if getattr(chosen, name) in ("auto", False)}
