"""Replacing a run with a new one in the same folder. The old one stays whole until the new one is ready to step."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from jsparse.config.run import RunConfig
from jsparse.config.settings import flatten
from jsparse.data.sources import paths
from jsparse.data.tokenizers.loading import SAVED_FILE
from jsparse.io.delta import Base
from jsparse.parallel import hosts
from jsparse.runs.hooks.trackers import TENSORBOARD_FILES, WANDB_ID_FILE
from jsparse.store import folder
from jsparse.store.checkpoints import PIN

_STAGING = ".jsparse_new_run"
_RUN_FILES = (
    f"{folder.CHECKPOINTS}/step_*",
    folder.METRICS,
    folder.COSTS,
    folder.REFERENCE,
    folder.LOSS_PLOT,
    folder.CHUNK_PLOT,
    TENSORBOARD_FILES,
    WANDB_ID_FILE,
    SAVED_FILE,
    paths.RUN_TOKENS,
)
"""These globs are removed. The record and the base's file are written anew, so the folder never stops being a run."""


@contextlib.contextmanager
def staging(out: Path, config: RunConfig) -> Iterator[Path]:
    """Refuse to replace a run that is still needed, and give a folder for the tokens that the new run keeps."""
    if folder.is_run(out):
        _check_holds_no_input(out, config)
        _check_is_no_base(out)
    try:
        yield out / _STAGING
    finally:
        if hosts.is_first():
            shutil.rmtree(out / _STAGING, ignore_errors=True)


def remove_run(out: Path, new_base: Base | None) -> None:
    """Remove the files of the run in `out`, if there is one, and move the new run's tokens into place."""
    if folder.is_run(out):
        if new_base is not None:  # That of a delta is known only once the delta has been read.
            _check_outside(out, Path(new_base.name), "the base of `init_from`")
        _check_is_no_base(out)  # Another run may have begun while this one compiled.
        for pattern in _RUN_FILES:
            for path in sorted(out.glob(pattern)):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
    tokens = out / _STAGING / paths.RUN_TOKENS
    if tokens.is_dir():
        shutil.copytree(tokens, out / paths.RUN_TOKENS, copy_function=shutil.move, dirs_exist_ok=True)


def _check_holds_no_input(out: Path, config: RunConfig) -> None:
    settings = flatten(config)
    for name in ("init_from", "base", "tokenizer", "chat_template"):
        if settings[name] is not None:
            _check_outside(out, Path(settings[name]).expanduser(), f"`{name}`")
    for name in ("data", "val_data", "other_data"):
        for path in paths.expand(settings[name], f"`{name}`") if settings[name] else ():
            _check_outside(out, path, f"`{name}`")


def _check_is_no_base(out: Path) -> None:
    if any(out.glob(f"{folder.CHECKPOINTS}/step_*/{PIN}")):
        raise ValueError(
            f"cannot `overwrite` {out}, as another run began from it, and that run's deltas need it as their base; "
            "give another `out`, or delete this one yourself"
        )


def _check_outside(out: Path, needed: Path, role: str) -> None:
    if needed.exists() and needed.resolve().is_relative_to(out.resolve()):
        raise ValueError(f"cannot `overwrite` {out}, as the new run needs {needed} as {role}; give another `out`")
