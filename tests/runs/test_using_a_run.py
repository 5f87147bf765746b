"""`jsparse eval`, `sample`, `export` and `info`, `--init_from`, and the files that earlier versions stored."""

import json
import math
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.special
from flax import nnx

from jsparse import read_nfv1, write_nfv1
from jsparse.cli.main import main
from jsparse.formats.parameters import build_model
from jsparse.training.origins import describe
from jsparse.training.weights import load_weights

STORED = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def exports(finished, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    main(["export", str(finished.path), "--out", str(folder / "model.safetensors")])
    main(["export", str(finished.path), "--format", "nfv1", "--out", str(folder / "model.bin")])
    return {"safetensors": folder / "model.safetensors", "nfv1": folder / "model.bin", "run": finished.path}


def logits_of(run, ids):
    config = describe(run).model
    model = build_model(config, load_weights(run, config, print), "float32")
    return np.asarray(nnx.jit(lambda model: model(np.array([ids])))(model)[0], np.float64)


def test_eval_gives_the_runs_own_validation_loss(start, finished):
    result = json.loads(start("eval", finished.path, "--json").ends_with(0).out)
    assert result["loss"] == pytest.approx(finished.rows[-1]["val_loss"], rel=1e-6)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))


def test_eval_of_a_text_is_the_mean_cross_entropy_of_its_tokens(start, finished, tmp_path):
    (tmp_path / "short.txt").write_text("9 green walls")
    ids = [*b"9 green walls", 256]
    expected = -scipy.special.log_softmax(logits_of(finished.path, ids[:-1]), axis=1)[range(13), ids[1:]].mean()
    words = start("eval", finished.path, "--data", tmp_path / "short.txt").ends_with(0).out.split()
    assert words[::2] == ["loss", "perplexity"]
    assert float(words[1]) == pytest.approx(expected, abs=1e-4)


def test_sample_continues_the_prompt_and_prints_no_terminal_escape(start, finished):
    prompt = "\x1b[2J[b] green"
    command = start("sample", finished.path, "--prompt", prompt, "--temperature", 0, "--max_new_tokens", 1)
    likeliest = chr(logits_of(finished.path, list(prompt.encode()))[-1].argmax())
    assert command.ends_with(0).out == f"\\x1b[2J[b] green{likeliest}\n"


def test_the_seed_decides_the_sample(start, finished):
    first, again, other = (
        start("sample", finished.path, "--top_k", 8, "--seed", s).ends_with(0).out for s in (1, 1, 2)
    )
    assert first == again != other


def test_exports_hold_the_checkpoints_weights_without_padding(exports, finished):
    arrays = finished.arrays(30)
    weights = {name.removeprefix("params."): array for name, array in arrays.items() if name.startswith("params.")}
    for tensors in (safetensors.numpy.load_file(exports["safetensors"]), read_nfv1(exports["nfv1"])):
        assert tensors.keys() == weights.keys()
        assert tensors["tok_emb.weight"].shape == tensors["lm_head.weight"].shape == (257, 16)
        for name, tensor in tensors.items():
            np.testing.assert_array_equal(tensor, weights[name][:257])


@pytest.mark.parametrize("kind", ["run", "safetensors", "nfv1"])
def test_init_from_starts_at_the_same_weights(start, tiny, exports, finished, tmp_path, run_at, kind):
    model = tiny[3:] if kind == "nfv1" else ["--batch_size", 4]
    still = ["--steps", 1, "--learning_rate", 1e-30, "--val_fraction", 0]
    start(*tiny[:3], *model, *still, "--init_from", exports[kind], "--out", tmp_path).ends_with(0)
    arrays = run_at(tmp_path).arrays(1)
    for name, array in finished.arrays(30).items():
        if name.startswith("params."):
            np.testing.assert_array_equal(arrays[name], array)


def test_init_from_names_what_does_not_fit(refusal, tiny, exports, tmp_path):
    def refused(origin, *flags):
        return refusal(*tiny, "--out", tmp_path / "run", "--init_from", origin, *flags)

    assert "--n_head 4 (it was 2)" in refused(exports["safetensors"], "--n_head", 4)
    assert "pos_emb.weight is [16, 16] and not [8, 16]" in refused(exports["run"], "--block_size", 8)
    assert "pos_emb.weight is not in the model" in refused(exports["nfv1"], "--use_rope")
    *kept, (lost, _) = read_nfv1(exports["nfv1"]).items()
    write_nfv1(tmp_path / "between.nfv1", dict(kept))
    assert f"between.nfv1 does not fit the model: {lost} is missing" in refused(tmp_path / "between.nfv1")
    for kind in ("nfv1", "safetensors"):
        (tmp_path / f"cut.{kind}").write_bytes(exports[kind].read_bytes()[:-5])
        assert f"cut.{kind} is cut off" in refused(tmp_path / f"cut.{kind}")


def test_commands_say_what_is_wrong_with_a_run_and_replace_no_other_file(refusal, unfinished, text, tmp_path):
    assert "is not a run" in refusal("eval", tmp_path)
    assert "--top_p must" in refusal("sample", unfinished.path, "--top_p", 0)
    assert "is not an export" in refusal("export", unfinished.path, "--out", text)
    shutil.rmtree(unfinished.path / "checkpoints")
    assert "no checkpoint yet" in refusal("sample", unfinished.path)
    (unfinished.path / "jsparse_run.json").write_text('{"version": 2}')
    assert "version 2" in refusal("export", unfinished.path, "--out", tmp_path / "model")
    (unfinished.path / "jsparse_run.json").write_text('{"vers')
    assert "jsparse_run.json is damaged" in refusal("train", "--out", unfinished.path, "--resume")


def test_info_names_the_versions_and_devices(capsys):
    main(["info", "--json"])
    facts = json.loads(capsys.readouterr().out)
    assert facts["jax"] == jax.__version__
    assert facts["devices"] == f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    assert facts["kernels"] == ("triton" if jax.default_backend() == "gpu" else "xla")


def test_a_stored_run_of_version_1_resumes_to_the_end_that_it_reached_then(start, tmp_path, run_at):
    run = run_at(shutil.copytree(STORED, tmp_path / "stored") / "run_v1")
    rows = run.untimed_rows
    command = start("train", "--out", "run_v1", "--resume", folder=run.path.parent).ends_with(0)
    assert "Resuming after step 2" in command.out
    assert len(rows) == 4
    assert run.untimed_rows == [pytest.approx(row, rel=1e-4) for row in rows]


@pytest.mark.parametrize("name", ["weights_v1.safetensors", "weights_v1.nfv1"])
def test_stored_exports_of_version_1_hold_the_stored_runs_weights(run_at, name):
    config, arrays = describe(STORED / "weights_v1.safetensors").model, run_at(STORED / "run_v1").arrays(2)
    assert (config.n_embd, config.weight_tying) == (4, True)
    for tensor, weight in load_weights(STORED / name, config, print).items():
        np.testing.assert_array_equal(weight, arrays[f"params.{tensor}"])
