"""What a tuned model owes to its base: its types, its untrained weights, its zeros, and the base's safety."""

import json
import re
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jsparse
from jsparse.config.methods import Window
from jsparse.config.training import Execution, Optimizer
from jsparse.io.delta import Base, fingerprint
from jsparse.io.tensors import Tensors, bfloat16
from jsparse.runs.jobs import language_job
from jsparse.runs.pruned_source import check_zeros_stay
from jsparse.runs.settings import resolve
from jsparse.store.checkpoints import Checkpoints
from jsparse.store.export import as_in_base
from jsparse.store.folder import read_record
from jsparse.store.kept_tokens import run_dataset
from jsparse.store.sources import open_source
from jsparse.tasks.language import LanguageTask
from jsparse.training.trainer import Trainer
from tests.store.samples import LLAMA, ONE_CPU, PIECES, STORED, bits, export, tensors_in, weights_of, write_base

BRIEF = {"steps": 2, "batch_size": 2, "block_size": 16, "eval_interval": 1, "save_interval": 1}
UP, TABLE = "model.layers.0.mlp.up_proj.weight", "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def tuned(text, tmp_path_factory):
    """`first` has trained one window of the float32 `wide`, and `second` the same of `first`. `lora` is of `narrow`."""
    folder = tmp_path_factory.mktemp("private-project")
    paths = SimpleNamespace(**{name: folder / name for name in ("wide", "narrow", "first", "second", "lora")})
    write_base(paths.wide, "float32"), write_base(paths.narrow, bfloat16())
    settings, window = {"data": text, **BRIEF, **ONE_CPU}, {"active_fraction": 0.25, "reselect_interval": 9}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JSPARSE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        jsparse.tune(paths.narrow, lora=2, out=paths.lora, **settings)
        jsparse.tune(paths.wide, out=paths.first, **settings, **window)
        jsparse.tune(paths.first, out=paths.second, **settings, **window)
    return paths


@pytest.mark.parametrize("run", ["first", "second"])
@pytest.mark.parametrize("form", ["hf", "safetensors", "delta"])
def test_what_never_trained_leaves_a_float32_base_bit_for_bit(tuned, run, form, tmp_path):
    out = export(getattr(tuned, run), tmp_path / "export", "--format", form)
    after, before = tensors_in(export(out, tmp_path / "hf")), tensors_in(tuned.wide)
    assert {tensor.dtype.name for tensor in after.values()} == {"float32"}
    for table in (TABLE, "lm_head.weight"):
        np.testing.assert_array_equal(after[table], before[table])
    assert 0 < (after[UP] != before[UP]).any(axis=0).sum() <= 16 // 4
    assert (tmp_path / "hf" / "tokenizer.model").read_bytes() == PIECES


def test_what_never_trained_leaves_a_float16_base_as_it_came(tmp_path):
    before = open_source(base := write_base(tmp_path / "base", "float16")).own_weights()
    held = {name: tensor.astype(bfloat16()) for name, tensor in before.items()}
    held["tok_emb.weight"][3], held["lm_head.weight"][0] = 7, 1e6
    held = Tensors(before.shapes, held.get)
    after = as_in_base(held, Base(str(base), fingerprint(before)), LLAMA, print, rounds_to=["float16"])
    wanted = before["tok_emb.weight"].copy()
    wanted[3] = 7
    assert after["tok_emb.weight"].tobytes() == wanted.tobytes()
    with pytest.raises(ValueError, match="too large for float16; give `dtype` float32"):
        after["lm_head.weight"]


def test_an_update_too_small_for_bfloat16_survives_the_export_on_average():
    held = Tensors({"m": (200, 200)}, lambda name: np.repeat(np.float32([[1], [1 + 2**-10]]), 100, 0).repeat(200, 1))
    after = as_in_base(held, Base("", "", types={"m": "bfloat16"}), LLAMA, print, rounds_to=["bfloat16"])
    assert after["m"].dtype == bfloat16() and after["m"].tobytes() == after["m"].tobytes()
    untrained, trained = np.split(after["m"].astype("float64"), 2)
    assert (untrained == 1).all() and set(trained.flat) == {1, 1 + 2**-7}
    assert trained.mean() - 1 == pytest.approx(2**-10, rel=0.1)


