"""`jsparse sample`."""

import dataclasses
import itertools
from typing import Literal

import tyro

from jsparse.checks import check_range
from jsparse.cli.flags import fields_for
from jsparse.cli.spelling import note
from jsparse.config.training import Execution
from jsparse.data.tokenizers.loading import Tokenizer
from jsparse.printable import printable
from jsparse.runs.sources import model_and_tokenizer


@dataclasses.dataclass(frozen=True)
class Options:
    """Continue a prompt with a model, or with the newest checkpoint of a run."""

    model: tyro.conf.Positional[str]
    """A run's folder, an export, a delta, a Hugging Face folder or a name on the hub."""
    prompt: str = ""
    """The text to continue. Without one, the model begins a new document."""
    chat: bool = False
    """Put the prompt in a user's turn of the chat template, and print only the answer."""
    max_new_tokens: int = 200
    """The most tokens to write. It stops sooner if the model ends the document or its answer."""
    temperature: float = 0.8
    """Divides the logits; 0 always takes the likeliest token."""
    top_k: int | None = None
    """Draw only from this many of the likeliest tokens."""
    top_p: float = 1.0
    """Draw only from the fewest tokens that have this much probability together."""
    seed: int = 0
    """The same seed gives the same text."""
    tokenizer: str | None = None
    """For a model that comes without one, or to bring another chat template."""
    base: str | None = None
    """Where a delta's base is now, if it has moved."""
    device: str = "auto"
    """cpu, gpu, cuda or tpu; auto takes the best that is present."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Type of activations; auto is bfloat16 on an accelerator."""

    def __post_init__(self) -> None:
        check_range(self, "max_new_tokens top_k", 1, 2**31)
        check_range(self, "temperature", 0)
        check_range(self, "top_p", 0, 1, ends="(]")


def run(options: Options) -> None:
    execution = fields_for(Execution, options)
    config, tokenizer = model_and_tokenizer(options.model, options.base, options.tokenizer)
    config = dataclasses.replace(config, block_size=config.positions)
    prompt = _prompt(options, tokenizer)
    if len(prompt) > config.block_size:
        note(f"the model sees only the last {config.block_size} of the prompt's {len(prompt):,} tokens")

    import jax

    from jsparse.cli.compile_cache import keep_compiled_steps
    from jsparse.io.parameters import build_model
    from jsparse.models.sampling import Sampler, generate
    from jsparse.parallel.mesh import find_devices
    from jsparse.runs.weights import load_weights

    keep_compiled_steps()
    with jax.default_device(find_devices(execution.device)[0]):
        weights = load_weights(options.model, config, note, options.base)
        model = build_model(config, weights, None if options.dtype == "auto" else options.dtype)
        ids = itertools.islice(
            generate(model, prompt, fields_for(Sampler, options), options.seed), options.max_new_tokens
        )
        stops = tokenizer.stop_ids if options.chat else tokenizer.separator.tolist()
        written = list(itertools.takewhile(lambda token: token not in stops, ids))
    if options.chat:
        print(printable(tokenizer.decode(written).removeprefix(" ")))
    else:  # Decoded together, since some tokenizers drop the blank before their first token.
        print(printable(tokenizer.decode([*tokenizer.encode(options.prompt), *written])))


def _prompt(options: Options, tokenizer: Tokenizer) -> list[int]:
    try:
        text = options.prompt.encode().decode()
    except UnicodeError:
        raise ValueError("--prompt is not valid text in this terminal's encoding; give it as UTF-8") from None
    if options.chat:
        if not text:
            raise ValueError("--chat needs the user's words; give --prompt")
        return tokenizer.encode_chat([{"role": "user", "content": text}]).tolist()
    if ids := [*tokenizer.opening.tolist(), *tokenizer.encode(text).tolist()] or tokenizer.separator.tolist():
        return ids
    raise ValueError("--prompt is empty, and this tokenizer has no token that begins a document; give some text")
