"""Saving checkpoints: at each interval, at each new lowest validation loss, and at the end."""

import copy
import functools
import time
from collections.abc import Sequence

from jsparse.runs.loop import Hook, Loop, as_first_process
from jsparse.store.retention import kept
from jsparse.store.saver import Kept


class Save(Hook):
    """A thread writes each checkpoint while training goes on. The end reports how much time that cost.

    The hooks in `meanwhile` hear only of the end, while the last checkpoint is being written.
    """

    def __init__(self, loop: Loop, meanwhile: Sequence[Hook] = ()) -> None:
        self.interval, self.meanwhile = loop.config.reporting.save_interval, meanwhile

    def on_step(self, loop: Loop) -> None:
        loop.saver.check()
        if loop.step == loop.start + 1:
            self.first_step_ended = loop.clock()
        if not (loop.paused and self.interval) or loop.is_over:
            return
        is_best = as_first_process(loop.step == loop.curve.best_step)
        if is_best or (loop.is_due(self.interval) and not loop.history.skipped_in_a_row):
            self._save(loop)

    def on_end(self, loop: Loop) -> None:
        ended, began, waited = loop.clock(), time.perf_counter(), loop.saver.waited
        if loop.step == loop.start:
            loop.checkpoints.prune(_kept_now(loop))  # A kill may have come just after the last save.
        elif not loop.abandoned:
            self._save(loop, last=True)
        for hook in self.meanwhile:
            hook.on_end(loop)
        loop.saver.wait()
        timed_steps = loop.step - loop.start - 1
        if timed_steps > 0 and not loop.abandoned:
            step_ms = 1e3 * (ended - self.first_step_ended) / timed_steps
            loop.log(
                f"{step_ms:.2f} ms a step over {timed_steps:,} steps, with logging and saving; "
                f"saves held training up for {waited:.1f} s, and "
                f"the last checkpoint then took {loop.saver.ended - began:.1f} s"
            )

    def _save(self, loop: Loop, *, last: bool = False) -> None:
        loop.state = loop.saver.save(loop.step, loop.state, loop.history.arrays(), _kept_now(loop), last=last)


def _kept_now(loop: Loop) -> Kept:
    """Return the choice of checkpoints to keep. It has a copy of the losses, since the loop goes on during a save."""
    return functools.partial(kept, curve=copy.deepcopy(loop.curve), reporting=loop.config.reporting)
