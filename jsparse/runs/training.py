"""A run from its settings to its last checkpoint: the one loop, in segments between evaluations and saves."""

import contextlib
import dataclasses
import functools
import math
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

from jsparse.config.run import RunConfig
from jsparse.config.settings import updated
from jsparse.data.batches import shuffled_epochs
from jsparse.data.dataset import Dataset
from jsparse.parallel import hosts
from jsparse.runs import folder as run_folder
from jsparse.runs.base import find_base, write_base
from jsparse.runs.checkpoints import Checkpoints
from jsparse.runs.folder import RunRecord
from jsparse.runs.history import History, Speed, metrics_row
from jsparse.runs.metrics_log import Row, check_tensorboard, metrics_log, read_rows
from jsparse.runs.plots import plot_activity, plot_losses
from jsparse.runs.progress import Progress
from jsparse.runs.saver import Saver
from jsparse.runs.sources import fitted
from jsparse.runs.weights import count_weights, load_weights
from jsparse.training.loop import StepRecord, advance
from jsparse.training.memory import check_memory
from jsparse.training.plan import warm_up_note
from jsparse.training.state import TrainState
from jsparse.training.trainer import Trainer

MAX_SKIPPED_IN_A_ROW = 10

Log = Callable[[str], None]


class RunResult(NamedTuple):
    step: int
    """The step of the last checkpoint."""
    signal: int | None
    """The signal that stopped the run early."""
    timed_steps: int
    seconds: float
    """Of the timed steps, with logging and saving. Compilation, the first step and evaluation are left out."""
    last_save_seconds: float
    """The wait for the last checkpoint, which no step can hide."""


def train(config: RunConfig, out: Path, *, resume: bool, log: Log) -> RunResult:
    """Train into the folder `out`. With several processes all call this, and only the first writes logs."""
    if config.reporting.tensorboard:
        check_tensorboard()
    with run_folder.claimed(out, resume=resume) if hosts.is_first() else contextlib.nullcontext():
        saved = run_folder.read_record(out) if resume and run_folder.is_run(out) else None
        if saved is not None:
            run_folder.check_settings(out, config, saved.config)
        with Console(stderr=True, quiet=not hosts.is_first()).status("Reading") as status:
            data = run_folder.run_dataset(config, out, saved, lambda count: status.update(f"{count:,} tokens"))
        config = updated(config, {"vocab_size": data.vocab_size if saved is None else saved.config.model.vocab_size})
        if saved is None and (source := config.init.init_from) is not None:
            config = dataclasses.replace(config, model=fitted(config.model, source, data.tokenizer, config.init.base))
        record = RunRecord(config, data.fingerprint, data.tokenizer.fingerprint)
        if saved is not None:
            run_folder.check_data(out, record, saved)
        for note in data.notes:
            log(f"note: {note}")
        return _Run(record, data, out, log).train()


