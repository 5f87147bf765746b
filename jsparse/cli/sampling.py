"""The flags that `jsparse eval`, `sample` and `chat` share."""

import dataclasses
from typing import Any, Literal

import tyro

from jsparse.cli.flags import Step
from jsparse.cli.spelling import note
from jsparse.inference.generation import Generation
from jsparse.inference.language_model import LanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """The model that a command uses."""

    model: tyro.conf.Positional[str]
    """A run's folder, an export, a delta, or a Hugging Face model or PEFT adapter in a folder or on the hub."""
    tokenizer: str | None = None
    """For a model that comes without one, or to bring another chat template."""
    step: Step = None
    base: str | None = None
    """Where the base of a delta, an adapter or a LoRA run is now, if it has moved."""
    device: str = "auto"
    """cpu, gpu, cuda or tpu; auto takes the best that is present."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Type of activations; auto is bfloat16 on an accelerator."""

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
        from jsparse.cli.gpu_memory import take_free_memory

        take_free_memory()
        keep_compiled_steps()
        return model


@dataclasses.dataclass(frozen=True)
class Sampling(ModelFlags):
    system: str | None = None
    """A system message to begin the chat with."""
    max_new_tokens: int = Generation.max_new_tokens
    """The most tokens to write. It stops sooner if the model ends the document or its answer."""
    temperature: float | None = None
    """Divides the logits; 0 always takes the likeliest token. Default: as in generation_config.json, else 0.8."""
    top_k: int | None = None
    """Draw only from this many of the likeliest tokens. Default: the model's, else 0, which is all."""
    top_p: float | None = None
    """Draw only from the fewest tokens that have this much probability together. Default: the model's, else 1."""
    min_p: float | None = None
    """Draw only tokens with this share of the likeliest one's probability. Default: the model's, else 0."""
    repetition_penalty: float | None = None
    """Above 1, tokens that the text already has become less likely. Default: the model's, else 1."""
    seed: int = Generation.seed
    """The same seed gives the same text."""

    @property
    def settings(self) -> dict[str, Any]:
        """The settings of generation that were given, which are checked here. The model brings the others."""
        values = {field.name: getattr(self, field.name, None) for field in dataclasses.fields(Generation)}
        given = {name: value for name, value in values.items() if value is not None}
        Generation(**given)
        return given

    @property
    def opening(self) -> list[dict[str, str]]:
        """The messages before the user's first."""
        return [] if self.system is None else [{"role": "system", "content": checked("--system", self.system)}]


def checked(name: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise ValueError(f"{name} is not valid text in this terminal's encoding; give it as UTF-8") from None
    return text
