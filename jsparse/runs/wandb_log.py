"""A callback that sends a run's rows to Weights & Biases."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from jsparse.atomic import atomic_write
from jsparse.config.run import RunConfig
from jsparse.config.settings import flatten
from jsparse.runs.folder import WANDB
from jsparse.runs.metrics_log import Row


def check_wandb() -> None:
    if importlib.util.find_spec("wandb") is None:
        raise ValueError("`wandb` needs that package; install jsparse with its wandb extra")


@contextlib.contextmanager
def wandb_callback(out: Path, config: RunConfig, *, resumed: bool) -> Iterator[Callable[[Row], None]]:
    """A resumed run goes on under its id. The step is a metric, since those after a checkpoint are taken again."""
    import wandb

    id_file = out / WANDB / "jsparse_run_id"
    earlier = id_file.read_text() if resumed and id_file.is_file() else None
    try:
        run = wandb.init(
            dir=out.resolve(),
            project=os.environ.get("WANDB_PROJECT", "jsparse"),
            name=os.environ.get("WANDB_NAME", out.resolve().name),
            config=flatten(config),
            id=earlier,
            resume="allow" if earlier else None,
            reinit="create_new",  # The caller may have a run of their own.
        )
    except wandb.Error as error:
        raise ValueError(f"`wandb` could not start ({error}); run wandb login, or set WANDB_MODE=offline") from None
    with run:
        with atomic_write(id_file) as file:
            file.write(run.id.encode())
        run.define_metric("*", step_metric="step")
        yield lambda row: run.log({name: value for name, value in row.items() if value is not None})
