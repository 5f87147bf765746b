"""Stored models that are damaged, absurd or half written are refused in one line, or cleared away."""

import contextlib
import hashlib
import json
import random
import shutil
import signal

import pytest
import safetensors
import safetensors.numpy

import jsparse
from jsparse.cli.main import main
from jsparse.store.metrics import read_rows
from jsparse.store.sources import open_source
from tests.store.samples import ON_ONE_CPU, PRETRAINED, STORED, bits

LIMIT_FILES = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))"
CAPS = "from resource import *; setrlimit(RLIMIT_CPU, (20, 20)); setrlimit(RLIMIT_DATA, (2**32, 2**32))"
SIGNAL_IN_THE_WRITE = "os.fsync = lambda descriptor: os.listdir({!r}) and os.kill(os.getpid(), {:d})"


@pytest.fixture(scope="module")
def gpt2_run(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("gpt2") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JSPARSE_CACHE_DIR", str(out.with_name("cache")))
        main([*map(str, tiny), "--steps", "1", "--weight_tying", "--out", str(out), *ON_ONE_CPU])
    return out


def content(source):
    source = open_source(source)
    return source.model, source.own_tokenizer, bits(source.weights())


@pytest.mark.parametrize("form", ["safetensors", "hf"])
def test_an_export_whose_second_half_is_zeros_is_refused(gpt2_run, tmp_path, refusal, text, form):
    jsparse.load(gpt2_run).export(export := tmp_path / "export", form)
    file = export / "model.safetensors" if form == "hf" else export
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    assert "is damaged, as" in refusal("eval", export, "--data", text)


def test_no_flipped_bit_changes_an_exported_model_silently(gpt2_run, tmp_path):
    jsparse.load(gpt2_run).export(file := tmp_path / "m.safetensors")
    whole, model, rng = file.read_bytes(), content(file), random.Random(0)
    for place in [whole.index(b"1e-05") + 4, *rng.sample(range(len(whole)), 20)]:
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(ValueError, match=r"damaged|not safetensors|does not fit"):
            content(file)
    file.write_bytes(whole)
    assert content(file) == model


def test_equal_exports_are_equal_files_with_plain_sha256(gpt2_run, tmp_path):
    model, file = jsparse.load(gpt2_run), tmp_path / "m.safetensors"
    assert len({model.export(file).path.read_bytes() for _ in range(6)}) == 1
    with safetensors.safe_open(file, "numpy") as opened:
        wanted = hashlib.sha256(b'[[16], "float32"]' + opened.get_tensor("ln_f.weight").tobytes()).hexdigest()
        assert json.loads(opened.metadata()["checksums.jsparse"])["tensors"]["ln_f.weight"] == wanted


@pytest.mark.parametrize("name", ["m.safetensors", "m.nfv1", "hf"])
def test_a_stopped_export_leaves_nothing_and_a_killed_one_only_until_the_next(gpt2_run, start, tmp_path, name):
    words = "export", gpt2_run, "--out", tmp_path / name, "--format", name.rpartition(".")[2]
    start(*words, prelude=SIGNAL_IN_THE_WRITE.format(str(tmp_path), signal.SIGTERM)).ends_with(143)
    assert not list(tmp_path.iterdir())
    start(*words, prelude=SIGNAL_IN_THE_WRITE.format(str(tmp_path), signal.SIGKILL)).ends_with(-9)
    assert list(tmp_path.glob(".*.partial"))
    error = start(*words, prelude=LIMIT_FILES).ends_with(2).err
    assert f"File too large: '{tmp_path / name}'" in error and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_first_checkpoint_that_finds_no_room_gives_the_cause_first(start, tiny, tmp_path):
    fill = f"before_step(1, lambda state: exec({LIMIT_FILES!r}))"
    error = start(*tiny, "--steps", 1, "--weight_tying", "--out", tmp_path, prelude=fill).ends_with(2).err
    assert error.startswith("jsparse train: error: File too large") and "earlier" not in error and len(error) < 300


@pytest.mark.parametrize("name", ["jsparse_run.json", "checkpoints/step_00000002/jsparse_checkpoint.json"])
def test_endless_brackets_are_damage(tmp_path, name):
    (shutil.copytree(STORED / "run_v1", tmp_path / "run") / name).write_text("[" * 100_000)
    with pytest.raises(ValueError, match="damaged"):
        jsparse.load(tmp_path / "run")


@pytest.mark.parametrize(
    ("flag", "size", "said"),
    [
        *((flag, 10**9, f"{flag} is 1000000000, and the limit is") for flag in ("--n_layer", "--n_embd", "--lora")),
        ("--batch_size", 10**9, "the run needs at least"),
    ],
)
def test_an_absurd_flag_is_refused_under_caps(start, tiny, tmp_path, flag, size, said):
    assert said in start(*tiny, flag, size, "--out", tmp_path, prelude=CAPS).ends_with(2).err


def test_accumulation_does_not_make_an_absurd_batch_fit(start, gpt2_run, text, tmp_path):
    command = start("tune", gpt2_run, "--data", text, "--batch_size", 2 * 10**9, "--out", tmp_path, prelude=CAPS)
    assert "give a lower --batch_size" in command.ends_with(2).err


@pytest.mark.parametrize(
    ("source", "name", "size"),
    [
        ("gpt2", "n_layer", 10**6),
        ("families/gemma2", "num_hidden_layers", 10**12),
        ("families/gemma2", "head_dim", 10**9),
        pytest.param("llama3", "rope_theta", 10**400, id="no float"),
        ("../store/stored/run_v1", "n_layer", 10**12),
    ],
)
def test_an_absurd_size_in_a_models_file_is_refused_under_caps(start, tmp_path, source, name, size):
    folder = shutil.copytree(PRETRAINED / source, tmp_path / "model")
    file = next(path for path in (folder / "config.json", folder / "jsparse_run.json") if path.exists())
    values = json.loads(file.read_text())
    values.get("settings", values)[name] = size
    file.write_text(json.dumps(values))
    assert f"{name} is 1000000" in start("sample", folder, prelude=CAPS).ends_with(2).err


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [
        ("model", "use_rope", [1]),
        ("model", "n_embd", 4.5),
        ("model", "n_head", "2"),
        ("saved_tokenizer", "from_base", 1),
    ],
)
def test_a_value_of_the_wrong_type_in_an_exports_header_is_damage(tmp_path, part, name, value):
    with safetensors.safe_open(source := STORED / "checksums_v1.safetensors", "numpy") as opened:
        header = json.loads(opened.metadata()["jsparse"])
    header[part][name] = value
    safetensors.numpy.save_file(safetensors.numpy.load_file(source), tmp_path / "m", {"jsparse": json.dumps(header)})
    with pytest.raises(ValueError, match="damaged"):
        content(tmp_path / "m")


