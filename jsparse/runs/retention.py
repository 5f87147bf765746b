"""How often a run saves, which checkpoints stay, and how much disk they take."""

import math
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from jsparse.config.run import Reporting
from jsparse.printable import spelt_size
from jsparse.runs.curve import LossCurve
from jsparse.runs.folder import CHECKPOINTS

_LARGE_BYTES = 2**30
# A step's time and a checkpoint's both grow with the model, so a number of tokens hides a write at any size.
_TOKENS_TO_HIDE_A_WRITE = 2**20


def tuning_interval(steps: int, steps_per_epoch: int, val_batches: int, step_tokens: int, state_bytes: int) -> int:
    """Steps between evaluations and saves: a tenth of the run or an epoch, as far as training stays the main cost."""
    hidden = _TOKENS_TO_HIDE_A_WRITE / step_tokens if state_bytes > _LARGE_BYTES else 0
    affordable = max(min(steps / 10, steps_per_epoch), 4 * val_batches, hidden, 5)
    return math.ceil(min(affordable, steps / 4, Reporting.eval_interval))


def kept(saved: Sequence[int], curve: LossCurve, reporting: Reporting) -> set[int]:
    """Which of the `saved` steps, in order, stay: the newest ones, the best, and one from before a divergence."""
    # One that was saved only for being the best takes no other's place, and goes when a better one has come.
    lows, interval = set(curve.lows), reporting.save_interval
    regular = [step for step in saved if step == saved[-1] or step not in lows or not interval or step % interval == 0]
    count = reporting.keep_checkpoints + (not curve.finite)  # Nor do weights that give no finite loss.
    best = curve.best_of(saved)
    good = best if best and curve.last_good([best]) else curve.last_good(saved)
    return {*regular[-count:], *filter(None, (best, good))}


def disk_plan(run: Path, each: int, reporting: Reporting, steps: range, *, validates: bool) -> Iterator[str]:
    """What checkpoints of `each` bytes take at the most while these `steps` are done, and a warning if it is short."""
    intervals = {reporting.save_interval, reporting.eval_interval * validates} if reporting.save_interval else set()
    saves = 1 + sum((steps.stop - 1) // n - steps.start // n for n in intervals if n)
    present = sum(1 for _ in (run / CHECKPOINTS).glob("step_*[0-9]"))
    count = min(present + saves, reporting.keep_checkpoints + validates + 1)  # The last is the one being written.
    free, needed = shutil.disk_usage(run).free, max(count - present, 1) * each
    total = f"{count} x {spelt_size(each)} = {spelt_size(count * each)}"
    yield f"Disk for checkpoints: up to {total}, and {spelt_size(free)} is free"
    if needed > free:
        yield (
            f"warning: the checkpoints need {spelt_size(needed - free)} more than is free, and the run will stop when "
            "the disk is full; make room, lower `keep_checkpoints`, or give an `out` on another disk"
        )