class _Run:
    def __init__(self, record: RunRecord, data: Dataset, out: Path, log: Log) -> None:
        self.record, self.data, self.out, self.log = record, data, out, log
        self.config = config = record.config
        self.reporting = config.reporting
        batch_size = config.length.batch_size
        self.source = shuffled_epochs(data.train, batch_size, config.init.seed)
        self.steps = steps = config.length.count_steps(self.source.steps_per_epoch)
        settings = config.model, config.sparsity, config.optimizer, config.execution
        self.trainer = Trainer(*settings, batch_size=batch_size, steps=steps, length=data.train.length)
        n_chunks = 0 if self.trainer.plan is None else self.trainer.plan.layout.n_chunks
        self.history = History(steps, self.source.steps_per_epoch, n_chunks)
        self.checkpoints, self.stop = Checkpoints(out), hosts.StopRequest()
        self.evaluating = 0.0
        self.write: Callable[[Row], None] = lambda row: None

    def train(self) -> RunResult:
        start = hosts.gather((self.checkpoints.newest(self.log) or 0) if hosts.is_first() else 0)[0]
        self.log(self._summary)
        if note := warm_up_note(self.config.sparsity, self.steps):
            self.log(f"note: {note}")
        self.log(check_memory(self.trainer))
        state = self._first_state(start)
        base = None if start else find_base(self.config)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.stop.listening())
            if hosts.is_first():
                self.checkpoints.clear_after(start)
                run_folder.write_record(self.out, self.record, self.data.tokenizer)
                if not start:
                    write_base(self.out, base)
                self.write = stack.enter_context(metrics_log(self.out, start, tensorboard=self.reporting.tensorboard))
            hosts.gather(0)  # No process may save before the folder is cleared.
            self.progress = stack.enter_context(Progress("train", start, self.steps, quiet=not hosts.is_first()))
            try:
                ending = self._loop(state, start) if start < self.steps else RunResult(start, None, 0, 0, 0)
            finally:
                if not hosts.is_distributed():  # Else the save may be waiting for a process that has died.
                    self.saver.wait()
            if hosts.is_first():
                self._plot()
        return ending

    def _first_state(self, start: int) -> TrainState:
        init, weights = self.config.init, None
        if init.init_from is not None and not start:
            weights = load_weights(init.init_from, self.config.model, self.log, init.base)
        if start < self.steps:
            self.log(f"Resuming after step {start:,}; compiling" if start else "Compiling")
        else:
            self.log(f"{self.out} has finished all its steps")
        # Past the anneal every interval runs the same programs.
        plan = self.trainer.plan
        enough = start + 1 if plan is None else max(start, plan.steady_from) + plan.interval
        evaluates = start < self.steps and self.data.validation is not None
        self.trainer.compile(range(start, min(self.steps, enough)), evaluation=evaluates)
        self.saver = Saver(self.trainer, self.checkpoints)
        if not start:
            return self.trainer.init(init.seed, weights)
        state, arrays = self.saver.restore(start, self.history.arrays())
        self.history.restore(arrays)
        return state

    def _loop(self, state: TrainState, start: int) -> RunResult:
        reporting, step = self.reporting, start
        self.speed = Speed(self._clock)
        while True:
            # The first step loads the program, so it is a segment of its own, before the clock starts.
            intervals = [1] if step == start else filter(None, (reporting.eval_interval, reporting.save_interval))
            until = min([self.steps, *((step // interval + 1) * interval for interval in intervals)])
            self.speed.expect(self.trainer.calls(step, until))
            state = advance(self.trainer, state, self.source, until, self._on_step, lambda _: self.stop.poll())
            if step == start:
                began = self._clock()
            step = self.latest.step
            if self._evaluates(step):
                self._write_row(self._evaluate(state))
            if step == self.steps or self.stop.agreed:
                break
            if self._due(step, reporting.save_interval) and not self.history.skipped_in_a_row:
                state = self._save(state)
        ended = self._clock()
        self._save(state)
        self.saver.wait()
        stopped_by = None if step == self.steps else self.stop.signal or signal.SIGTERM
        return RunResult(step, stopped_by, step - start - 1, ended - began, self._clock() - ended)

    def _on_step(self, record: StepRecord) -> None:
        self.latest = record
        self.speed.add(record)
        self.history.add(record)
        self.progress.update(record)
        self.saver.check()
        if record.skipped:
            self.progress.log(f"step {record.step} was skipped: its loss or gradient is not finite")
        logged = (
            record.step == 1 or self._due(record.step, self.reporting.log_interval) or self._ends_epoch(record.step)
        )
        if (logged or record.skipped) and not self._evaluates(record.step):
            self._write_row()
        if self.history.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise ValueError(
                f"the run has diverged: {MAX_SKIPPED_IN_A_ROW} steps in a row, up to step {record.step}, were not "
                "finite, and no checkpoint was touched since; start a new run with a lower `learning_rate`"
            )

    def _write_row(self, val_loss: float | None = None) -> None:
        record, more = self.latest, {"tokens_per_second": self.speed.reading()}
        if record.skipped:
            more["skipped"] = int(self.history.skipped[1])
        if self._ends_epoch(record.step):
            more |= {"epoch": record.step // self.source.steps_per_epoch, "epoch_loss": self.history.epoch_loss}
            self.progress.log(f"epoch {more['epoch']}  mean loss {_spelt(more['epoch_loss'])}")
        if val_loss is not None:
            more["val_loss"] = val_loss
            self.progress.log(f"step {record.step}  validation loss {_spelt(val_loss)}")
        self.write(metrics_row(record, **more))

    def _evaluate(self, state: TrainState) -> float:
        assert self.data.validation is not None
        began = time.perf_counter()
        loss = self.trainer.evaluate(state.weights, self.data.validation)
        self.evaluating += time.perf_counter() - began
        return loss

    def _save(self, state: TrainState) -> TrainState:
        # Weights that give no finite step must not push out a good checkpoint.
        keep = None if self.history.skipped_in_a_row else self.reporting.keep_checkpoints
        return self.saver.save(self.latest.step, state, self.history.arrays(), keep)

    def _plot(self) -> None:
        plot_losses({"loss": read_rows(self.out)}, self.out / run_folder.LOSS_PLOT, self._summary)
        if (plan := self.trainer.plan) is not None:
            shares = {self.config.sparsity.policy: self.history.activity.shares}
            plot_activity(shares, plan.layout, self.steps, self.out / run_folder.CHUNK_PLOT)

    @functools.cached_property
    def _summary(self) -> str:
        trainer, sparsity = self.trainer, self.config.sparsity
        weights = count_weights(self.config.model)
        share = "dense" if trainer.plan is None else f"{sparsity.active_fraction:.0%} of the {sparsity.budget} active"
        if trainer.placement.compact:
            share += ", compact state" + ("" if sparsity.train_embeddings else ", embeddings frozen")
        return (
            f"{weights:,} parameters, {share}; {self.steps:,} steps of {trainer.batch_size} x "
            f"{trainer.length} tokens ({self.data.tokenizer.name}), {self.source.steps_per_epoch:,} to "
            f"an epoch; {' x '.join(map(str, trainer.mesh.shape.values()))} {trainer.device_kind}"
        )

    def _clock(self) -> float:
        """Seconds, which stand still during an evaluation."""
        return time.perf_counter() - self.evaluating

    def _due(self, step: int, interval: int) -> bool:
        return step == self.steps or (interval > 0 and step % interval == 0)

    def _evaluates(self, step: int) -> bool:
        return self.data.validation is not None and self._due(step, self.reporting.eval_interval)

    def _ends_epoch(self, step: int) -> bool:
        return step % self.source.steps_per_epoch == 0


def _spelt(loss: float) -> str:
    return f"{loss:.4f}" if math.isfinite(loss) else "not finite"
