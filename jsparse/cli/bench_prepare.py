"""`jsparse bench prepare`."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Table

from jsparse.bench.prepare import measure, measure_chats
from jsparse.data.shakespeare import find_documents


@dataclass(frozen=True)
class Options:
    """Time `jsparse prepare` on one large text, and compare it with the tokenizer alone on the whole text."""

    megabytes: tuple[float, ...] = (100, 1000)
    """Sizes of the text, in millions of bytes. The comparison takes about four times the largest in memory."""
    data: Path | None = None
    """A UTF-8 text to repeat up to each size. If None: Tiny Shakespeare."""
    tokenizer: str = "gpt2"
    """As for `jsparse prepare`."""
    json: bool = False
    """Print one JSON object instead of the table."""
    chats: tuple[int, ...] = ()
    """Numbers of short chats, made from the text's lines, to prepare in place of the text."""

    def __post_init__(self) -> None:
        if not self.megabytes or not all(0.001 <= size < math.inf for size in self.megabytes):
            raise ValueError(f"--megabytes is {self.megabytes}; give sizes of at least 0.001")
        if min(self.chats, default=1) < 1:
            raise ValueError(f"--chats is {self.chats}; give numbers of at least 1")


def run(options: Options) -> None:
    documents, title = find_documents(options.data)
    if options.chats:
        return _run_chats(options, "\n".join(documents), title)
    with Console(stderr=True).status("Measuring"):
        rows = measure("\n".join(documents), options.megabytes, options.tokenizer)
    if options.json:
        print(json.dumps({"text": title, "tokenizer": options.tokenizer, "results": list(map(asdict, rows))}))
        return
    print(f"{title}, repeated; {options.tokenizer} tokenizer. CPU time is in brackets.")
    table = Table("Text (MB)", "Prepare (s)", "Tokenizer alone (s)", "Share of its speed", "Peak (MB)", "Same tokens")
    for row in rows:
        table.add_row(
            f"{row.megabytes:g}",
            f"{row.seconds:.1f} ({row.cpu_seconds:.1f})",
            f"{row.tokenizer_seconds:.1f} ({row.tokenizer_cpu_seconds:.1f})",
            f"{row.tokenizer_seconds / row.seconds:.0%} ({row.tokenizer_cpu_seconds / row.cpu_seconds:.0%})",
            f"{row.peak_megabytes:.0f}",
            "yes" if row.same_tokens else "NO",
        )
    Console().print(table)


def _run_chats(options: Options, text: str, title: str) -> None:
    with Console(stderr=True).status("Measuring"):
        rows = [measure_chats(text, count, options.tokenizer) for count in options.chats]
    if options.json:
        print(json.dumps({"text": title, "tokenizer": options.tokenizer, "results": rows}))
        return
    table = Table("Chats", "Prepare (s)", "CPU (s)", "Peak (MB)", title=f"{title}; {options.tokenizer} tokenizer")
    for row in rows:
        table.add_row(*"{chats:,} {seconds:.1f} {cpu_seconds:.1f} {peak_megabytes:.0f}".format(**row).split())
    Console().print(table)
