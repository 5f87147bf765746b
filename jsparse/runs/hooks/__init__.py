"""What a run does between its steps."""

from collections.abc import Callable
from pathlib import Path

from jsparse.parallel import hosts
from jsparse.runs.hooks.answers import ScoreAnswers
from jsparse.runs.hooks.divergence import WatchDivergence
from jsparse.runs.hooks.evaluate import Evaluate, StopEarly
from jsparse.runs.hooks.export import Export
from jsparse.runs.hooks.log import Callback, LogMetrics, MetricsFile
from jsparse.runs.hooks.plot import Plot
from jsparse.runs.hooks.sample import Sample
from jsparse.runs.hooks.save import Save
from jsparse.runs.hooks.trackers import TensorBoard, wandb_callback
from jsparse.runs.loop import Hook, Loop
from jsparse.store.metrics import Row


def hooks_for(loop: Loop, callback: Callable[[Row], object] | None, export_to: Path | None = None) -> list[Hook]:
    """Return a run's hooks in the order of their calls. Only the first process gets those that write or send."""
    reporting = loop.config.reporting
    writers: list[Hook] = []
    at_the_end: list[Hook] = [] if export_to is None else [Export(export_to)]
    if hosts.is_first():
        writers.append(MetricsFile(loop))
        at_the_end.append(Plot())
        if reporting.tensorboard:
            writers.append(TensorBoard(loop))
        if reporting.wandb and not loop.finished:
            writers.append(Callback(wandb_callback(loop)))
        if callback is not None:
            writers.append(Callback(callback))
    save = Save(loop, at_the_end)
    measuring = [Evaluate(loop), ScoreAnswers()]
    return [*measuring, LogMetrics(loop), Sample(loop), WatchDivergence(loop), StopEarly(), save, *writers]
