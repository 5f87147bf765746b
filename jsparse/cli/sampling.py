"""The flags that `jsparse sample` and `jsparse chat` share."""

import dataclasses
from typing import Any, Literal

import tyro

from jsparse.cli.flags import Step, fields_for
from jsparse.cli.spelling import note
from jsparse.runs.generation import Generation
from jsparse.runs.language_model import LanguageModel


@dataclasses.dataclass(frozen=True)
class Sampling:
    model: tyro.conf.Positional[str]
    """A run's folder, an export, a delta, a Hugging Face folder or a name on the hub."""
    system: str | None = None
    """A system message to begin the chat with."""
    max_new_tokens: int = Generation.max_new_tokens
    """The most tokens to write. It stops sooner if the model ends the document or its answer."""
    temperature: float = Generation.temperature
    """Divides the logits; 0 always takes the likeliest token."""
    top_k: int | None = None
    """Draw only from this many of the likeliest tokens."""
    top_p: float = Generation.top_p
    """Draw only from the fewest tokens that have this much probability together."""
    seed: int = Generation.seed
    """The same seed gives the same text."""
    tokenizer: str | None = None
    """For a model that comes without one, or to bring another chat template."""
    step: Step = None
    base: str | None = None
    """Where a delta's base is now, if it has moved."""
    device: str = "auto"
    """cpu, gpu, cuda or tpu; auto takes the best that is present."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Type of activations; auto is bfloat16 on an accelerator."""

    @property
    def settings(self) -> dict[str, Any]:
        return dataclasses.asdict(fields_for(Generation, self))

    @property
    def opening(self) -> list[dict[str, str]]:
        """The messages before the user's first."""
        return [] if self.system is None else [{"role": "system", "content": checked("--system", self.system)}]

    def open(self) -> LanguageModel:
        model = LanguageModel(
            self.model,
            step=self.step,
            base=self.base,
            dtype=self.dtype,
            tokenizer=self.tokenizer,
            device=self.device,
            log=note,
        )
        _ = model.tokenizer  # A missing one is named before JAX loads.

        from jsparse.cli.compile_cache import keep_compiled_steps

        keep_compiled_steps()
        return model


def checked(name: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise ValueError(f"{name} is not valid text in this terminal's encoding; give it as UTF-8") from None
    return text
