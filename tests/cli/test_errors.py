"""What a command says when it cannot go on."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsparse.cli.main import LESS_MEMORY, main, one_line_errors
from scripts import train_shakespeare as shakespeare


def raising(error):
    def fail():
        raise error

    return fail


def complaint(capsys, prog, fail):
    with pytest.raises(SystemExit, match="2"), one_line_errors(prog):
        fail()
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    "fail",
    [
        lambda: jnp.zeros(2**50, np.uint8, device=jax.devices("cpu")[0]).block_until_ready(),
        lambda: np.zeros(2**60, np.uint8),
        raising(MemoryError()),
        raising(ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9GiB.\n" + "Buffer 1\n" * 99)),
        raising(jax.errors.JaxRuntimeError("INTERNAL: Failed to load a kernel: CUDA_ERROR_OUT_OF_MEMORY")),
    ],
)
def test_running_out_of_memory_gives_one_line_of_advice(capsys, fail):
    line = complaint(capsys, "jsparse train", fail)
    assert re.fullmatch(r"jsparse train: error: out of memory \(.{9,200}\); lower --batch_size.*--remat.*", line)
    assert complaint(capsys, "jsparse export", fail).endswith("use a larger machine")


def test_other_errors_are_not_taken_for_a_lack_of_memory(capsys):
    for text in ("RESOURCE_EXHAUSTED: Error writing a file: No space left on device", "out of memory.txt is missing"):
        assert complaint(capsys, "jsparse train", raising(ValueError(text))) == f"jsparse train: error: {text}"
    with pytest.raises(RuntimeError, match="a bug"), one_line_errors("jsparse train"):
        raise jax.errors.JaxRuntimeError("INTERNAL: a bug")


@pytest.mark.parametrize("prog", LESS_MEMORY)
def test_the_advice_names_only_flags_that_the_command_has(capsys, prog):
    flag = "--help_all" if prog.removeprefix("jsparse ") in ("tune", "train", "prune") else "--help"
    with contextlib.suppress(SystemExit):
        (shakespeare.main if prog == shakespeare.PROG else main)([*prog.split()[1:], flag])
    assert set(re.findall(r"--\w+", LESS_MEMORY[prog])) <= set(re.findall(r"--\w+", capsys.readouterr().out))


def test_a_flag_out_of_range_is_named_without_the_parsers_own_words(capsys):
    line = complaint(capsys, "jsparse", lambda: main(["bench", "csr", "--tokens", "0"]))
    assert line == "jsparse bench csr: error: --tokens is 0; give at least 1"


def test_a_reader_that_has_left_ends_the_command_in_silence():
    code = "from jsparse.cli.main import one_line_errors\nwith one_line_errors('jsparse'): print('text')"
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        root = Path(__file__).parents[2]
        ended = subprocess.run([sys.executable, "-c", code], cwd=root, stdout=pipe, stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr) == (141, b"")


@pytest.mark.parametrize(("given", "level"), [({}, "3"), ({"TF_CPP_MIN_LOG_LEVEL": "0"}, "0")])
def test_a_command_quietens_xla_before_jax_sets_its_own_level_unless_the_user_chose_one(given, level):
    code = "import os, jsparse.cli.main as m\nm.main(['info'])\nprint(os.environ['TF_CPP_MIN_LOG_LEVEL'])"
    environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"} | given
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=environment)
    assert printed.decode().splitlines()[-1] == level
