"""Flags and TOML files of `jsparse train`."""

import dataclasses
import json
from pathlib import Path

import pytest

from jsparse.cli.train import Options, parse_options
from jsparse.config.settings import flatten
from jsparse.runs.settings import resolve
from jsparse.training.methods.chunks import warm_up_note

TOML = """# Bücher
out = "run"
data = "bücher"
epochs = 2
learning-rate = 1
save_interval = 1e3

[model]
n_embd = 30
use_rope = true
"""


def request_of(*words):
    return resolve(parse_options(words, prog="train"), tuning=False)


@pytest.fixture
def parse(tmp_path):
    def parse(toml, *words):
        (tmp_path / "run.toml").write_bytes(toml.encode() if isinstance(toml, str) else toml)
        request = request_of("--config", str(tmp_path / "run.toml"), *words)
        return flatten(request.config) | {"out": str(request.out)}

    return parse


def test_the_default_is_dense_and_every_setting_has_a_name_of_its_own():
    def count(config):
        return sum(count(v) if dataclasses.is_dataclass(v) else 1 for v in vars(config).values())

    options = Options()
    assert request_of("--out", "run").config == options.run
    assert options.run.sparsity.active_fraction == 1
    assert len(flatten(options)) == count(options)


def test_flags_win_over_the_file_even_when_they_repeat_a_default(parse):
    settings = parse(TOML, "--n-head=5", "--no-use-rope", "--learning_rate", "5e-4", "--steps", "7")
    expected = {"n_embd": 30, "n_head": 5, "use_rope": False, "learning_rate": 5e-4, "steps": 7, "epochs": None}
    assert settings.items() >= (expected | {"data": ("bücher",), "out": "run", "save_interval": 1000}).items()


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_file_reads_the_same_however_it_was_saved(parse, encoding, newline):
    assert parse(TOML.replace("\n", newline).encode(encoding), "--n_head", "3") == parse(TOML, "--n_head", "3")


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("n_layers = 2", "'n_layers' is not a setting; did you mean n_layer"),
        ("vocab_size = 2", "'vocab_size' is not a setting"),
        ("steps = '2'", "steps is '2'; give a whole number"),
        ("steps = 2.5", "give a whole number"),
        ("steps = true", "give a whole number"),
        ("remat = 1", "give true or false"),
        ("data = [1]", "give text in quotes"),
        ("norm = 'batch'", "give one of layer, rms"),
        ("steps = 1\n[more]\nsteps = 2", "steps is set twice"),
        ("steps = 1\ndata = books", "line 2.*'data = books'"),
        ("# Bücher".encode("cp1252"), "save it as UTF-8"),
        (r'data = "D:\text\new.txt"', "put a path with backslashes in single quotes"),
        ("learning_rate = " + "1" * 400, "learning_rate is 1{80}; give a number"),
        ("steps = " + "1" * 5000, "is not TOML"),
        ("#" * 70_000, "beyond the limit of 65,536 bytes"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_a_fault_in_the_file_is_named_with_its_mend(parse, toml, message):
    with pytest.raises(ValueError, match=rf"run\.toml.*{message}"):
        parse(toml)


def test_a_windows_path_in_single_quotes_stays_as_it_was_typed(parse):
    assert parse(r"data = 'D:\text\new.txt'", "--out", "run")["data"] == (r"D:\text\new.txt",)


def test_a_pretrained_model_is_tuned_with_the_window_unless_a_setting_asks_for_chunks(parse):
    base = ["--init_from", str(Path(__file__).parents[1] / "pretrained" / "gpt2"), "--tokenizer", "bytes"]
    names = "optimizer_state", "active_fraction", "policy", "warmup_steps", "learning_rate"

    def chosen(toml, *words):
        return [parse(f"out = 'run'\n{toml}", *words)[name] for name in names]

    assert chosen("") == ["full", 1, "predicted_magnitude", 50, 5e-4]
    assert chosen("optimizer_state = 'compact'") == ["compact", 0.25, "importance", 0, 5e-4]
    assert chosen("", *base, "--method", "chunks") == ["compact", 0.25, "importance", 0, 2e-4]
    assert [parse("out = 'run'", *base)[name] for name in ("method", "optimizer")] == ["window", "muon"]
    assert parse("out = 'run'", *base, "--active_fraction", "1")["method"] == "chunks"
    assert chosen("policy = 'random'", *base, "--active_fraction", "0.5") == ["compact", 0.5, "random", 0, 2e-4]


def test_a_run_from_a_run_keeps_its_recipe_and_takes_other_batches(parse):
    run = Path(__file__).parents[1] / "store" / "stored" / "compact_v1"
    before = json.loads((run / "jsparse_run.json").read_text())["settings"]
    settings = parse("out = 'run'", "--init_from", str(run), "--weight_decay", "0.5")
    kept = "optimizer_state", "active_fraction", "chunk_size", "policy", "reselect_interval", "learning_rate"
    assert [settings[name] for name in kept] == [before[name] for name in kept]
    assert (settings["seed"], settings["weight_decay"]) == (before["seed"] + 1, 0.5)


def test_a_repeated_flag_for_several_values_is_refused(parse):
    with pytest.raises(ValueError, match="--data is given twice"):
        parse("out = 'run'", "--data", "a.txt", "--data=b.txt")


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ("", "None"),
        ("--active_fraction 0.1", "None"),
        ("--warmup_steps 10", "a run without chunks has no `warmup_steps`"),
        ("--active_fraction 0.1 --warmup_steps 60", "every step is dense"),
        ("--optimizer_state compact --warmup_steps 10", "the state holds every chunk"),
    ],
)
def test_warmup_steps_that_were_likely_meant_for_the_learning_rate_get_a_note(flags, note):
    assert note in str(warm_up_note(request_of("--out", "run", *flags.split()).config.sparsity, 60))
