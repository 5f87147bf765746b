"""Whether a live run's folder is still its own. A lock cannot keep a folder from being moved or removed."""

import os
from collections.abc import Callable
from pathlib import Path

from jsparse.store.folder import LOCK


def own_folder_check(out: Path) -> Callable[[], None]:
    """A check that `out` still leads to the folder that this process has just claimed, for use before each write.

    It knows the folder by its lock file. That is open while the run lives, so no other file can get its inode.
    """
    lock = out.absolute() / LOCK
    claimed = lock.stat()

    def check() -> None:
        try:
            is_own = os.path.samestat(lock.stat(), claimed)
        except (FileNotFoundError, NotADirectoryError):
            is_own = False
        if not is_own:
            raise ValueError(
                f"`out` {out} was moved, removed or replaced while the run was training, so the run has stopped; "
                "if it was moved, give its new place as `out`, with `resume`"
            )

    return check