def test_a_row_of_metrics_that_could_not_be_written_again_is_passed_over(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": NaN}\n{"step": 2, "loss": 1e999}\n{"step": 3}\n')
    assert read_rows(tmp_path) == [{"step": 3}]


@pytest.mark.slow
def test_a_record_whose_objects_are_no_names_refuses_a_resume(tmp_path, refusal):
    record = json.loads((STORED / "window_v2" / "jsparse_run.json").read_text()) | {"objects": [[]]}
    (tmp_path / "jsparse_run.json").write_text(json.dumps(record))
    with contextlib.chdir(STORED):
        assert "cannot resume" in refusal("tune", "--out", tmp_path, "--resume")


def test_a_gguf_file_is_named_as_such(tmp_path, refusal, text):
    (tmp_path / "model.gguf").write_bytes(b"GGUF\x03\0\0\0".ljust(64, b"\0"))
    for words in (
        ["sample"],
        ["tune", "--data", text, "--out", tmp_path / "run"],
        ["export", "--out", tmp_path / "hf"],
    ):
        assert "model.gguf is a GGUF file" in refusal(words[0], tmp_path / "model.gguf", *words[1:])


def test_commands_say_what_is_wrong_with_a_run(refusal, tmp_path):
    assert "is not a run" in refusal("eval", tmp_path)
    run = shutil.copytree(STORED / "run_v1", tmp_path / "run")
    shutil.rmtree(run / "checkpoints")
    with contextlib.chdir(STORED):
        assert "in another folder" in refusal("train", "--out", run, "--resume", "--learning_rate", 0.123)
    assert "no checkpoint yet" in refusal("sample", run)
    (run / "jsparse_run.json").write_text('{"version": 99}')
    assert "version 99" in refusal("export", run, "--out", tmp_path / "model")
    (run / "jsparse_run.json").write_text('{"vers')
    assert "jsparse_run.json is damaged" in refusal("train", "--out", run, "--resume")
