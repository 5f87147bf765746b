"""How often a run saves, which checkpoints stay, and how much disk they take."""

import math
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from jsparse.config.run import Reporting
from jsparse.printable import format_size
from jsparse.store.folder import CHECKPOINTS
from jsparse.store.metrics import LossCurve

_LARGE_BYTES = 2**30
# A step's time and a checkpoint's both grow with the model, so a number of tokens hides a write at any size.
_TOKENS_TO_HIDE_A_WRITE = 2**20
_TOKENS_OF_A_SHORT_RUN = 2**23


def tuning_interval(steps: int, steps_per_epoch: int, val_batches: int, step_tokens: int, state_bytes: int) -> int:
    """Return the steps between saves and evaluations: a tenth of the run or an epoch, or more if they cost much."""
    hidden = _TOKENS_TO_HIDE_A_WRITE / step_tokens if state_bytes > _LARGE_BYTES else 0
    affordable = max(min(steps / 10, steps_per_epoch), 4 * val_batches, hidden, 5)
    # A model seldom overfits in its first epoch, so there a large one may be saved as seldom as once.
    saves = max(steps // affordable, 1 if hidden and steps <= steps_per_epoch else 4)
    longest = steps / saves if hidden else min(affordable, steps / saves)
    return math.ceil(min(longest, Reporting.eval_interval))


def checkpoints_to_keep(run_tokens: int, state_bytes: int) -> int:
    """Return how many of the newest checkpoints stay. Large spare ones are not worth their disk in a short run."""
    return 1 if state_bytes > _LARGE_BYTES and run_tokens <= _TOKENS_OF_A_SHORT_RUN else Reporting.keep_checkpoints


def kept(saved: Sequence[int], curve: LossCurve, reporting: Reporting) -> set[int]:
    """Return the `saved` steps that stay: the newest ones, the best, and one from before a divergence.

    So do those whose rows of `metrics.jsonl` are lost, since any of them may be the best.
    """
    # One that was saved only for being the best takes no other's place, and goes when a better one has come.
    lows, interval = set(curve.lows), reporting.save_interval
    regular = [step for step in saved if step == saved[-1] or step not in lows or not interval or step % interval == 0]
    count = reporting.keep_checkpoints + (0 if curve.finite else 1)  # Nor do weights that give no finite loss.
    best = curve.best_of(saved)
    good = best if best and curve.last_good([best]) else curve.last_good(saved)
    unknown = [step for step in saved if not curve.covers(step)]
    return {*regular[-count:], *filter(None, (best, good)), *unknown}


def disk_plan(run: Path, each: int, reporting: Reporting, steps: range, *, validates: bool) -> Iterator[str]:
    """Say how much disk checkpoints of `each` bytes take during `steps` at most, and refuse one that is too small."""
    intervals = {reporting.save_interval}
    if reporting.save_interval and validates:  # A new best is saved too.
        intervals.add(reporting.eval_interval)
    # The last step is saved once, though an interval may end there too.
    saves = 1 + sum((steps.stop - 2) // n - steps.start // n for n in intervals if n)
    present = sum(1 for _ in (run / CHECKPOINTS).glob("step_*[0-9]"))
    beside = 2 if validates else 1  # The best checkpoint, and the one that is being written.
    count = min(present + saves, reporting.keep_checkpoints + beside)
    free, needed = shutil.disk_usage(run).free, max(count - present, 1) * each
    total = f"{count} x {format_size(each)} = {format_size(count * each)}"
    if 0 < free < needed:  # A mounted bucket may report no size at all.
        room = free // each
        keep, advice = present + room - beside, "make room"
        if room and keep >= 1:
            advice = f"give `keep_checkpoints` {keep}, make room"
        elif room:
            advice = "save only at the end with `save_interval` 0, make room"
        raise ValueError(
            f"the checkpoints take up to {total}, which is {format_size(needed - free)} more than the disk has "
            f"free; {advice}, or give an `out` on another disk"
        )
    yield f"Disk for checkpoints: up to {total}, and {format_size(free)} is free"
