"""A callback that sends a run's rows to Weights & Biases."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jsparse.atomic import atomic_write
from jsparse.config.run import RunConfig
from jsparse.config.settings import Settings, flatten
from jsparse.data.hub import is_hub_name
from jsparse.store.folder import WANDB
from jsparse.store.metrics import Row

# Left to itself, wandb also sends the console, whose samples can repeat the data, and all about the machine.
_SEND_NOTHING_ELSE: dict[str, Any] = {
    "console": "off",
    "host": "jsparse",
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}
_PATHS = "data", "val_data", "other_data", "init_from", "base", "tokenizer", "chat_template"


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
            config=_without_folders(flatten(config)),
            settings=wandb.Settings(**_SEND_NOTHING_ELSE),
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


def _without_folders(settings: Settings) -> Settings:
    """`settings` with only the last part of each local path."""

    def shortened(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(shortened, value))
        if value is None or value.startswith("hf://") or (is_hub_name(value) and not Path(value).parent.is_dir()):
            return value
        return Path(value).name

    return {name: shortened(value) if name in _PATHS else value for name, value in settings.items()}
