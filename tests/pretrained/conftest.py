"""The tiny stored checkpoints."""

import json
import shutil
from pathlib import Path

import pytest


@pytest.fixture
def copy_of(tmp_path):
    """`copy_of("gpt2", n_layer=3)` gives a copy of that checkpoint's folder with these settings."""

    def copy_of(name, **changes):
        folder = shutil.copytree(Path(__file__).parent / name, tmp_path / "my [model]")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        return folder

    return copy_of
