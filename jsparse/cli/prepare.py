"""`jsparse prepare`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.console import Console

from jsparse.cli.spelling import log
from jsparse.config.data import SourceConfig
from jsparse.data import paths
from jsparse.data.dataset import with_chosen_template
from jsparse.data.prepare import prepare
from jsparse.data.tokenizers.loading import load_tokenizer


@dataclass(frozen=True, kw_only=True)
class Options(SourceConfig):
    """Turn text, token lists or instructions into a folder of token files, which --data of `jsparse train` takes."""

    data: tuple[str, ...] = ()
    """Files, folders or globs of plain text or JSON Lines, gzip too."""
    tokenizer: str = SourceConfig.tokenizer
    """A tiktoken encoding, a Hugging Face tokenizer.json or its folder, or `bytes`."""
    out: Path
    """A new or empty folder for the token files and the tokenizer."""


def run(options: Options) -> None:
    files, notes = paths.text_files(paths.expand(options.data))
    tokenizer = with_chosen_template(load_tokenizer(options.tokenizer), options)
    with Console(stderr=True).status("Reading") as status:
        prepared = prepare(
            files, options, tokenizer, options.out.expanduser(), lambda count: status.update(f"{count:,} tokens")
        )
    for note in (*notes, *prepared.notes):
        log(f"note: {note}")
    answers = "" if prepared.answers is None else f", {np.count_nonzero(prepared.answers):,} of them in answers"
    print(f"{options.out}: {len(prepared.tokens):,} tokens ({tokenizer.name}, {prepared.tokens.dtype.name}){answers}")
