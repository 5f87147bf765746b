"""Measuring the loss on data that the run does not train on, and stopping early when it no longer falls."""

from jsparse.runs.loop import Hook, Loop


class Evaluate(Hook):
    def __init__(self, loop: Loop) -> None:
        sets = {"val_loss": loop.job.validation, "other_loss": loop.job.other}
        self.sets = {name: examples for name, examples in sets.items() if examples is not None}
        self.interval = loop.config.reporting.eval_interval if self.sets else 0

    def on_start(self, loop: Loop) -> None:
        if loop.config.reporting.eval_at_start or loop.config.reporting.other_data:
            self._measure(loop)

    def on_step(self, loop: Loop) -> None:
        if loop.is_due(self.interval):
            self._measure(loop)

    def _measure(self, loop: Loop) -> None:
        with loop.untimed():
            for name, examples in self.sets.items():
                loop.measurements[name] = loop.trainer.evaluate(loop.state.weights, examples)


class StopEarly(Hook):
    def on_step(self, loop: Loop) -> None:
        if loop.paused and loop.is_out_of_patience():
            loop.finished = True
