"""Noticing that a run has diverged."""

from jsparse.runs.loop import AbandonRun, Hook, Loop, as_first_process
from jsparse.runs.summary import LOWER_LEARNING_RATE
from jsparse.store.metrics import Row, format_loss

MAX_SKIPPED_IN_A_ROW = 10


class WatchDivergence(Hook):
    """Warns when the loss explodes, and abandons a run whose steps are no longer finite."""

    def __init__(self, loop: Loop) -> None:
        self.was_diverging = loop.curve.diverged

    def on_step(self, loop: Loop) -> None:
        if loop.history.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise AbandonRun

    def on_row(self, loop: Loop, row: Row) -> None:
        curve, best = loop.curve, loop.curve.best_step
        if curve.diverged and not self.was_diverging:
            how = f"far above the {format_loss(curve.first)} that it began with" if curve.finite else "not finite"
            if best is not None and not curve.is_broken(best):
                how += f"; the best step so far is {best}"
            warning = f"warning: the run is diverging: since step {curve.bad_from} its loss is {how}"
            loop.log(f"{warning}; {LOWER_LEARNING_RATE}")
        self.was_diverging = curve.diverged


def check_finite(loop: Loop) -> None:
    """Raise if the loop was abandoned, or has finished with weights that give no finite loss."""
    if loop.abandoned:
        raise _diverged(loop, f"{MAX_SKIPPED_IN_A_ROW} steps in a row, up to step {loop.step}, were not finite")
    if loop.finished and not as_first_process(loop.curve.finite):
        raise _diverged(loop, f"its loss or gradient is not finite at step {loop.step}, where it ends")


def check_recovered(loop: Loop) -> None:
    """Raise if the loop has finished with a loss that had exploded and never came back."""
    if loop.finished and as_first_process(loop.curve.is_broken(loop.step)):
        raise _diverged(loop, f"its loss is far above the first at step {loop.step}, where it ends")


def _diverged(loop: Loop, cause: str) -> ValueError:
    advice = loop.curve.advice(loop.step, loop.checkpoints.steps())
    return ValueError("; ".join(filter(None, [f"the run has diverged: {cause}", LOWER_LEARNING_RATE, advice])))
