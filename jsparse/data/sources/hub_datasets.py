"""Data sets on the hub: `hf://datasets/OWNER/NAME[@REVISION][/PATH]`."""

import fnmatch
import functools
import glob
import itertools
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath, PurePosixPath
from urllib.parse import quote, unquote

from jsparse.atomic import atomic_write
from jsparse.data import hub
from jsparse.data.downloads import cache_folder
from jsparse.data.sources.dataset_card import CARD, card_layout, read_subsets
from jsparse.data.sources.layout import Layout, check_shards, find_layout, is_description, of_glob, split_named, words

_REVISION = r"refs/(?:convert|pr)/[^/]+|[^/]+"
_ADDRESS = re.compile(rf"hf://(?:datasets/)?(?P<name>[^/@]+/[^/@]+)(?:@(?P<revision>{_REVISION}))?/?(?P<path>.*)")


def is_address(pattern: object) -> bool:
    return str(pattern).startswith("hf://")


class HubDataset:
    """One commit of a data set, and the `path` in it that an address names. The caller's errors name the address."""

    def __init__(self, address: str) -> None:
        parts = _ADDRESS.fullmatch(address)
        if not parts:
            raise ValueError("it names no data set; write hf://datasets/OWNER/NAME, and after it any path or glob")
        self.name, self.path = parts["name"], parts["path"].rstrip("/")
        self.commit, self.names = list_files(self.name, unquote(parts["revision"] or "main"))

    def layout(self) -> Layout:
        """Return what the path matches, or else the splits of the subset, the split or the folder that it names."""
        if self.path in self.names:
            return Layout([PurePosixPath(self.path)], [], [])
        if matches := fnmatch.filter(self.names, self.path.replace("**/", "*")):
            return of_glob(list(map(PurePosixPath, matches)))
        files = list(map(PurePosixPath, self.names))
        subsets = read_subsets(*self.fetch([PurePosixPath(CARD)])) if CARD in self.names else []
        layout = card_layout(subsets, files, self.path) if subsets else None
        layout = layout or self._folder_layout(files)
        check_shards(layout.train)
        return layout

    def fetch(self, files: Sequence[PurePath]) -> list[Path]:
        """Return the paths of `files` in Hugging Face's cache, to which those that it lacks are downloaded."""
        from huggingface_hub import snapshot_download

        folder = hub.cache_of(self.name, "dataset") / "snapshots" / self.commit
        if missing := [file.as_posix() for file in files if not (folder / file).is_file()]:
            if switch := hub.offline_switch():
                what = f"{missing[0]} and {len(missing) - 1:,} more files are" if missing[1:] else f"{missing[0]} is"
                raise ValueError(f"its {what} not in the Hugging Face cache, and {switch} is set; go online once")
            try:
                patterns = list(map(glob.escape, missing))
                snapshot_download(self.name, repo_type="dataset", revision=self.commit, allow_patterns=patterns)
            except Exception as error:
                raise ValueError(hub.explain(error, "data set", self.commit)) from None
        if missing := [name for name in missing if not (folder / name).is_file()]:
            raise ValueError(f"its {missing[0]} could not be downloaded; check the network")
        return [folder / file for file in files]

    def _folder_layout(self, files: Sequence[PurePath]) -> Layout:
        inside = [file.relative_to(self.path) for file in files if file.is_relative_to(self.path)]
        layout = find_layout([file for file in inside if not is_description(file)])
        if not any(layout):
            raise ValueError(
                f"it has no file of records there, among {', '.join(self.names[:10])}; add the path of one"
            )
        subsets = {_subset_of(file): str(file.parent) for file in layout.train}
        if len(subsets) > 1:
            names = ", ".join(sorted(subsets.values())[:10])
            raise ValueError(f"it has the subsets {names}; add one to the address, or a glob for several")
        return Layout(*([self.path / file for file in split] for split in layout))


@functools.cache
def list_files(name: str, revision: str) -> tuple[str, list[str]]:
    """Return the commit of `revision` and the names of its files, which are stored for use offline."""
    from huggingface_hub import HfApi

    stored = cache_folder() / "hub_datasets" / f"{quote(f'{name}@{revision}', safe='')}.json"
    cause = f"it is not in the Hugging Face cache, and {hub.offline_switch()} is set; go online once"
    if not hub.offline_switch():
        try:
            info = HfApi().dataset_info(name, revision=revision, timeout=hub.TIMEOUT_SECONDS)
        except Exception as error:
            cause = hub.explain(error, "data set", revision)
            if hub.is_refusal(error):
                raise ValueError(cause) from None
        else:
            listing = str(info.sha), sorted(file.rfilename for file in info.siblings or ())
            with suppress(OSError), atomic_write(stored) as file:
                file.write(json.dumps(listing).encode())
            return listing
    with suppress(OSError, ValueError, TypeError):
        commit, names = json.loads(stored.read_bytes())
        return commit, names
    if snapshot := hub.cached_snapshot(name, "dataset", revision):
        names = hub.files_of(snapshot)
        if names is not None:
            return snapshot.name, sorted(names)
        cause = f"the Hugging Face cache may hold only a part of it; go online once, or name its files in {snapshot}"
    raise ValueError(cause)


def _subset_of(file: PurePath) -> tuple[str, ...]:
    """Return the words in the folders above the file's split. Folders that differ only in their numbers hold shards."""
    folders = itertools.takewhile(lambda name: not split_named(name), file.parent.parts)
    return tuple(word for name in folders for word in words(name))
