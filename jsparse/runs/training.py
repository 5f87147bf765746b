"""A run from its settings to its last checkpoint: the one loop, in segments between evaluations and saves."""

import contextlib
import copy
import functools
import math
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from jsparse.config.settings import updated
from jsparse.parallel import hosts
from jsparse.printable import Log
from jsparse.runs.history import History, Speed, first_row, metrics_row
from jsparse.runs.jobs import Job, OwnModel, custom_job, language_job
from jsparse.runs.learning_rate import find_rate
from jsparse.runs.planning import planned
from jsparse.runs.plots import plot_activity, plot_losses
from jsparse.runs.progress import Progress, waiting
from jsparse.runs.result import Interrupted, Run
from jsparse.runs.settings import Request
from jsparse.runs.summary import LOSSES, LOWER_RATE, before_and_after, diverging, ending, notes
from jsparse.runs.wandb_log import check_wandb, wandb_callback
from jsparse.store import folder as run_folder
from jsparse.store.bases import write_base
from jsparse.store.checkpoints import Checkpoints
from jsparse.store.folder import own_folder_check
from jsparse.store.metrics import LossCurve, Row, check_tensorboard, format_loss, metrics_log, read_rows
from jsparse.store.retention import disk_plan, kept
from jsparse.store.saver import Kept, Saver, checkpoint_bytes
from jsparse.store.sources import finding_base
from jsparse.training.loop import StepRecord, advance
from jsparse.training.memory import check_memory
from jsparse.training.state import TrainState
from jsparse.training.trainer import Trainer
from jsparse.training.trial_step import TrialStep

MAX_SKIPPED_IN_A_ROW = 10


class _NotFinite(Exception):
    """Ends the loop from within a step's report."""


class Listeners(NamedTuple):
    log: Log | None
    """`None` shows nothing, not even progress."""
    callback: Callable[[Row], object] | None


def train(request: Request, own: OwnModel | None, listeners: Listeners) -> Run:
    """Train into the request's folder. With several processes all call this, and only the first writes logs."""
    config, out, objects = request.config, request.out, (*request.objects, *["model"] * (own is not None))
    log: Log = listeners.log if listeners.log and hosts.is_first() else lambda text: None
    if config.reporting.tensorboard:
        check_tensorboard()
    if config.reporting.wandb:
        check_wandb()
    with run_folder.claimed(out, resume=request.resume) if hosts.is_first() else contextlib.nullcontext():
        check_own = own_folder_check(out) if hosts.is_first() else lambda: None
        saved = run_folder.read_record(out) if request.resume and run_folder.is_run(out) else None
        if saved is not None:
            run_folder.check_settings(out, config, objects, saved)
        quiet = listeners.log is None or not hosts.is_first()
        job = language_job(request, saved, log, quiet=quiet) if own is None else custom_job(request, saved, own)
        config, trainer = planned(job, request, log, quiet=quiet)
        job = job._replace(record=job.record._replace(config=config, objects=objects))
        _Run(job, trainer, request, log, listeners.callback, check_own, quiet=quiet).train()
    hosts.gather(0)
    return Run(out, read_rows(out))


