"""What every command would do before it touches a device. The process from which they are forked does it once."""

import matplotlib.backends.backend_agg
import matplotlib.figure  # noqa: F401

import jsparse.api
import jsparse.cli.train
import jsparse.runs.training  # noqa: F401
from jsparse.cli.run_flags import parse_settings

# The settings' docstrings are parsed from their source files, and then kept.
for verb in ("train", "tune"):
    parse_settings(verb, [])
