"""The rows of a run's metrics: making them, showing them, and handing them on."""

import math
from collections.abc import Callable

from jsparse.parallel import hosts
from jsparse.runs.history import first_row, metrics_row
from jsparse.runs.loop import Hook, Loop
from jsparse.runs.progress import Progress
from jsparse.store.measurements import format_measurement, in_order, measurement_name
from jsparse.store.metrics import Row, format_loss, metrics_log


class LogMetrics(Hook):
    """Makes the rows and shows the progress. Every step that is printed also has a row."""

    def __init__(self, loop: Loop) -> None:
        progress = Progress("train", loop.start, loop.trainer.steps, loop.log, quiet=loop.quiet)
        self.progress = loop.resources.enter_context(progress)

    def on_start(self, loop: Loop) -> None:
        if loop.measurements:
            self._show_measurements(loop)
            loop.add_row(first_row(**loop.measurements))

    def on_step(self, loop: Loop) -> None:
        record, interval = loop.record, loop.config.reporting.log_interval
        epoch, steps_into_epoch = divmod(loop.step, loop.job.steps_per_epoch)
        # The loss falls fastest at first, so steps 1, 2, 4 and so on lead up to the first interval.
        is_early = loop.step < interval and loop.step.bit_count() == 1
        has_news = record.skipped or steps_into_epoch == 0 or bool(loop.measurements)
        has_row = is_early or has_news or loop.is_due(interval)
        self.progress.update(record, may_print=has_row)
        if not has_row:
            return
        more = {"tokens_per_second": loop.speed.reading()}
        if record.skipped:
            more["skipped"] = loop.history.skipped_in_all
            loop.log(f"step {loop.step} was skipped: its loss or gradient is not finite")
        if loop.trainer.method.will_shrink(loop.step):
            more["pruning"] = 1
        if loop.measurements:
            self._show_measurements(loop)
        if steps_into_epoch == 0:
            more |= {"epoch": epoch, "epoch_loss": loop.history.epoch_loss}
            loop.log(f"epoch {epoch}  mean loss {format_loss(loop.history.epoch_loss)}")
        if not loop.knows_learning_rate:
            record = record._replace(lr=math.nan)
        loop.add_row(metrics_row(record, **more, **loop.measurements))

    def _show_measurements(self, loop: Loop) -> None:
        measured = [(name, loop.measurements[name]) for name in in_order(loop.measurements)]
        shown = [f"{measurement_name(name)} {format_measurement(name, value)}" for name, value in measured]
        loop.log("  ".join([f"step {loop.step}", *shown]))


class MetricsFile(Hook):
    """Writes `metrics.jsonl`. It first drops the rows of the steps that a resumed run takes again."""

    def __init__(self, loop: Loop) -> None:
        self.write = loop.resources.enter_context(metrics_log(loop.out, loop.start))

    def on_row(self, loop: Loop, row: Row) -> None:
        loop.check_folder()
        self.write(row)


class Callback(Hook):
    """Calls a function with each row. If the function raises, the run is saved and then stops with that error."""

    def __init__(self, function: Callable[[Row], object]) -> None:
        self.function = function

    def on_row(self, loop: Loop, row: Row) -> None:
        if loop.error is not None:
            return
        try:
            self.function(row)
        except Exception as error:
            if hosts.is_distributed():  # The other processes would not join in a save.
                raise
            loop.error = error