class _Run:
    def __init__(
        self,
        job: Job,
        trainer: Trainer,
        request: Request,
        log: Log,
        callback: Callable[[Row], object] | None,
        check_own: Callable[[], None],
        *,
        quiet: bool,
    ) -> None:
        self.job, self.trainer, self.out, self.log, self.quiet = job, trainer, request.out, log, quiet
        self.source = request.source
        self.callbacks = [] if callback is None else [callback]
        self.config, self.reporting, self.steps = job.record.config, job.record.config.reporting, trainer.steps
        # A finished optax rule has a rate of its own.
        self.has_rate = callable(request.objects.get("optimizer", callable))
        self.history = History(self.steps, job.steps_per_epoch, trainer.method.n_chunks)
        self.check_own = check_own
        """Raises if the folder has been moved or replaced. It is called before every write."""
        self.checkpoints, self.stop = Checkpoints(self.out, check_own), hosts.StopRequest()
        self.evaluating = 0.0
        self.raised: list[Exception] = []
        """By the callback."""
        self.write: Callable[[Row], None] | None = None

    def train(self) -> None:
        self.check_own()
        start = hosts.gather((self.checkpoints.newest(self.log) or 0) if hosts.is_first() else 0)[0]
        self.curve = LossCurve(row for row in read_rows(self.out) if start and row["step"] <= start)
        self.ended = start == self.steps or self._out_of_patience()
        self.log(self._summary)
        for note in notes(self.config, self.trainer.method, self.steps):
            self.log(f"note: {note}")
        if start and not self.curve.covers(start):
            self.log(
                f"warning: {run_folder.METRICS} has lost its rows up to step {start:,}, so those checkpoints all stay"
            )
        self.log(check_memory(self.trainer))
        if hosts.is_first() and not self.ended:
            each, validates = checkpoint_bytes(self.trainer), self.job.validation is not None
            for line in disk_plan(self.out, each, self.reporting, range(start, self.steps + 1), validates=validates):
                self.log(line)
        with finding_base(None if start else self.source) as base:
            state = self._first_state(start)
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.closing(self.saver))
            stack.enter_context(self.stop.listening())
            if hosts.is_first():
                self.checkpoints.clear_after(start)
                run_folder.write_record(self.out, self.job.record, self.job.tokenizer)
                if not start:
                    write_base(self.out, base.result())
                self.write = stack.enter_context(metrics_log(self.out, start, tensorboard=self.reporting.tensorboard))
                if self.reporting.wandb and not self.ended:
                    self.callbacks.insert(
                        0, stack.enter_context(wandb_callback(self.out, self.config, resumed=start > 0))
                    )
            hosts.gather(0)  # No process may save before the folder is cleared.
            self.progress = stack.enter_context(Progress("train", start, self.steps, self.log, quiet=self.quiet))
            try:
                if self.ended:
                    self.checkpoints.prune(self._kept())  # A kill may have come just after the last save.
                else:
                    state = self._loop(state, start)
            except KeyboardInterrupt:  # A second Ctrl-C does not wait for a checkpoint.
                raise Interrupted(signal.SIGINT, None) from None
            except _NotFinite:
                self.saver.wait()
                cause = f"{MAX_SKIPPED_IN_A_ROW} steps in a row, up to step {self.latest.step}, were not finite"
                raise self._diverged(cause, self.latest.step) from None
            except BaseException:
                if not hosts.is_distributed():  # Else the save may be waiting for a process that has died.
                    self.saver.wait()
                raise
            step = int(state.step)
            if self.ended and not _as_first(self.curve.finite):
                raise self._diverged(f"its loss or gradient is not finite at step {step}, where it ends", step)
            best = hosts.gather((self.ended and self.curve.best_of(self.checkpoints.steps())) or step)[0]
            if self.job.receive is not None:
                if best != step:
                    del state  # The device need not hold two states.
                    state = self._restored(best)
                self.job.receive(state.params)
            if self.ended and _as_first(self.curve.is_broken(step)):
                raise self._diverged(f"its loss is far above the first at step {step}, where it ends", step)
            self._plot()
        if self.raised:
            raise self.raised.pop()
        if not self.ended:
            raise Interrupted(self.stop.signal or signal.SIGTERM, step)
        for line in before_and_after(read_rows(self.out), best) if hosts.is_first() else ():
            self.log(line)
        for line in ending(self.curve, step, self.steps, best):
            self.log(line)

    def _first_state(self, start: int) -> TrainState:
        weights, trainer = None if start else self.job.first_weights(), self.trainer
        if not self.ended:
            self.log(f"Resuming after step {start:,}; compiling" if start else "Compiling")
        else:
            self.log(f"{self.out} has finished{' all its steps' * (start == self.steps)}")
        steps, total = range(0) if self.ended else trainer.first_steps(start), len(trainer.model_info.shapes)
        with waiting("Tracing", quiet=self.quiet) as show:
            trainer.begin_compiling(steps, evaluation=self.job.evaluates and not self.ended)
            show("Loading")
            self.saver = Saver(self.trainer, self.checkpoints)
            if start:
                state = self._restored(start)
            else:  # The bar's last part is the wait for the compiler.
                seed = self.config.init.seed
                state = self.trainer.init(seed, weights, lambda done: show("Loading", completed=done, total=total + 1))
            trial = None if self.job.rate_search is None else TrialStep(trainer, state)
            show("Compiling")
            trainer.compile(steps)
        return state if trial is None else self._with_found_rate(trial, state)

    def _with_found_rate(self, trial: TrialStep, state: TrainState) -> TrainState:
        assert self.job.rate_search is not None
        state, rate = find_rate(self.trainer, trial, state, self.job.rate_search)
        self.log(f"`learning_rate` is {rate:g} of each matrix's size, as found from a trial step on this model")
        self.config = updated(self.config, {"learning_rate": rate})
        self.job = self.job._replace(record=self.job.record._replace(config=self.config))
        return state

    def _restored(self, start: int) -> TrainState:
        arrays = self.history.arrays()
        try:
            state, stored = self.saver.restore(start, arrays)
        except ValueError:
            if not self.config.dataset.allow_changed_data:
                raise
            # Other data makes another number of steps, and the plot of active chunks then begins anew.
            state, stored = self.saver.restore(start, {n: a for n, a in arrays.items() if n != "history.activity"})
        self.history.restore(arrays | stored)
        return state

    def _loop(self, state: TrainState, start: int) -> TrainState:
        reporting, step = self.reporting, start
        if not start and (reporting.eval_at_start or reporting.other_data) and self.job.evaluates:
            self._emit(first_row(**self._evaluate(state, 0)))
        if not start and reporting.eval_at_start:
            self._sample(state)
        self.speed = Speed(self._clock)
        while True:
            # The first step loads the program, so it is a segment of its own, before the clock starts.
            intervals = [1] if step == start else filter(None, (reporting.eval_interval, reporting.save_interval))
            until = min([self.steps, *((step // interval + 1) * interval for interval in intervals)])
            self.speed.expect(self.trainer.calls(step, until))
            state = advance(self.trainer, state, self.job.source, until, self._on_step, self._stops)
            if step == start:
                began = self._clock()
            step = self.latest.step
            if self._evaluates(step):
                self._write_row(**self._evaluate(state, step))
            if self._due(step, reporting.eval_interval):
                self._sample(state)
            self.ended = step == self.steps or self._out_of_patience()
            if self.ended or self.stop.agreed or self.raised:
                break
            best = reporting.save_interval and _as_first(step == self.curve.best_step)
            if best or (self._due(step, reporting.save_interval) and not self.history.skipped_in_a_row):
                state = self._save(state)
        ended, waited = self._clock(), self.saver.waited
        state = self._save(state)
        self.saver.wait()
        # Compilation, the first step and evaluation are left out, and the last save is the one that no step can hide.
        if timed := step - start - 1:
            self.progress.log(
                f"{1e3 * (ended - began) / timed:.2f} ms a step over {timed:,} steps, with logging and saving; "
                f"saves held training up for {waited:.1f} s, and "
                f"the last checkpoint then took {self._clock() - ended:.1f} s"
            )
        return state

    def _stops(self, step: int) -> bool:
        return self.stop.poll() or bool(self.raised)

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
            raise _NotFinite

    def _out_of_patience(self) -> bool:
        patience = self.reporting.patience
        return patience is not None and _as_first(self.curve.evaluations_since_best >= patience)

    def _diverged(self, cause: str, step: int) -> ValueError:
        self._plot()
        advice = self.curve.advice(step, self.checkpoints.steps())
        return ValueError(f"the run has diverged: {cause}; {LOWER_RATE}" + (f"; {advice}" if advice else ""))

    def _write_row(self, **losses: float) -> None:
        record, more = self.latest, {"tokens_per_second": self.speed.reading()}
        if record.skipped:
            more["skipped"] = int(self.history.skipped[1])
        if self.trainer.method.will_shrink(record.step):
            more["pruning"] = 1
        if self._ends_epoch(record.step):
            more |= {"epoch": record.step // self.job.steps_per_epoch, "epoch_loss": self.history.epoch_loss}
            self.progress.log(f"epoch {more['epoch']}  mean loss {format_loss(more['epoch_loss'])}")
        self._emit(metrics_row(record if self.has_rate else record._replace(lr=math.nan), **more, **losses))

    def _emit(self, row: Row) -> None:
        known = self.curve.diverged
        self.curve.add(row)
        if self.curve.diverged and not known:
            self.progress.log(diverging(self.curve))
        if self.write is None:
            return
        self.check_own()
        self.write(row)
        for callback in () if self.raised else self.callbacks:
            try:
                callback(row)
            except Exception as error:
                if hosts.is_distributed():  # The other processes would not join in a save.
                    raise
                self.raised.append(error)

    def _evaluate(self, state: TrainState, step: int) -> dict[str, float]:
        """The losses under their names in `metrics.jsonl`."""
        began, sets = time.perf_counter(), {"val_loss": self.job.validation, "other_loss": self.job.other}
        losses = {name: self.trainer.evaluate(state.weights, rows) for name, rows in sets.items() if rows is not None}
        self.evaluating += time.perf_counter() - began
        self.progress.log("  ".join([f"step {step}", *(f"{LOSSES[n]} {format_loss(x)}" for n, x in losses.items())]))
        return losses

    def _sample(self, state: TrainState) -> None:
        if self.job.sample is not None and not self.quiet:
            began = time.perf_counter()
            self.progress.log(
                f"step {int(state.step)}  sample: {self.job.sample(self.trainer.evaluation_model, state.weights)}"
            )
            self.evaluating += time.perf_counter() - began

    def _save(self, state: TrainState) -> TrainState:
        return self.saver.save(self.latest.step, state, self.history.arrays(), self._kept())

    def _kept(self) -> Kept:
        """By the losses so far, though the loop goes on while the checkpoint is written."""
        return functools.partial(kept, curve=copy.deepcopy(self.curve), reporting=self.reporting)

    def _plot(self) -> None:
        self.check_own()
        try:
            if hosts.is_first():
                self._draw()
        except OSError as error:
            self.log(f"warning: the checkpoints are saved, but the plots could not be ({error})")

    def _draw(self) -> None:
        plot_losses({"loss": read_rows(self.out)}, self.out / run_folder.LOSS_PLOT, self._summary)
        if (layout := self.trainer.method.chunk_layout) is not None:
            policy = "your policy" if "policy" in self.job.record.objects else self.config.sparsity.policy
            shares = {policy: self.history.activity.shares}
            plot_activity(shares, layout, self.steps, self.out / run_folder.CHUNK_PLOT)

    @functools.cached_property
    def _summary(self) -> str:
        trainer, mesh = self.trainer, " x ".join(map(str, self.trainer.mesh.shape.values()))
        return (
            f"{self.job.parameters:,} parameters, {trainer.method.describe()}"
            f"{', products in fp8' if trainer.layers.format.fp8_matmul else ''}; "
            f"{self.steps:,} steps of {self.job.batches}; {mesh} {trainer.device_kind}"
        )

    def _clock(self) -> float:
        """Seconds, which stand still during an evaluation."""
        return time.perf_counter() - self.evaluating

    def _due(self, step: int, interval: int) -> bool:
        return step == self.steps or (interval > 0 and step % interval == 0)

    def _evaluates(self, step: int) -> bool:
        return self.job.evaluates and self._due(step, self.reporting.eval_interval)

    def _ends_epoch(self, step: int) -> bool:
        return step % self.job.steps_per_epoch == 0


def _as_first(decision: bool) -> bool:
    """The first process's. After a resume another may have read an older `metrics.jsonl` from the shared disk."""
    return bool(hosts.gather(decision)[0])
