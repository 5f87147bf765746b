"""`jsparse eval`."""

import dataclasses
import json
from typing import Any, Literal

import tyro

from jsparse.checks import check_range
from jsparse.cli.flags import Step
from jsparse.cli.spelling import note
from jsparse.data.sources import paths
from jsparse.inference.language_model import LanguageModel


@dataclasses.dataclass(frozen=True)
class Options:
    """Give the loss and perplexity of a model, or of a run's checkpoint, over a text or the answers in chats."""

    model: tyro.conf.Positional[str]
    """A run's folder, an export, a delta, a Hugging Face folder or a name on the hub."""
    data: tuple[str, ...] = ()
    """Anything that --data of jsparse train takes. Default: the run's validation data."""
    encoding: str | None = None
    """The encoding of files that are not UTF-8 and have no byte-order mark, such as cp1252."""
    text_field: str = "text"
    """The field of a record that holds its text, or its list of token ids."""
    chat_template: str | None = None
    """A file with the Jinja template for records of `messages`. Default: the tokenizer's, else a plain one."""
    columns: tuple[str, ...] = ()
    """Your names for the fields of a record, such as: prompt=question completion=answer."""
    ignore_fields: tuple[str, ...] = ()
    """Fields to leave out of every record, such as: label context."""
    prompt_format: Literal["auto", "chat", "plain"] = "auto"
    """Write a prompt and its completion as a chat, or join them as they are; auto goes by the model and the file."""
    whole_chats: bool = False
    """Write each chat once, even if the template then drops its reasoning or departs from the prompt of sampling."""
    parse_special_tokens: bool = False
    """Read a special token that the data spells, such as <|im_end|>, as that token and not as text."""
    special_tokens_as_text: bool = False
    """Read a special token that a text or a prompt spells as text, even if it is one of the chat template's."""
    skip_bad_records: bool = False
    """Count and list the records that cannot be read, instead of stopping at the first."""
    pack: bool = False
    """Let short instructions and token lists share a row, without seeing each other. The loss stays the same."""
    batch_size: int | None = None
    """Sequences at a time. Default: one of the run's micro-batches, else 4."""
    block_size: int | None = None
    """Context, in tokens. Default: the run's or up to 1024, and for an instruction all that it needs."""
    tokenizer: str | None = None
    """For a model that comes without one, or to bring another chat template."""
    step: Step = None
    base: str | None = None
    """Where a delta's base is now, if it has moved."""
    device: str = "auto"
    """cpu, gpu, cuda or tpu; auto takes the best that is present."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Type of activations; auto is bfloat16 on an accelerator."""
    tensor_parallel: int = 1
    """Devices that share each layer."""
    data_parallel: int | None = None
    """Replicas that share each batch. Default: as many as the devices and the batch allow."""
    json: bool = False
    """Print one JSON object."""

    def __post_init__(self) -> None:
        check_range(self, "batch_size block_size", 1)


def run(options: Options) -> None:
    model = LanguageModel(options.model, log=note, **_pick(options, "step base dtype tokenizer device"))
    if options.data:
        paths.expand(options.data)  # A wrong path is named before JAX loads.

    from jsparse.cli.compile_cache import keep_compiled_steps

    keep_compiled_steps()
    settings = _pick(options, "batch_size block_size encoding text_field chat_template tensor_parallel data_parallel")
    settings |= _pick(options, "columns parse_special_tokens skip_bad_records pack")
    settings |= _pick(options, "ignore_fields prompt_format whole_chats special_tokens_as_text")
    result = model.evaluate(options.data, **settings)._asdict()
    perplexity = format(result["perplexity"], ".2f" if result["perplexity"] < 1e9 else ".1e")
    print(json.dumps(result) if options.json else f"loss {result['loss']:.4f}  perplexity {perplexity}")


def _pick(options: Options, names: str) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names.split()}
