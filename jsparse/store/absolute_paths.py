"""Settings with absolute paths, and how two sets of them differ."""

import glob
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jsparse.config.run import RunConfig
from jsparse.config.settings import updated
from jsparse.data.hub import is_hub_name
from jsparse.data.in_memory import is_copy
from jsparse.data.sources.hub_datasets import is_address


def anchored(config: RunConfig) -> RunConfig:
    """`config` with absolute paths, so that the run resumes from any working folder."""

    def absolute(patterns: Iterable[str]) -> tuple[str, ...]:
        here, names = str(Path.cwd()), [p if os.path.lexists(p) else os.path.expanduser(p) for p in patterns]  # noqa: PTH111
        return tuple(_anchored_data(name, here) for name in names)

    dataset, init = config.dataset, config.init
    sources = {name: anchored_source(value) for name in ("init_from", "base") if (value := getattr(init, name))}
    template = dataset.chat_template and str(Path(dataset.chat_template).expanduser().absolute())
    files = {"data": absolute(dataset.data), "val_data": absolute(dataset.val_data), "chat_template": template}
    return updated(config, files | sources | {"other_data": absolute(config.reporting.other_data)})


def _anchored_data(name: str, here: str) -> str:
    """Records that were given in memory have no lasting place, and are known by their name alone."""
    if is_copy(Path(name)):
        return Path(name).name
    return name if is_address(name) else str(Path(here if os.path.lexists(name) else glob.escape(here), name))


def anchored_source(source: str) -> str:
    return source if is_hub_name(source) else str(Path(source).expanduser().resolve())


def differences(now: Mapping[str, Any], before: Mapping[str, Any]) -> str:
    """The settings of `now` that `before` has otherwise, in words; empty if there is none."""

    def spell(value: Any) -> str:
        return "unset" if value in (None, ()) else " ".join(map(str, value)) if isinstance(value, tuple) else str(value)

    def meaning(name: str, value: Any) -> Any:
        # Once the folder `models/base` is deleted, its spelling passes for a hub name.
        return Path(value).resolve() if name == "init_from" and value else value

    changed = [name for name in now if meaning(name, now[name]) != meaning(name, before[name])]
    return ", ".join(f"`{name}` {spell(now[name])} (it was {spell(before[name])})" for name in changed)
