"""A progress bar on a terminal, and plain lines in a log."""

import contextlib
import datetime
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Self

import rich.progress
from rich.console import Console

from jsparse.printable import printable
from jsparse.training.loop import StepRecord

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def waiting(label: str, *, quiet: bool) -> Iterator[Callable[..., None]]:
    """Show a bar with the time so far, on a terminal only. This yields `show(label, completed=..., total=...)`."""
    # On a terminal or in Jupyter the bar takes over standard output, and a quiet one would swallow it.
    console = Console(stderr=True, quiet=quiet, force_terminal=False if quiet else None, force_jupyter=False)
    text = rich.progress.TextColumn("{task.description}", markup=False)
    columns = text, rich.progress.BarColumn(bar_width=20), rich.progress.TimeElapsedColumn()
    with rich.progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=None)
        yield lambda label, **counts: bar.update(task, description=label, **counts)


class Progress:
    """Shows the loss, tokens a second and time left. `start` is the number of steps that were done before."""

    def __init__(
        self, label: str, start: int, steps: int, log: Callable[[str], None] = print, *, quiet: bool = False
    ) -> None:
        self.label, self.start, self.steps, self._log = label, start, steps, log
        terminal = False if quiet else None  # A quiet bar would swallow what the program prints meanwhile.
        self.console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, force_terminal=terminal)
        self.bar = rich.progress.Progress(
            rich.progress.TextColumn(label, markup=False),
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TextColumn("{task.description}"),
            console=self.console,
            transient=True,
        )
        self.task = self.bar.add_task("", total=steps, completed=start)
        self.tokens, self.began, self.last_line = 0, time.monotonic(), -float("inf")

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self.bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self.console.is_terminal:
            self.bar.stop()

    def log(self, text: str) -> None:
        """Print a line that stays, above the bar."""
        self._log(printable(text))  # The bar takes over standard output while it is shown.

    def update(self, record: StepRecord, *, may_print: bool = True) -> None:
        """Move the bar. Without a terminal, a step that `may_print` gets a line, but only one in several seconds."""
        self.tokens += record.tokens
        now = time.monotonic()
        elapsed = max(now - self.began, 1e-9)
        left = datetime.timedelta(seconds=round(elapsed * (self.steps - record.step) / (record.step - self.start)))
        loss = f"loss {record.loss:.4f}" if record.targets else "no targets"
        if record.targets and record.metrics and "margin" in record.metrics:
            loss += f"  margin {record.metrics['margin']:.2f}  ranked right {record.metrics['ranking_accuracy']:.0%}"
        if record.skipped:
            loss = "skipped"
        text = f"step {record.step}/{self.steps}  {loss}  {self.tokens / elapsed:,.0f} tokens/s  {left} left"
        if self.console.is_terminal:
            self.bar.update(self.task, completed=record.step, description=text)
        elif may_print and (now - self.last_line >= _SECONDS_BETWEEN_LINES or record.step == self.steps):
            self.last_line = now
            self.log(f"{self.label}  {text}")
