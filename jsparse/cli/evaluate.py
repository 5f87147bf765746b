"""`jsparse eval`."""

import dataclasses
import json

from jsparse.cli.sampling import ModelFlags
from jsparse.config.data import SourceConfig
from jsparse.config.settings import kinds
from jsparse.data.sources import paths


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(ModelFlags, SourceConfig):  # type: ignore[misc]
    """Give the loss and perplexity of a model, or of a run's checkpoint, over a text or the answers in chats."""

    data: tuple[str, ...] = ()
    """Anything that --data of jsparse train takes. Default: the run's validation data."""
    pack: bool = False
    """Let short instructions and token lists share a row, without seeing each other. The loss stays the same."""
    batch_size: int | None = None
    """Sequences at a time. Default: one of the run's micro-batches, else 4."""
    block_size: int | None = None
    """Context, in tokens. Default: the run's or up to 1024, and for an instruction all that it needs."""
    tensor_parallel: int = 1
    """Devices that share each layer."""
    data_parallel: int | None = None
    """Replicas that share each batch. Default: as many as the devices and the batch allow."""
    json: bool = False
    """Print one JSON object."""

    def __post_init__(self) -> None:
        """`evaluate` checks the settings, once it knows the model's tokenizer."""


def run(options: Options) -> None:
    if options.data:
        paths.expand(options.data)  # A wrong path is named before JAX loads.
    settings = {
        name: value for name, value in vars(options).items() if name not in kinds(ModelFlags) and name != "json"
    }
    result = options.open().evaluate(**settings)._asdict()
    perplexity = format(result["perplexity"], ".2f" if result["perplexity"] < 1e9 else ".1e")
    print(json.dumps(result) if options.json else f"loss {result['loss']:.4f}  perplexity {perplexity}")