def test_a_lora_export_has_its_bases_type_and_float32_on_request(tuned, run_at, tmp_path):
    run, before = tuned.lora, tensors_in(tuned.narrow)["model.layers.0.mlp.down_proj.weight"]
    arrays, layer = run_at(run).arrays(2), "params.blocks.0.mlp.c_proj"
    merged = before.astype("float32") + arrays[f"{layer}.lora_b"] @ arrays[f"{layer}.lora_a"]
    for flags, dtype in (([], bfloat16()), (["--dtype", "float32"], np.dtype("float32"))):
        out = export(run, tmp_path / dtype.name, "--step", "last", *flags)
        config, tensors = json.loads((out / "config.json").read_text()), tensors_in(out)
        assert {config["dtype"], config["torch_dtype"], *(t.dtype.name for t in tensors.values())} == {dtype.name}
        exported = tensors["model.layers.0.mlp.down_proj.weight"].astype("float32")
        np.testing.assert_allclose(exported, merged, rtol=2**-7 if dtype == bfloat16() else 0)
        np.testing.assert_array_equal(tensors[TABLE], tensors_in(tuned.narrow)[TABLE].astype(dtype))
        assert (out / "tokenizer.model").read_bytes() == PIECES


def test_a_lora_run_has_its_exports_matrices_when_it_is_sampled_or_tuned_further_in_bfloat16(tuned, text, tmp_path):
    name, folder = "blocks.0.mlp.c_proj.weight", export(tuned.lora, tmp_path / "hf")
    exported = weights_of(folder)[name]
    assert (exported != weights_of(tuned.lora)[name].astype(bfloat16())).any()
    sampled = jsparse.load(tuned.lora, dtype="bfloat16").model.blocks[0].mlp.c_proj.weight[...]
    request = resolve({"init_from": tuned.lora, "data": text, "out": tmp_path / "run", "method": "window"}, "tune")
    job = language_job(request, None, run_dataset(request.config, request.out, None), print)
    for matrix in (sampled, job.first_weights()[name]):
        np.testing.assert_array_equal(np.asarray(matrix, np.float32), np.float32(exported))


def test_a_delta_holds_no_local_path_and_finds_its_base_here_or_beside_it(tuned, tmp_path, monkeypatch):
    delta = export(tuned.lora, tmp_path / "shared" / "my.delta")
    assert b"private-project" not in delta.read_bytes()
    wanted = bits(weights_of(tuned.lora))
    assert bits(weights_of(delta)) == wanted
    monkeypatch.setenv("JSPARSE_CACHE_DIR", str(tmp_path / "another machine"))
    with pytest.raises(ValueError, match=r"needs its base, which `base` can point to .*narrow does not exist"):
        weights_of(delta)
    shutil.copytree(tuned.narrow, delta.with_name("narrow"))
    assert bits(weights_of(delta)) == wanted


def test_the_checkpoint_that_is_a_base_stays_and_serves_when_another_becomes_the_best(tuned, tmp_path, run_at):
    base = run_at(shutil.copytree(tuned.first, tmp_path / "first"))
    delta = export(tuned.second, tmp_path / "my.delta", "--base", base.path)
    step = min((row["val_loss"], row["step"]) for row in base.rows if row["step"])[1]
    assert open_source(delta).delta.base.step == step
    shutil.copytree(base.checkpoint(3 - step), base.checkpoint(3))
    with (base.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "loss": 1.0, "val_loss": 1.0}\n')
    Checkpoints(base.path).prune(lambda steps: [3])
    assert (base.checkpoints, jsparse.load(base.path).step) == ([str(step), "3"], 3)
    assert bits(weights_of(delta)) == bits(weights_of(tuned.second))


def test_a_base_whose_step_is_not_on_record_is_found_among_the_checkpoints(tuned, tmp_path):
    run = shutil.copytree(tuned.second, tmp_path / "run")
    for step in (1, 2):
        weights = open_source(tuned.first, step=step).own_weights()
        record = {"version": 1, "name": str(tuned.first), "fingerprint": fingerprint(weights)}
        (run / "jsparse_base.json").write_text(json.dumps(record))
        delta = export(run, tmp_path / f"{step}.delta")
        assert bits(weights_of(delta)) == bits(weights_of(run))


def test_no_export_replaces_the_last_copy_of_a_base_that_deltas_need(tuned, tmp_path, refusal):
    def refused(run, out):
        before = (out / "model.safetensors").read_bytes()
        assert "a base that deltas need" in refusal("export", run, "--format", "hf", "--out", out)
        assert (out / "model.safetensors").read_bytes() == before

    refused(tuned.second, tuned.wide)  # The base of its base.
    copy = write_base(tmp_path / "copy", bfloat16())
    export(tuned.lora, tmp_path / "my.delta", "--base", copy)
    refused(tuned.first, moved := copy.rename(tmp_path / "moved"))  # That of another run's delta, wherever it is.
    export(tuned.lora, moved)  # This run knows of another copy.


