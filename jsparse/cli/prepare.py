"""`jsparse prepare`."""

from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from jsparse.cli.spelling import log
from jsparse.config.data import SourceConfig
from jsparse.data.dataset import prepare_folder
from jsparse.data.tokens.token_files import count_answers


@dataclass(frozen=True, kw_only=True)
class Options(SourceConfig):
    """Turn text, token lists or instructions into a folder of token files, which --data of `jsparse train` takes."""

    data: tuple[str, ...] = ()
    """Files, folders or globs of text, JSON, CSV, Parquet or Arrow, or hf://datasets/OWNER/NAME."""
    tokenizer: str = SourceConfig.tokenizer
    """A hub name, a tokenizer.json or its folder, a tiktoken encoding, or `bytes`."""
    out: Path
    """A new or empty folder for the token files and the tokenizer."""


def run(options: Options) -> None:
    with Console(stderr=True).status("Reading") as status:
        prepared, tokenizer, notes = prepare_folder(options, options.out, lambda n: status.update(f"{n:,} tokens"))
    for note in notes:
        log(f"note: {note}")
    answers = "" if prepared.answers is None else f", {count_answers(prepared.path):,} of them in answers"
    print(f"{options.out}: {len(prepared.tokens):,} tokens ({tokenizer.name}, {prepared.tokens.dtype.name}){answers}")
