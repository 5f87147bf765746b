"""`jsparse eval`."""

import dataclasses
import json

from jsparse.cli.sampling import ModelFlags
from jsparse.config.data import SourceConfig
from jsparse.config.scoring import check_scoring
from jsparse.config.settings import kinds
from jsparse.data.sources import paths
from jsparse.inference.evaluation import Evaluation
from jsparse.store.metrics import format_share


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(ModelFlags, SourceConfig):  # type: ignore[misc]
    """Score a model, or a run's checkpoint: its loss on a text or on answers, and the answers that it writes."""

    data: tuple[str, ...] = ()
    """Anything that --data of jsparse train takes. Default: the run's validation data."""
    generate: bool = False
    """Also let the model write each record's last answer, greedily, and give the share that match exactly."""
    answer_pattern: str | None = None
    """A regular expression that picks what is compared out of both answers: its last match, or the group in that."""
    max_new_tokens: int | None = None
    """The most tokens of an answer. Default: twice the longest reference, and at least 256."""
    predictions: str | None = None
    """Write each prompt, answer, reference and score to this .jsonl file."""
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
    scoring = {name: getattr(options, name) for name in ("answer_pattern", "max_new_tokens", "predictions")}
    check_scoring("generate", options.generate, **scoring)
    if options.data:
        paths.expand(options.data)  # A wrong path is named before JAX loads.
    settings = {
        name: value for name, value in vars(options).items() if name not in kinds(ModelFlags) and name != "json"
    }
    result = options.open().evaluate(**settings)
    known = {name: value for name, value in result._asdict().items() if value is not None}
    print(json.dumps(known) if options.json else _described(result))


def _described(result: Evaluation) -> str:
    line = f"loss {result.loss:.4f}"
    if result.perplexity is not None and result.token_accuracy is not None:
        perplexity = format(result.perplexity, ".2f" if result.perplexity < 1e9 else ".1e")
        line += f"  perplexity {perplexity}  token accuracy {format_share(result.token_accuracy)}"
    if result.ranking_accuracy is not None:
        line += f"  ranking accuracy {format_share(result.ranking_accuracy)}  margin {result.margin:.4f}"
    if result.exact_match is None or result.answers is None:
        return line
    right = round(result.exact_match * result.answers)
    return f"{line}  exact match {format_share(result.exact_match)} ({right:,} of {result.answers:,})"
