import dataclasses
import re
from pathlib import Path

import pytest
import tyro

from jsparse.cli.flags import given_flags, parse
from jsparse.cli.main import main


@dataclasses.dataclass(frozen=True)
class Sizes:
    width: int = 4
    depth: int = 2

    def __post_init__(self):
        if self.width < self.depth:
            raise ValueError("`width` is under `depth`")


@dataclasses.dataclass(frozen=True)
class Options:
    model: tyro.conf.Positional[str | None] = None
    out: Path = Path("run")
    fast: bool = True
    sizes: Sizes = dataclasses.field(default_factory=lambda: Sizes(width=8))


def test_flags_fill_the_dataclass_itself_and_its_checks_keep_their_words():
    assert parse(Options, ["--depth", "6", "gpt2"], prog="x") == Options("gpt2", sizes=Sizes(8, 6))
    assert parse(Options, ["--no-fast"], prog="x", default=Options("a", sizes=Sizes(3))) == Options(
        "a", fast=False, sizes=Sizes(3)
    )
    with pytest.raises(ValueError, match=r"^`width` is under `depth`$"):
        parse(Options, ["--depth", "9"], prog="x")


def test_the_given_flags_are_those_on_the_line_and_are_not_checked():
    assert given_flags(Options(), [], prog="x") == {}
    given = given_flags(Options(), ["gpt2", "--width=8", "--depth", "9", "--no_fast"], prog="x")
    assert given == {"model": "gpt2", "width": 8, "depth": 9, "fast": False}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --out run --n-layers 3", "'--n-layers' is not an argument of this command; did you mean --n_layer?"),
        ("train --vocab_size 3", "'--vocab_size' is not an argument of this command; --help lists the flags"),
        ("eval run other", "'other' is not an argument of this command; --help lists the flags"),
        ("train --resume --steps many --out run", "--steps many is not understood; give a whole number"),
        ("train --norm=batch", "--norm=batch is not understood; give one of layer, rms"),
        ("train --seed 1 --out", "--out is not understood; give it a value"),
        ("bench csr --density 0.1 half", "--density 0.1 half is not understood; give a number"),
        ("sample --temperature hot run", "--temperature hot run is not understood; give a number"),
        ("export --out file", "RUN is missing or wrong; --help says what to give"),
        ("prepare --data a.txt", "--out is missing or wrong; --help says what to give"),
    ],
)
def test_a_bad_flag_is_named_in_one_line(capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    printed = capsys.readouterr()
    assert printed.out == ""
    assert re.fullmatch(rf"jsparse [a-z ]+: error: {re.escape(message)}\n", printed.err)
