"""The training loop. It only takes steps, and everything that happens between them is a hook."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jsparse.config.run import RunConfig
from jsparse.parallel import hosts
from jsparse.printable import Log
from jsparse.runs.history import History, Speed
from jsparse.store.checkpoints import Checkpoints
from jsparse.store.metrics import LossCurve, Row, read_rows
from jsparse.store.saver import Saver
from jsparse.training.loop import StepRecord, advance
from jsparse.training.state import TrainState
from jsparse.training.trainer import Trainer

if TYPE_CHECKING:
    from jsparse.runs.jobs import Job


class Hook:
    """Something to do between steps. A subclass overrides what it needs, and `hooks_for` lists it."""

    interval = 0
    """The loop pauses at each multiple of this step count, unless it is 0. It must be the same in every process."""

    def on_start(self, loop: "Loop") -> None:
        """Act before the first step of a new run. A resumed run does not call this."""

    def on_step(self, loop: "Loop") -> None:
        """Act on the step `loop.record`. Unless `loop.paused`, the device is already a few steps further."""

    def on_row(self, loop: "Loop", row: Row) -> None:
        """Act on a new row of the metrics."""

    def on_end(self, loop: "Loop") -> None:
        """Act when no more steps follow, because the run has finished or was stopped."""


class AbandonRun(Exception):
    """A hook raises this in `on_step` to end the loop at once. The training state is then lost."""


@dataclasses.dataclass
class Loop:
    """A run in progress, as its hooks see it. It needs a `saver` and a `state` before it can `run`."""

    job: "Job"
    trainer: Trainer
    out: Path
    check_folder: Callable[[], None]
    """Raises if `out` has been moved or replaced. It is called before every write."""
    log: Log
    quiet: bool
    """Whether this process shows nothing."""
    start: int
    """The steps that were done before this process began."""
    knows_learning_rate: bool = True

    def __post_init__(self) -> None:
        self.checkpoints = Checkpoints(self.out, self.check_folder)
        self.history = History(self.trainer.steps, self.job.steps_per_epoch, self.trainer.method.n_chunks)
        self.curve = LossCurve(row for row in read_rows(self.out) if self.start and row["step"] <= self.start)
        self.step, self.paused, self.abandoned = self.start, True, False
        self.finished = self.start == self.trainer.steps or self.is_out_of_patience()
        """Whether the run needs no more steps. A hook may set this while the loop is paused."""
        self.saver: Saver
        self.state: TrainState
        """It may be used only while the loop is `paused`, since the next step takes over its buffers."""
        self.record: StepRecord
        self.measurements: dict[str, float] = {}
        """Numbers for this step's row of the metrics. The hooks that come before `LogMetrics` may add some."""
        self.error: Exception | None = None
        """A hook sets this to stop the run. The error is raised once the run is saved."""
        self.signals = hosts.StopRequest()
        self.resources = contextlib.ExitStack()
        """Hooks leave here whatever must be closed after the run."""
        self._untimed_seconds = 0.0

    @property
    def config(self) -> RunConfig:
        return self.job.record.config

    @property
    def is_over(self) -> bool:
        return self.finished or self.signals.agreed or self.error is not None

    def is_due(self, interval: int) -> bool:
        """Return whether this step is a multiple of `interval`, or the last one."""
        return self.step == self.trainer.steps or (interval > 0 and self.step % interval == 0)

    def is_out_of_patience(self) -> bool:
        patience = self.config.reporting.patience
        return patience is not None and as_first_process(self.curve.evaluations_since_best >= patience)

    def run(self, hooks: Sequence[Hook]) -> None:
        """Train until the run is over. The `hooks` are called in their order."""
        self._hooks = hooks
        if self.start == 0:
            for hook in hooks:
                hook.on_start(self)
        self.speed = Speed(self.clock)
        try:
            while not self.is_over:
                self._train_until(self._next_pause())
        except AbandonRun:
            self.abandoned = True
        for hook in hooks:
            hook.on_end(self)

    def add_row(self, row: Row) -> None:
        self.curve.add(row)
        for hook in self._hooks:
            hook.on_row(self, row)

    def clock(self) -> float:
        """Return seconds that leave out all that was `untimed`."""
        return time.perf_counter() - self._untimed_seconds

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        """Keep some work out of the training speed."""
        began = time.perf_counter()
        yield
        self._untimed_seconds += time.perf_counter() - began

    def _next_pause(self) -> int:
        if self.step == self.start:  # The first step loads the program, so it is timed apart from the others.
            return self.step + 1
        multiples = ((self.step // hook.interval + 1) * hook.interval for hook in self._hooks if hook.interval)
        return min([self.trainer.steps, *multiples])

    def _train_until(self, pause: int) -> None:
        def hear(record: StepRecord) -> None:
            self.record, self.step, self.measurements = record, record.step, {}
            self.history.add(record)
            self.speed.add(record)
            if record.step < pause:
                self._call_on_step()

        def interrupted(step: int) -> bool:
            return self.signals.poll() or self.error is not None

        self.paused = False
        self.speed.expect(self.trainer.calls(self.step, pause))
        self.state = advance(self.trainer, self.state, self.job.source, pause, hear, interrupted)
        self.paused, self.finished = True, self.step == self.trainer.steps
        if self.step == pause:
            self._call_on_step()

    def _call_on_step(self) -> None:
        for hook in self._hooks:
            hook.on_step(self)


def as_first_process(decision: bool) -> bool:
    """Return the first process's decision. After a resume, another may have read an older `metrics.jsonl`."""
    return bool(hosts.gather(decision)[0])
