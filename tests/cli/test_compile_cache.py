"""Where the commands keep compiled programs. JAX's real cache runs, on a CPU that may pass for a card."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from jsparse.cli import compile_cache

COMMAND = """
import sys, jax
from jsparse.cli.compile_cache import keep_compiled_steps
from jsparse.parallel import hosts

jax.default_backend, hosts.is_distributed = lambda: sys.argv[1], lambda: sys.argv[2] != "1"
keep_compiled_steps()
jax.jit(lambda x: x + 1)(1.0)
"""


@pytest.mark.parametrize(
    ("platform", "processes", "own_folder", "kept_in"),
    [
        ("gpu", 1, False, {"cache/compiled"}),
        ("gpu", 1, True, {"theirs"}),
        ("gpu", 2, False, set()),
        ("cpu", 1, False, set()),
        ("cpu", 2, True, set()),
    ],
)
def test_a_compiled_program_is_kept_only_where_it_is_safe_to_load(tmp_path, platform, processes, own_folder, kept_in):
    environment = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    environment |= {"JSPARSE_CACHE_DIR": str(tmp_path / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    if own_folder:
        environment["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path / "theirs")
    command = [sys.executable, "-c", COMMAND, platform, str(processes)]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True)
    assert {path.parent.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("jit_*")} == kept_in


def test_the_programs_that_were_used_longest_ago_go_when_there_are_too_many(tmp_path, monkeypatch):
    for name, used, written in (("old", 2, 2), ("reused", 9, 1), ("new", 5, 5)):
        (path := tmp_path / f"jit_{name}-cache").write_bytes(bytes(10))
        os.utime(path, (used, written))
    monkeypatch.setattr(compile_cache, "MAX_BYTES", 25)
    compile_cache._trim(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"jit_reused-cache", "jit_new-cache"}
