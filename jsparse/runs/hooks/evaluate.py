"""Measuring the loss and the task's metrics on data that the run does not train on, and stopping early."""

from jsparse.data.mixing import measure_sources
from jsparse.runs.loop import Hook, Loop


class Evaluate(Hook):
    def __init__(self, loop: Loop) -> None:
        is_needed = loop.job.validation is not None or loop.job.other is not None
        self.interval = loop.config.reporting.eval_interval if is_needed else 0

    def on_start(self, loop: Loop) -> None:
        if loop.config.reporting.eval_at_start or loop.config.reporting.other_data:
            self._measure(loop)

    def on_step(self, loop: Loop) -> None:
        if loop.is_due(self.interval):
            self._measure(loop)

    def _measure(self, loop: Loop) -> None:
        job, weights = loop.job, loop.state.weights
        with loop.untimed():
            if job.validation is not None:
                means = measure_sources(lambda rows: loop.trainer.measure(weights, rows), job.validation, job.sources)
                loop.measurements |= {f"val_{name}": mean for name, mean in means.items()}
            if job.other is not None:
                loop.measurements["other_loss"] = loop.trainer.evaluate(weights, job.other)


class StopEarly(Hook):
    def on_step(self, loop: Loop) -> None:
        if loop.paused and loop.is_out_of_patience():
            loop.finished = True
