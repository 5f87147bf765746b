"""Data sets on the hub: `hf://datasets/OWNER/NAME[@REVISION][/PATH]`."""

import fnmatch
import functools
import glob
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from jsparse.data import hub
from jsparse.data.dataset_layout import training_files

_ADDRESS = re.compile(r"hf://(?:datasets/)?(?P<name>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/?(?P<path>.*)")


def is_address(pattern: object) -> bool:
    return str(pattern).startswith("hf://")


@functools.cache
def download(address: str) -> list[Path]:
    """The files in Hugging Face's cache, all of one commit. Errors do not name `address`: the caller does."""
    from huggingface_hub import HfApi, snapshot_download

    if not (parts := _ADDRESS.fullmatch(address)):
        raise ValueError("it names no data set; write hf://datasets/OWNER/NAME, and after it any path or glob")
    revision, switch = parts["revision"] and unquote(parts["revision"]), hub.offline_switch()
    fetch = functools.partial(snapshot_download, parts["name"], repo_type="dataset", revision=revision)
    try:
        if switch:
            folder = Path(fetch(local_files_only=True, allow_patterns=[]))
            names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        else:
            names = HfApi().list_repo_files(parts["name"], repo_type="dataset", revision=revision)
    except Exception as error:
        cause = f"it is not in the Hugging Face cache, and {switch} is set; go online once"
        raise ValueError(cause if switch else hub.explain(error, "data set", revision)) from None
    chosen = _choose(sorted(names), parts["path"].rstrip("/"))
    try:
        folder = Path(fetch(local_files_only=bool(switch), allow_patterns=list(map(glob.escape, chosen))))
    except Exception as error:
        raise ValueError(hub.explain(error, "data set", revision)) from None
    return [folder / name for name in chosen]


def _choose(names: Sequence[str], path: str) -> list[str]:
    """What `path` matches, or else the training files of that folder."""
    if matches := [path] if path in names else fnmatch.filter(names, path.replace("**/", "*")):
        return matches
    files = training_files([name.relative_to(path) for name in map(PurePosixPath, names) if name.is_relative_to(path)])
    if not files:
        raise ValueError(f"it has no file of records there, among {', '.join(names[:10])}; add the path of one")
    if len(subsets := sorted({str(file.parent) for file in files})) > 1:
        raise ValueError(f"it has the subsets {', '.join(subsets[:10])}; add one to the address, or a glob for several")
    return [str(PurePosixPath(path, file)) for file in files]
