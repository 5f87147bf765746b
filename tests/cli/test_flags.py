import dataclasses
import re
from pathlib import Path

import pytest
import tyro

import jsparse
from jsparse.cli.flags import given_flags, parse
from jsparse.cli.main import main
from jsparse.cli.run_flags import defaults_of_verb, settings_of_verb
from jsparse.config.settings import flatten, settings_of
from jsparse.runs.settings import resolve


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
    assert parse(Sizes, ["--depth", "3"], prog="x") == Sizes(4, 3)
    assert parse(Options, ["--depth", "6", "gpt2"], prog="x", default=Options()) == Options("gpt2", sizes=Sizes(8, 6))
    assert parse(Options, ["--no-fast"], prog="x", default=Options("a", sizes=Sizes(3))) == Options(
        "a", fast=False, sizes=Sizes(3)
    )
    with pytest.raises(ValueError, match=r"^`width` is under `depth`$"):
        parse(Sizes, ["--depth", "9"], prog="x")


def test_the_given_flags_are_those_on_the_line_and_are_not_checked():
    def given(line):
        return given_flags(settings_of(Options), line.split(), prog="x", description=None)

    assert given("") == {}
    assert given("gpt2 --width=4 --depth 9 --no_fast") == {"model": "gpt2", "width": 4, "depth": 9, "fast": False}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --out run --n-layers 3", "'--n-layers' is not an argument of this command; did you mean --n_layer?"),
        ("train --vocab_size 3", "'--vocab_size' is not an argument of this command; --help lists the flags"),
        ("eval run other", "'other' is not an argument of this command; --help lists the flags"),
        ("tune --lr 1e-4", "'--lr' is not an argument of this command; did you mean --learning_rate?"),
    ],
)
def test_an_unknown_flag_is_named_in_one_line(capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    printed = capsys.readouterr()
    assert printed.out == ""
    assert re.fullmatch(rf"jsparse [a-z ]+: error: {re.escape(message)}\n", printed.err)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("train --resume --steps many --out run", "--steps.*many"),
        ("train --norm=batch", "batch.*layer.*rms"),
        ("train --seed 1 --out", "--out"),
        ("bench csr --density 0.1 half", "--density.*half"),
        ("export --out file", "RUN"),
        ("prepare --data a.txt", "--out"),
    ],
)
def test_a_bad_or_missing_value_is_named(capsys, line, named):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert re.search(named, capsys.readouterr().err, re.DOTALL)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("num_train_epochs", "epochs"),
        ("max-length", "block_size"),
        ("gradient_accumulation_steps", "grad_accum? It cuts a batch"),
        ("per_device_train_batch_size", "batch_size? It counts the rows of a whole step"),
        ("gradient_checkpointing", "remat"),
        ("output_dir", "out"),
        ("lora_r", "lora"),
        ("model_name_or_path", "init_from"),
    ],
)
def test_a_name_from_trl_gets_ours_on_the_command_line_and_in_python(capsys, theirs, ours):
    with pytest.raises(SystemExit, match="2"):
        main(["tune", f"--{theirs}", "1"])
    assert f"did you mean --{ours}" in capsys.readouterr().err
    with pytest.raises(ValueError, match=re.escape(f"did you mean {ours}")):
        jsparse.tune("model", **{theirs.replace("-", "_"): 1})


def shown(capsys, *words):
    with pytest.raises(SystemExit, match="0"):
        main(words)
    return capsys.readouterr().out


@pytest.mark.parametrize("verb", ["tune", "train", "prune"])
def test_the_help_fits_a_screen_and_a_second_flag_shows_the_rest(capsys, monkeypatch, verb):
    monkeypatch.setenv("COLUMNS", "80")
    first, everything = shown(capsys, verb, "--help"), shown(capsys, verb, "--help_all")
    assert len(first.splitlines()) <= 70
    assert "--help_all" in first and "--weight_decay" not in first
    assert set(re.findall(r"--(\w+)", everything)) >= settings_of_verb(verb).keys() - {"model"}
    assert "{None}" not in everything


@pytest.mark.parametrize("verb", ["tune", "train"])
def test_the_defaults_in_the_help_are_those_that_a_run_takes(verb):
    source = {"init_from": str(Path(__file__).parents[1] / "pretrained" / "gpt2")} if verb == "tune" else {}
    request, defaults = resolve(source, verb, dry=True), defaults_of_verb(verb)
    taken = flatten(request.config) | dict.fromkeys(request.auto, "auto")
    differing = {name: defaults[name] for name in taken.keys() & defaults.keys() if defaults[name] != taken[name]}
    of_the_model = dict.fromkeys(["tokenizer", "dropout", "attention_dropout"], "the model's") | {"init_from": None}
    assert differing == (of_the_model if verb == "tune" else {"block_size": 256, "epochs": 1})
