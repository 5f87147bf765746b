"""The data of a run that has begun, which an earlier jsparse may have read otherwise."""

from contextlib import suppress
from dataclasses import replace

from jsparse.config.data import DataConfig
from jsparse.data.dataset import Dataset, load_dataset
from jsparse.data.prepare import Progress

WHAT_CHANGED = "reads tables as records, and honours loss marks, packed rows, reasoning, calls and generation prompts"


def load_resumed(config: DataConfig, block_size: int, fingerprint: str, progress: Progress | None = None) -> Dataset:
    """The data as it reads now, unless only its earlier reading has the run's `fingerprint`."""
    try:
        data = load_dataset(config, block_size, progress=progress)
    except ValueError as error:
        if earlier := _earlier(config, block_size, fingerprint, f"refuses it ({error})"):
            return earlier
        raise
    return data if data.fingerprint == fingerprint else _earlier(config, block_size, fingerprint, WHAT_CHANGED) or data


def _earlier(config: DataConfig, block_size: int, fingerprint: str, why: str) -> Dataset | None:
    if config.columns or config.parse_special_tokens or config.skip_bad_records or config.pack:
        return None
    with suppress(ValueError, OSError):
        if (data := load_dataset(config, block_size, as_first_read=True)).fingerprint == fingerprint:
            note = f"the run goes on with its data as an earlier jsparse read it, while this one {why}"
            return replace(data, notes=[*data.notes, note])
    return None
