"""Copying a run's rows to TensorBoard and to Weights & Biases."""

import importlib.util
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jsparse.atomic import atomic_write
from jsparse.config.run import Reporting
from jsparse.config.settings import Settings, flatten
from jsparse.data.hub import is_hub_name
from jsparse.runs.loop import Hook, Loop
from jsparse.store.folder import TENSORBOARD, WANDB
from jsparse.store.metrics import Row, read_rows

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
TENSORBOARD_FILES, WANDB_ID_FILE = f"{TENSORBOARD}/events.out.tfevents.*.jsparse", f"{WANDB}/jsparse_run_id"
_PATHS = "data", "val_data", "other_data", "init_from", "base", "tokenizer", "chat_template"


def check_installed(reporting: Reporting) -> None:
    for package in ("tensorboard", "wandb"):
        if getattr(reporting, package) and importlib.util.find_spec(package) is None:
            raise ValueError(f"`{package}` needs that package; install jsparse with its {package} extra")


class TensorBoard(Hook):
    """Writes a new event file in place of the earlier ones, so that each step shows once after a resume too."""

    def __init__(self, loop: Loop) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        for earlier in loop.out.glob(TENSORBOARD_FILES):
            earlier.unlink()
        folder = str((loop.out / TENSORBOARD).resolve())
        self.writer = EventFileWriter(folder, max_queue_size=1000, flush_secs=10, filename_suffix=".jsparse")
        loop.resources.callback(self.writer.close)
        for row in read_rows(loop.out):
            self.on_row(loop, row)

    def on_row(self, loop: Loop, row: Row) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        values = [{"tag": name, "simple_value": x} for name, x in row.items() if name != "step" and x is not None]
        self.writer.add_event(Event(wall_time=time.time(), step=row["step"], summary={"value": values}))


def wandb_callback(loop: Loop) -> Callable[[Row], None]:
    """Start a run in Weights & Biases, or go on under the earlier id, and return the function that sends a row."""
    import wandb

    out = loop.out
    id_file = out / WANDB_ID_FILE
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
