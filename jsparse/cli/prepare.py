"""`jsparse prepare`."""

from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from jsparse.data import paths
from jsparse.data.config import SourceConfig
from jsparse.data.prepare import prepare
from jsparse.data.tokenizers import load_tokenizer


@dataclass(frozen=True, kw_only=True)
class Options(SourceConfig):
    """Turn text or token lists into a folder of token files, which --data of `jsparse train` takes."""

    data: tuple[str, ...] = ()
    """Files, folders or globs of plain text or JSON Lines, gzip too."""
    tokenizer: str = SourceConfig.tokenizer
    """A tiktoken encoding, a Hugging Face tokenizer.json or its folder, or `bytes`."""
    out: Path
    """A new or empty folder for the token files and the tokenizer."""


def run(options: Options) -> None:
    files, notes = paths.text_files(paths.expand(options.data))
    tokenizer = load_tokenizer(options.tokenizer)
    with Console(stderr=True).status("Reading") as status:
        prepared = prepare(
            files, options, tokenizer, options.out.expanduser(), lambda count: status.update(f"{count:,} tokens")
        )
    for note in (*notes, *prepared.notes):
        print(f"note: {note}")
    print(f"{options.out}: {len(prepared.tokens):,} tokens ({tokenizer.name}, {prepared.tokens.dtype.name})")
