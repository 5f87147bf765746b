"""Sending a run's rows to Weights & Biases."""

import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jsparse.atomic import atomic_write
from jsparse.config.settings import Settings, flatten
from jsparse.data.hub import is_hub_name
from jsparse.runs.loop import Loop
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


def wandb_callback(loop: Loop) -> Callable[[Row], None]:
    """Start a run there, or go on under the earlier id, and return the function that sends a row."""
    import wandb

    out = loop.out
    id_file = out / WANDB / "jsparse_run_id"
    earlier = id_file.read_text() if loop.start and id_file.is_file() else None
    try:
        run = wandb.init(
            dir=out.resolve(),
            project=os.environ.get("WANDB_PROJECT", "jsparse"),
            name=os.environ.get("WANDB_NAME", out.resolve().name),
            config=_without_folders(flatten(loop.config)),
            settings=wandb.Settings(**_SEND_NOTHING_ELSE),
            id=earlier,
            resume="allow" if earlier else None,
            reinit="create_new",  # The caller may have a run of their own.
        )
    except wandb.Error as error:
        raise ValueError(f"`wandb` could not start ({error}); run wandb login, or set WANDB_MODE=offline") from None
    loop.resources.enter_context(run)
    with atomic_write(id_file) as file:
        file.write(run.id.encode())
    run.define_metric("*", step_metric="step")  # Its own step could not go back, as a resumed run's does.
    return lambda row: run.log({name: value for name, value in row.items() if value is not None})


def _without_folders(settings: Settings) -> Settings:
    """Return `settings` with only the last part of each local path."""

    def shortened(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(shortened, value))
        if value is None or value.startswith("hf://") or (is_hub_name(value) and not Path(value).parent.is_dir()):
            return value
        return Path(value).name

    return {name: shortened(value) if name in _PATHS else value for name, value in settings.items()}
