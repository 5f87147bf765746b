"""`jsparse sample`."""

import dataclasses
from typing import Literal

import tyro

from jsparse.cli.flags import Step, fields_for
from jsparse.cli.spelling import note
from jsparse.printable import printable
from jsparse.runs.generation import Generation
from jsparse.runs.language_model import LanguageModel


@dataclasses.dataclass(frozen=True)
class Options:
    """Continue a prompt with a model, or with a checkpoint of a run."""

    model: tyro.conf.Positional[str]
    """A run's folder, an export, a delta, a Hugging Face folder or a name on the hub."""
    prompt: str = ""
    """The text to continue. Without one, the model begins a new document."""
    chat: bool = False
    """Put the prompt in a user's turn of the chat template, and print only the answer."""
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


def run(options: Options) -> None:
    settings, prompt = dataclasses.asdict(fields_for(Generation, options)), options.prompt
    try:
        prompt.encode()
    except UnicodeError:
        raise ValueError("--prompt is not valid text in this terminal's encoding; give it as UTF-8") from None
    if options.chat and not prompt:
        raise ValueError("--chat needs the user's words; give --prompt")
    model = LanguageModel(
        options.model,
        step=options.step,
        base=options.base,
        dtype=options.dtype,
        tokenizer=options.tokenizer,
        device=options.device,
        log=note,
    )
    tokenizer = model.tokenizer

    from jsparse.cli.compile_cache import keep_compiled_steps

    keep_compiled_steps()
    if options.chat:
        print(printable(model.chat([{"role": "user", "content": prompt}], **settings)))
    else:  # The prompt is shown as the model read it.
        print(printable(tokenizer.decode(tokenizer.encode(prompt)) + model.generate(prompt, **settings)))
