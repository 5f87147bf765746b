"""Which of the named paths hold tokens and which hold text, and which of them are held out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jsparse.data import copies, paths, token_files


@dataclass(frozen=True)
class Sources:
    """`tokens` are prepared folders and `.bin` files. `texts` are the files found in `named_texts`."""

    tokens: list[Path]
    texts: list[Path]
    named_texts: list[Path]
    notes: list[str]

    def without(self, validation: "Sources") -> "Sources":
        """Leave out what `validation` holds, unless that is all."""
        held_out = {copies.identity(path) for path in (*validation.tokens, *validation.texts)}
        files = [*self.tokens, *self.texts]
        if not held_out or not (shared := [path for path in files if copies.identity(path) in held_out]):
            return self
        if shared == files:
            note = "`val_data` holds all of `data`, so the validation loss is not on held-out data"
            return replace(self, notes=[*self.notes, note])
        note = f"files of `val_data` left out of training: {len(shared):,}, such as {shared[0]}"
        dropped = set(shared)
        tokens, texts = ([path for path in found if path not in dropped] for found in (self.tokens, self.texts))
        return replace(self, tokens=tokens, texts=texts, notes=[*self.notes, note])


def find_sources(named: Sequence[Path]) -> Sources:
    tokens, named_texts = [], []
    for path in named:
        if found := _token_sources(path):
            tokens += found
        else:
            named_texts.append(path)
    texts, notes = paths.text_files(named_texts) if named_texts else ([], [])
    return Sources(tokens, texts, named_texts, notes)


def _token_sources(path: Path) -> list[Path]:
    """`path` if it is a prepared folder or a `.bin` file, or the pair in one of nanoGPT's data folders."""
    if token_files.is_prepared(path):
        return [path]
    if (path / token_files.LOCK).exists():
        raise ValueError(f"{path} is unfinished, as its jsparse prepare was stopped or is running; prepare it again")
    candidates = [path / "train.bin", path / "val.bin"] if (path / "train.bin").is_file() else [path]
    return [file for file in candidates if file.suffix.lower() == ".bin" and file.is_file()]
