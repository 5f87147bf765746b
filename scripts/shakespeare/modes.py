"""The Shakespeare experiment: one model and one stream of batches, trained in each backward mode."""

import time
from typing import Any, NamedTuple

from jsparse.data.batches import TextRows, random_rows
from jsparse.runs.history import Activity, metrics_row
from jsparse.runs.progress import Progress
from jsparse.training.loop import StepRecord, advance
from jsparse.training.trainer import Trainer
from scripts.shakespeare.corpus import Corpus


class Outcome(NamedTuple):
    seconds: float
    timed_steps: int
    val_loss: float
    rows: list[dict[str, Any]]
    activity: Activity

    @property
    def step_ms(self) -> float:
        return 1e3 * self.seconds / self.timed_steps


def run_mode(name: str, trainer: Trainer, corpus: Corpus, *, seed: int, timed_from: int) -> Outcome:
    """Train from scratch with a compiled `trainer`, timing from step `timed_from`, and score the validation split."""
    steps, block_size = trainer.steps, trainer.task.tokens_in_row
    source = random_rows(corpus.train, block_size, trainer.batch_size, seed)
    state = trainer.init(seed)
    rows: list[dict[str, Any]] = []
    activity = Activity(steps, trainer.method.n_chunks)

    with Progress(name, 0, steps) as progress:

        def on_step(record: StepRecord) -> None:
            rows.append(metrics_row(record))
            activity.add(record)
            progress.update(record)
            if record.skipped:
                progress.log(f"step {record.step} was skipped: its loss or gradient is not finite")

        state = advance(trainer, state, source, timed_from, on_step)
        start = time.perf_counter()
        state = advance(trainer, state, source, steps, on_step)
        seconds = time.perf_counter() - start
    rows[-1]["val_loss"] = val_loss = trainer.evaluate(state.weights, TextRows(corpus.validation, block_size))
    return Outcome(seconds, steps - timed_from, val_loss, rows, activity)
