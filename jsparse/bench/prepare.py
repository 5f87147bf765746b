"""Time and memory of `jsparse prepare` on one large text, beside the tokenizer alone on all of it, and on chats."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jsparse.data.tokenizers.loading import Tokenizer, load_tokenizer
from jsparse.data.tokens.token_files import open_folder


@dataclass(frozen=True)
class Measurement:
    """One size. The command's times include its start; `tokenizer_*` is one call on text that is already in memory."""

    megabytes: float
    tokens: int
    seconds: float
    cpu_seconds: float
    peak_megabytes: float
    tokenizer_seconds: float
    tokenizer_cpu_seconds: float
    same_tokens: bool


def measure(text: str, sizes: Sequence[float], tokenizer: str) -> list[Measurement]:
    """Prepare a file of each size in megabytes, made by repeating `text`. The comparison holds it whole in memory."""
    with tempfile.TemporaryDirectory(prefix="jsparse-bench-") as scratch:
        folders = [Path(scratch, str(i)) for i in range(len(sizes))]
        # A child's peak memory starts from its parent's, so all commands run before this process grows.
        costs = [_run_prepare(folder, text, size, tokenizer) for folder, size in zip(folders, sizes, strict=True)]
        loaded = load_tokenizer(tokenizer)
        return [_compare(folder, loaded, *cost) for folder, cost in zip(folders, costs, strict=True)]


def measure_chats(text: str, count: int, tokenizer: str) -> dict[str, float]:
    """Prepare `count` numbered chats, whose question and answer are the next lines of `text`."""
    lines = itertools.cycle(filter(str.strip, text.splitlines()))
    with tempfile.TemporaryDirectory(prefix="jsparse-bench-") as scratch:
        with (path := Path(scratch, "chats.jsonl")).open("w") as file:
            for number in range(count):
                turns = {"user": f"{number}. {next(lines)}", "assistant": next(lines)}
                print(json.dumps({"messages": [{"role": role, "content": turns[role]} for role in turns]}), file=file)
        seconds, cpu_seconds, peak = _cost(path, tokenizer)
    return {"chats": count, "seconds": seconds, "cpu_seconds": cpu_seconds, "peak_megabytes": peak}


def _run_prepare(folder: Path, text: str, megabytes: float, tokenizer: str) -> tuple[float, float, float]:
    unit = text.encode()
    repeats, rest = divmod(round(megabytes * 1e6), len(unit))
    folder.mkdir()
    with (folder / "text.txt").open("wb") as file:
        file.writelines(unit for _ in range(repeats))
        file.write(unit[:rest].decode(errors="ignore").encode())
    return _cost(folder / "text.txt", tokenizer)


def _cost(data: Path, tokenizer: str) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak megabytes of the command, which writes to `tokens` beside `data`."""
    flags = [f"--data={data}", f"--out={data.with_name('tokens')}", f"--tokenizer={tokenizer}"]
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "jsparse", "prepare", *flags], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as child:
        output = child.stdout.read().decode(errors="replace") if child.stdout else ""
        _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise ValueError(output.strip() or f"jsparse prepare ended with {os.waitstatus_to_exitcode(status)}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6


def _compare(folder: Path, tokenizer: Tokenizer, seconds: float, cpu_seconds: float, peak: float) -> Measurement:
    text = (folder / "text.txt").read_text(encoding="utf-8")
    start, cpu_start = time.perf_counter(), time.process_time()
    whole = tokenizer.encode(text)
    alone, cpu_alone = time.perf_counter() - start, time.process_time() - cpu_start
    tokens = open_folder(folder / "tokens").tokens
    same = np.array_equal(tokens[len(tokenizer.opening) : len(tokens) - len(tokenizer.separator)], whole)
    megabytes = (folder / "text.txt").stat().st_size / 1e6
    return Measurement(megabytes, len(tokens), seconds, cpu_seconds, peak, alone, cpu_alone, same)
