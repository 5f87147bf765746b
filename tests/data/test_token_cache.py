import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jsparse.config.data import DataConfig
from jsparse.data.dataset import load_dataset

HOLD = """
import sys
from jsparse.config.data import DataConfig
from jsparse.data.dataset import load_dataset
data = load_dataset(DataConfig(data=(sys.argv[1],), tokenizer="bytes"), 8).train
print(flush=True)
input()
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Each letter's tokens take 200 kB, and the cache has room for two."""
    monkeypatch.setenv("JSPARSE_TOKEN_CACHE_GIB", str(500_000 / 2**30))
    for letter in "abcd":
        (tmp_path / f"{letter}.txt").write_text(letter * 100_000)
    return lambda letter: load_dataset(DataConfig(data=(str(tmp_path / f"{letter}.txt"),), tokenizer="bytes"), 8).train


def cached():
    files = Path(os.environ["JSPARSE_CACHE_DIR"]).glob("tokens/*/tokens.bin")
    return "".join(sorted(chr(file.read_bytes()[0]) for file in files))


def test_the_tokens_that_were_used_longest_ago_go_first(load):
    for letter in "abac":
        load(letter)
        gc.collect()
    assert cached() == "ac"


def test_tokens_stay_while_this_or_another_process_uses_them(load, tmp_path, monkeypatch):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD, tmp_path / "a.txt"], **pipes) as other:
        other.stdout.readline()
        monkeypatch.setenv("JSPARSE_TOKEN_CACHE_GIB", "0")
        held = load("b")
        gc.collect()
        load("c")
        assert cached() == "abc"
        other.kill()
    del held
    gc.collect()
    load("d")
    assert cached() == "d"


@pytest.mark.parametrize("limit", ["much", "-1", "nan"])
def test_a_limit_that_is_no_size_is_named(load, monkeypatch, limit):
    monkeypatch.setenv("JSPARSE_TOKEN_CACHE_GIB", limit)
    with pytest.raises(ValueError, match="JSPARSE_TOKEN_CACHE_GIB"):
        load("a")


def test_a_folder_whose_preparation_was_killed_is_called_unfinished(tmp_path):
    (tmp_path / ".jsparse.lock").touch()
    with pytest.raises(ValueError, match=r"unfinished.*prepare it again"):
        load_dataset(DataConfig(data=(str(tmp_path),), tokenizer="bytes"), 8)
