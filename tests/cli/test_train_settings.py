"""Flags and TOML files of `jsparse train`."""

import dataclasses
import json
from pathlib import Path

import pytest

from jsparse.cli.run_flags import parse_settings
from jsparse.config.methods import Chunks, Full, LoRA, Window
from jsparse.config.run import RunConfig
from jsparse.config.settings import flatten, updated
from jsparse.runs.settings import resolve
from tests.store.samples import STORED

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
    return resolve(parse_settings("train", words), "train")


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

    assert request_of("--out", "run").config == RunConfig(method=Full())
    for method in (Full(), LoRA(1), Window(), Chunks()):
        config = RunConfig(method=method)
        assert len(flatten(config).keys() - {"method"}) == count(config)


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
        ("model = 'gpt2'", "'model' is not a setting; did you mean init_from"),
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

    assert chosen("active_fraction = 0.5") == ["full", 0.5, "predicted_magnitude", 50, 5e-4]
    assert chosen("optimizer_state = 'compact'") == ["compact", 0.25, "importance", 0, 5e-4]
    assert chosen("", *base, "--method", "chunks") == ["compact", 0.25, "importance", 0, 2e-4]
    assert [parse("out = 'run'", *base)[name] for name in ("method", "optimizer")] == ["window", "muon"]
    assert parse("out = 'run'", *base, "--active_fraction", "1")["method"] == "full"
    assert chosen("policy = 'random'", *base, "--active_fraction", "0.5") == ["compact", 0.5, "random", 0, 2e-4]


def test_a_run_from_a_run_keeps_its_recipe_and_takes_other_batches(parse):
    run = Path(__file__).parents[1] / "store" / "stored" / "compact_v1"
    before = json.loads((run / "jsparse_run.json").read_text())["settings"]
    settings = parse("out = 'run'", "--init_from", str(run), "--weight_decay", "0.5")
    kept = "optimizer_state", "active_fraction", "chunk_size", "policy", "reselect_interval", "learning_rate"
    assert [settings[name] for name in kept] == [before[name] for name in kept]
    assert (settings["seed"], settings["weight_decay"]) == (before["seed"] + 1, 0.5)


def test_a_run_from_a_run_can_turn_to_compact_state_or_drop_its_adapters():
    def method(name, **given):
        return resolve({"init_from": STORED / name, "out": "run", **given}, "train").config.method

    compact = method("run_v1", optimizer_state="compact")
    assert (compact.chunk_size, compact.policy, compact.warmup_steps) == (method("run_v1").chunk_size, "importance", 0)
    assert compact.chunk_size != Chunks.chunk_size
    assert method("lora_v2", lora=None) == Full()


def test_a_repeated_flag_for_several_values_is_refused(parse):
    with pytest.raises(ValueError, match="--data is given twice"):
        parse("out = 'run'", "--data", "a.txt", "--data=b.txt")


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        ("", Full()),
        ("--method full", Full()),
        ("--active_fraction 1 --chunk_size 16 --warmup_steps 0", Full()),
        ("--active_fraction 0.5 --chunk_size 16", Chunks(0.5, 16)),
        ("--method chunks", Chunks(0.1)),
        ("--method window", Window(0.25, train_embeddings=True)),
        ("--lora 4", LoRA(4, train_embeddings=True)),
    ],
)
def test_the_flags_name_or_imply_one_of_four_methods(flags, method):
    config = request_of("--out", "run", *flags.split()).config
    assert config.method == method
    assert updated(RunConfig(), flatten(config)) == config


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--warmup_steps 10", "no effect with dense training; the learning rate's warm-up is `warmup_ratio`"),
        ("--chunk_size 16", "`chunk_size` has no effect with dense training"),
        ("--method full --active_fraction 0.5", "`active_fraction` has no effect with dense training"),
        ("--active_fraction 0.5 --relative_rate", "`relative_rate` has no effect with chunk-sparse training"),
        ("--active_fraction auto", "`active_fraction` auto needs a window"),
    ],
)
def test_a_setting_that_the_method_does_not_have_is_refused(flags, message):
    with pytest.raises(ValueError, match=message):
        request_of("--out", "run", *flags.split())


def test_auto_hands_a_setting_to_the_plan_and_a_value_takes_it_back(tmp_path):
    (tmp_path / "run.toml").write_text("out = 'run'\ngrad_accum = 2\nremat = 'auto'")
    assert request_of("--config", str(tmp_path / "run.toml")).auto == {"block_size", "remat"}
    request = request_of(
        "--config", str(tmp_path / "run.toml"), *["--grad_accum", "auto", "--remat", "--block_size", "8"]
    )
    assert request.auto == {"grad_accum"}
    assert (request.config.execution.grad_accum, request.config.execution.remat) == (1, True)
