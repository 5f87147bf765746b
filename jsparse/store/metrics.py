"""`metrics.jsonl`: writing and reading it, and what its losses say about the best step and about divergence."""

import contextlib
import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jsparse.atomic import atomic_write
from jsparse.store.folder import METRICS

Row = dict[str, Any]

_LASTING_STEPS = 10  # One batch may be hard, so a high training loss counts only if it lasts this long.
_CLEARLY = 0.02


def read_rows(run: Path) -> list[Row]:
    """Return the rows of a run, without a line that a kill or a full disk cut short."""
    rows = []
    for line in (run / METRICS).read_bytes().splitlines() if (run / METRICS).exists() else []:
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            row = json.loads(line)
            if isinstance(row["step"], int):
                _line(row)  # A number that is not finite could not be written again.
                rows.append(row)
    return rows


@contextlib.contextmanager
def metrics_log(run: Path, start: int) -> Iterator[Callable[[Row], None]]:
    """Yield a function that logs a row. Rows after step `start` are dropped, as those steps will be taken again."""
    rows = [row for row in read_rows(run) if start and row["step"] <= start]
    with atomic_write(run / METRICS) as file:
        file.writelines(map(_line, rows))
    with (run / METRICS).open("ab", buffering=0) as log:

        def write(row: Row) -> None:
            line = _line(row)
            try:
                while line:
                    line = line[log.write(line) :]
            except OSError as error:
                raise OSError(f"could not write {log.name} ({error.strerror}); make room and add `resume`") from error

        yield write


def _line(row: Row) -> bytes:
    return json.dumps(row, allow_nan=False).encode() + b"\n"


class LossCurve:
    """A run's losses. They come from `metrics.jsonl` alone, so a resumed run and a reader of its folder judge alike.

    Gradual pruning raises the loss on purpose, so its rows count only if they are not finite, and the curve begins anew
    after the last of them.
    """

    def __init__(self, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        self.val_losses: dict[int, float] = {}
        """The validation loss by step, without step 0, which has no checkpoint. NaN counts as infinite."""
        self.lows: list[int] = []
        """The steps whose validation loss was the lowest until then."""
        self.untrained: float | None = None
        """The validation loss at step 0."""
        self.first = -math.inf
        """The highest loss measured before the first update."""
        self.bad_from: int | None = None
        """The step since whose update every loss was far above the first, or not finite."""
        self.diverged, self.finite = False, True
        self.begins: float = math.inf
        """The step of the first row. It is 0 or 1, unless the file was lost and begun anew."""
        for row in rows:
            self.add(row)

    def add(self, row: Mapping[str, Any]) -> None:
        step, loss, val_loss = row["step"], finite_number(row.get("loss")), finite_number(row.get("val_loss"))
        evaluated, pruning = "val_loss" in row, "pruning" in row
        self.begins = min(self.begins, step)
        if pruning:
            self.untrained, self.first = None, -math.inf
        elif not step:
            self.untrained = val_loss
        elif evaluated:
            if val_loss is not None and (not self.lows or val_loss < self.val_losses[self.lows[-1]]):
                self.lows.append(step)
            self.val_losses[step] = math.inf if val_loss is None else val_loss
        before = loss if step else val_loss
        if before is not None and not pruning and (step <= 1 or self.first == -math.inf):
            self.first = max(self.first, before)
        if not step or (loss is None and not evaluated and "skipped" not in row):
            return
        self.finite = "skipped" not in row and not (evaluated and val_loss is None)
        # A validation loss that rises while the training loss has fallen is overfitting.
        high = self._is_high(val_loss) and (loss is None or loss >= self.first) if evaluated else self._is_high(loss)
        if self.finite and not high:
            self.bad_from, self.diverged = None, False
            return
        if self.bad_from is None:  # A step's training loss is that of the weights before it.
            self.bad_from = step if evaluated and "skipped" not in row else step - 1
        self.diverged |= (evaluated and (val_loss is None or high)) or step - self.bad_from > _LASTING_STEPS

    @property
    def best_step(self) -> int | None:
        return self.lows[-1] if self.lows else None

    @property
    def evaluations_since_best(self) -> int:
        return sum(step > (self.best_step or 0) for step in self.val_losses)

    def best_of(self, steps: Collection[int]) -> int | None:
        scored = [step for step in sorted(steps) if self.val_losses.get(step, math.inf) < math.inf]
        return min(scored, key=self.val_losses.__getitem__, default=None)

    def covers(self, step: int) -> bool:
        """Return whether the rows reach back to `step`. If not, its checkpoint may be the best."""
        return step >= self.begins

    def is_broken(self, step: int) -> bool:
        """Return whether the run had diverged by `step`, and did not recover."""
        return self.bad_from is not None and step >= self.bad_from and (self.diverged or not self.finite)

    def last_good(self, saved: Collection[int]) -> int | None:
        return max((step for step in saved if self.bad_from is None or step < self.bad_from), default=None)

    def best_good(self, saved: Collection[int]) -> int | None:
        """Return the best `saved` step from before a divergence, or without validation losses the last one."""
        last = self.last_good(saved)
        return self.best_of([step for step in saved if step <= (last or 0)]) or last

    def advice(self, step: int, saved: Collection[int]) -> str | None:
        """Say which of the `saved` steps to take in place of `step`, if one is clearly better."""
        latest = max((earlier for earlier in self.val_losses if earlier <= step), default=None)
        best, good = self.best_of(saved), self.last_good(saved)
        if best is not None and latest is not None and best != step and not (good and self.is_broken(best)):
            lowest, loss = self.val_losses[best], self.val_losses[latest]
            if loss - lowest > _CLEARLY * abs(lowest) or self.is_broken(step):
                beside = "" if latest == best else f" (at step {latest} it is {format_loss(loss)})"
                return (
                    f"step {best} is the best, with a validation loss of {format_loss(lowest)}{beside}; "
                    "load or export it with `step` best"
                )
        if self.is_broken(step) and good is not None:
            return f"step {good} is the last that was saved before that; load or export it with `step` {good}"
        return None

    def _is_high(self, loss: float | None) -> bool:
        return loss is not None and self.first > -math.inf and loss > self.first + max(abs(self.first), 2)


def format_loss(loss: float) -> str:
    if not math.isfinite(loss):
        return "not finite"
    return f"{loss:.4f}" if abs(loss) < 1e6 else f"{loss:.2e}"


def format_share(share: float) -> str:
    """Write a percentage. Only a share of 1 reads as 100.0%, so that rounding hides no wrong answer."""
    return f"{min(share, 0.999) if share < 1 else share:.1%}"


def finite_number(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and abs(value) < 1e308 else None
