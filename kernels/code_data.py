"""Writes the source code that the results tune on, from the files of the installed packages.

python kernels/code_data.py SmolLM2-1.7B train.jsonl test.jsonl
python kernels/code_data.py SmolLM2-1.7B train.jsonl test.jsonl --languages c++ python --tokens 15600000

Each record is a whole file, and no file is in both sets. The text depends on what is installed.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jsparse.bench.sources import SUFFIXES, gather_sources
from jsparse.data.tokenizers.loading import load_tokenizer

TEST_TOKENS = 100_000


def write(path: Path, records: Iterator[tuple[str, int]], tokens: int) -> None:
    """Write `records`, each with its length, until they have so many `tokens`."""
    lines, count = [], 0
    for line, length in records:
        lines.append(line + "\n")
        count += length
        if count >= tokens:
            path.write_text("".join(lines))
            print(f"{path}: {len(lines):,} files, {count:,} tokens")
            return
    raise SystemExit(f"the installed packages have only {count:,} of the {tokens:,} tokens for {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizer")
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--languages", nargs="+", choices=SUFFIXES, default=["c++"])
    parser.add_argument("--tokens", type=int, default=700_000, help="in the training set")
    options = parser.parse_args()

    lines: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        for language in options.languages:
            lines += gather_sources(language, Path(folder, language), varied=True).read_text().splitlines()
    random.Random(0).shuffle(lines)
    tokenizer = load_tokenizer(options.tokenizer)
    records = ((line, len(tokenizer.encode(json.loads(line)["text"]))) for line in lines)
    write(options.test, records, TEST_TOKENS)
    write(options.train, records, options.tokens)


if __name__ == "__main__":
    main()