def test_dtype_float32_keeps_a_float32_base_unrounded_and_asks_for_full_products():
    def trainer(dtype):
        sparsity = Window(0.25)
        execution = Execution(device="cpu", dtype=dtype, data_parallel=1)
        return Trainer(LanguageTask(LLAMA, 16), sparsity, Optimizer(), execution, batch_size=1, steps=8)

    for dtype, full in (("float32", True), ("auto", False)):
        with jax.default_matmul_precision("default"):
            built = trainer(dtype)
            products = re.findall("dot_general.*", built.lower(built.method.variant(0)).as_text())
        assert {"HIGHEST" in product for product in products} == {full}
        matrices = {leaf.dtype.name for leaf in built.abstract_state.params.values() if leaf.ndim == 2}
        assert matrices == {"float32" if full else "bfloat16"}


def test_a_float32_run_of_an_earlier_release_goes_on_with_its_matrices_in_bfloat16(tmp_path):
    record = json.loads((STORED / "window_v2" / "jsparse_run.json").read_text())
    record["settings"]["dtype"] = "float32"
    (tmp_path / "jsparse_run.json").write_text(json.dumps(record))
    execution = read_record(tmp_path).config.execution
    assert (execution.dtype, execution.rests_in_float32) == ("float32", False)


def test_tune_of_a_lora_run_goes_on_with_lora_unless_it_is_told_otherwise(tuned):
    def config(source=tuned.lora, **given):
        return resolve({"init_from": source, "out": "new", **given}, "tune").config

    assert config() == config(lora=2)
    assert (config().method.lora, config(lora=4).method.lora) == (2, 4)
    assert config(method="window").method == config(tuned.first).method


def two_of_four(name, tensor):
    return tensor * (np.arange(tensor.shape[-1]) % 4 < 2) if ".mlp." in name else tensor


def one_block_of_all(name, tensor):
    return tensor * (np.arange(len(tensor)) < 16)[:, None] if ".c_" in name else tensor


@pytest.mark.parametrize(
    ("change", "words", "advice"),
    [
        (two_of_four, "tune", "jsparse prune .*base --density 0.5, or"),
        (two_of_four, "tune --lora 2", "jsparse prune .*base --density 0.5, or"),
        (two_of_four, "train --init_from", "jsparse prune .*base --density 0.5, or"),
        (one_block_of_all, "tune", "--density 0.25 --weight_block 16 --sparse_layers all,"),
        (one_block_of_all, "prune --density 0.25", "give --sparse_layers all to keep them"),
    ],
)
def test_a_run_that_would_fill_in_a_pruned_models_zeros_is_refused(change, words, advice, text, tmp_path, refusal):
    base = write_base(tmp_path / "base", bfloat16(), change)
    assert re.search(advice, refusal(*words.split(), base, "--data", text, "--out", tmp_path / "run"))


def test_a_sparse_run_is_refused_too_and_a_layer_that_begins_at_zero_is_not(text, tmp_path, refusal):
    run = shutil.copytree(STORED / "sparse_v2", tmp_path / "sparse")
    assert "would fill in its zeros" in refusal("tune", run, "--data", text, "--out", tmp_path / "run")
    fresh = write_base(tmp_path / "base", "float32", lambda name, tensor: tensor * ("c_proj" not in name))
    for source, given in ((fresh, {}), (run, {"weight_density": 1})):
        request = resolve({"init_from": source, "out": "new", **given}, "train")
        assert not request.config.pruning.prunes
        check_zeros_stay(request.config, request.source, request.given)


@pytest.mark.slow
def test_the_command_that_is_advised_keeps_every_zero(text, tmp_path):
    base = write_base(tmp_path / "base", bfloat16(), two_of_four)
    jsparse.prune(base, density=0.5, data=text, out=tmp_path / "run", **BRIEF, **ONE_CPU)
    after, before = tensors_in(export(tmp_path / "run", tmp_path / "hf")), tensors_in(base)
    assert (after[UP] != before[UP]).any()
    for name, tensor in after.items():
        np.testing.assert_array_equal(tensor == 0, before[name] == 0)
