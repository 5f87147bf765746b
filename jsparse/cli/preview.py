"""`jsparse preview`."""

import itertools
import json
from dataclasses import dataclass, replace

import tyro
from rich.console import Console

from jsparse.checks import check_range
from jsparse.cli.spelling import log, log_aside, note
from jsparse.config.data import SourceConfig
from jsparse.data import preview
from jsparse.data.dataset import open_files
from jsparse.printable import Verbatim
from jsparse.store.sources import open_source

SHOWN_TOKENS = 1000
_UNCUT = 2**62


@dataclass(frozen=True, kw_only=True)
class Options(SourceConfig):
    """Show records as the model will see them, with the tokens that train marked, and the lengths of all."""

    model: tyro.conf.Positional[str | None] = None
    """The model whose tokenizer and chat template apply, in place of --tokenizer."""
    records: int = 3
    """How many to show, from the first."""
    block_size: int | None = None
    """Cut instructions as a run with this context would, and count those that do not fit."""
    json: bool = False
    """Print one object for each record, with its `ids` and, for each id, a 0 or 1 in `loss`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "records", 0)
        check_range(self, "block_size", 1, _UNCUT)


def run(options: Options) -> None:
    if options.model is not None and options.tokenizer == SourceConfig.tokenizer:
        options = replace(options, tokenizer=open_source(options.model).tokenizer_name())
    block_size = options.block_size or _UNCUT
    with Console(stderr=True).status("Reading") as status:
        files, tokenizer, notes = open_files(options, block_size, lambda count: status.update(f"{count:,} tokens"))
    shown = itertools.takewhile(lambda place: place[0] <= options.records, preview.sides(files))
    for (number, side), record in zip(shown, preview.records(files, tokenizer, block_size), strict=False):
        if options.json:
            ids, loss = record.ids.tolist(), record.loss.astype(int).tolist()
            print(
                json.dumps({"ids": ids, "loss": loss, "text": tokenizer.decode(ids)} | ({"side": side} if side else {}))
            )
        else:
            title = f"Record {number}, {side}" if side else f"Record {number}"
            log(Verbatim(f"{title}: {preview.describe(record, tokenizer, SHOWN_TOKENS)}\n"))
    (log_aside if options.json else log)(preview.describe_lengths(files, tokenizer))
    for text in notes:
        note(text)
