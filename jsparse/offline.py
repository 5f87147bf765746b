"""The switch that turns all downloads off."""

import os


def is_offline() -> bool:
    return os.environ.get("JSPARSE_OFFLINE", "0") not in ("", "0")
