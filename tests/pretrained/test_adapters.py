"""PEFT's adapters in and out, against those that `make_adapters.py` stored.

If `TRANSFORMERS_PYTHON` names a Python that has PEFT, that also loads what a run of each family exports.
"""

import json
import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jsparse
from jsparse.config.settings import flatten
from jsparse.io.adapters import merged, pairs_in
from jsparse.io.parameters import abstract_model
from jsparse.models.lora_targets import lora_spec
from jsparse.runs.lora_start import lora_start
from jsparse.runs.settings import resolve
from tests.store.samples import ONE_CPU, export, tensors_in, weights_of

HERE = Path(__file__).parent
NAMES = sorted({name.split("/")[0] for name in zipfile.ZipFile(HERE / "adapters.zip").namelist()})
OF_FAMILIES = [name for name in NAMES if name == "gpt2" or (HERE / "families" / name).is_dir()]
CHANGE_MATRICES = "biases", "dora", "dora_by_head", "dora_transposed"
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
Q_PROJ = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.fixture
def adapter(tmp_path, monkeypatch):
    """`adapter("qwen2", r=3)` gives that adapter's folder with these settings. Its base is a path from here."""
    monkeypatch.chdir(HERE)

    def adapter(name, **changes):
        with zipfile.ZipFile(HERE / "adapters.zip") as archive:
            archive.extractall(tmp_path, [file for file in archive.namelist() if file.startswith(f"{name}/")])
        (tmp_path / name / CONFIG).write_text(json.dumps(settings_of(tmp_path / name) | changes))
        return tmp_path / name

    return adapter


def settings_of(folder):
    return json.loads((folder / CONFIG).read_text())


@jax.jit
def forward(model, tokens):
    return model(tokens)


def assert_gives_pefts_logits(source, folder):
    with np.load(folder / "reference.npz") as reference:
        logits = forward(jsparse.load(source, dtype="float32").model, reference["tokens"])
        np.testing.assert_allclose(logits[0, -2:], reference["logits"], rtol=0, atol=1e-4)


def products(folder):
    """Return what PEFT adds to each module, for an adapter without patterns."""
    tensors, settings = load_file(folder / WEIGHTS), settings_of(folder)
    return {
        key.removesuffix(".lora_A.weight"): settings["lora_alpha"]
        / settings["r"]
        * tensors[key.replace("_A.", "_B.")]
        @ a
        for key, a in tensors.items()
        if key.endswith(".lora_A.weight")
    }


@pytest.mark.parametrize("name", NAMES)
def test_an_adapter_gives_pefts_logits_and_so_do_its_exports(name, adapter, tmp_path):
    folder = adapter(name)
    assert_gives_pefts_logits(folder, folder)
    if name in CHANGE_MATRICES:
        with pytest.raises(ValueError, match=r"is no PEFT adapter of .* give `format` hf"):
            jsparse.load(folder).export(tmp_path / "again", "peft")
    else:
        assert_gives_pefts_logits(export(folder, tmp_path / "again", "--format", "peft"), folder)
    if name in OF_FAMILIES:
        ours, theirs = products(tmp_path / "again"), products(folder)
        assert ours.keys() == {key for key in theirs if "vis" not in key and "projector" not in key}
        for key, product in ours.items():
            np.testing.assert_allclose(product, theirs[key], atol=1e-6)
    else:
        assert_gives_pefts_logits(export(folder, tmp_path / "merged", "--dtype", "float32"), folder)


@pytest.mark.parametrize(
    ("name", "given", "wanted"),
    [
        ("mistral", {}, {"lora": 2, "lora_alpha": 3, "lora_targets": ()}),
        ("phi3", {"lora": 5}, {"lora": 5, "lora_alpha": 7.5, "lora_targets": ()}),
        ("gpt_neox", {"lora_alpha": 1}, {"lora": 2, "lora_alpha": 1, "lora_targets": ()}),
        ("patterns", {}, {"lora": 2, "lora_alpha": pytest.approx(3 * 2**0.5), "lora_targets": ("q_proj", "v_proj")}),
        ("one_block", {}, {"lora": 2, "lora_targets": ("q_proj",)}),
        ("tied_head", {"lora_targets": "all-linear"}, {"lora": 2}),
        ("dora", {}, {"lora": 2}),
        ("mistral", {"lora_targets": "down_proj"}, {"lora_targets": ("down_proj",)}),
        ("gemma4", {}, {"lora": 2, "lora_targets": ()}),
        ("qwen3_5", {"lora": 1}, {"lora": 1}),
        ("shared_expert", {}, {"lora_targets": ("q_proj", "shared_expert.down_proj", "shared_expert.gate_proj")}),
    ],
)
def test_a_lora_run_begins_as_the_adapter_and_trains_the_pairs_that_it_can_hold(name, given, wanted, adapter):
    settings = {"init_from": adapter(name), "out": "new", "tokenizer": "bytes", "dtype": "float32"}
    request, notes = resolve(settings | given, "tune"), []
    config, frozen, adapters, in_base = lora_start(request.config, request.source, request.given, notes.append)
    assert {key: flatten(config.method)[key] for key in wanted} == wanted
    weights = dict(frozen.own_weights())
    for weight, parts in lora_spec(config.method).adapted_weights(abstract_model(config.model, "float32")).items():
        if weight.replace("weight", "lora_a") in adapters:
            weights[weight] = merged(weights[weight], pairs_in(adapters, weight, parts), config.method.scale)
    for weight, tensor in request.source.own_weights().items():
        np.testing.assert_allclose(np.float32(weights[weight]), np.float32(tensor), atol=1e-6)
    is_merged = name == "dora" or given in ({"lora": 1}, {"lora_targets": "down_proj"})
    assert bool(notes) == is_merged == ("blocks.1.attn.c_attn.weight" not in in_base and len(in_base) < len(weights))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"peft_type": None}, "peft_type is missing"),
        ({"task_type": "SEQ_CLS"}, "task_type is 'SEQ_CLS'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"lora_bias": True}, "lora_bias is True, which jsparse cannot reproduce"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens is [3]"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication is"),
        ({"use_something_new": True}, "use_something_new is True"),
        ({"lora_alpha": "16"}, "lora_alpha must be of type float"),
        ({"r": 0}, "r must be a whole number"),
        ({"r": 3}, "do not belong together"),
        ({"use_dora": True}, "lacks model.layers.0.self_attn.q_proj.lora_magnitude_vector"),
        ({"target_modules": ["q_proj"]}, "which adapter_config.json leaves out"),
        ({"target_modules": [1]}, "target_modules must be a list of names"),
        ({"target_modules": "(q_proj"}, "cannot be matched"),
        ({"target_modules": "(?:(?:.|.|.)+)+\\d{9}"}, "cannot be matched (regex timed out)"),
        ({"modules_to_save": ["lm_head"]}, "lacks lm_head.weight"),
        ({"trainable_token_indices": [3]}, "lacks model.embed_tokens.token_adapter"),
        ({"base_model_name_or_path": None}, "which --base can point to (its adapter_config.json has no base_model"),
        ({"base_model_name_or_path": "./gone"}, "needs its base, which --base can point to"),
        ({"base_model_name_or_path": "./families/qwen2"}, "is not an adapter of"),
        ({"base_model_name_or_path": "./gpt2"}, "for which that has no place"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused_by_name(changes, message, adapter, refusal, tmp_path):
    assert message in refusal("export", adapter("mistral", **changes), "--out", tmp_path / "merged")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{Q_PROJ}.lora_B.weight"), "lacks model.layers.1.self_attn.q_proj.lora_B.weight"),
        (lambda t: [t.pop(key) for key in list(t) if ".layers.1." in key], "lacks model.layers.1."),
        (lambda t: t.clear(), "holds nothing"),
        (lambda t: t[f"{Q_PROJ}.lora_B.weight"].fill(np.nan), "is not finite"),
        (lambda t: t.update({f"{Q_PROJ}.lora_B.weight": np.zeros((32, 2), np.int8)}), "has type I8"),
        (lambda t: t.update({"base_model.model.score.weight": np.zeros((2, 16))}), "holds 'score.weight'"),
    ],
)
def test_damaged_tensors_are_refused(change, message, adapter, refusal, tmp_path):
    tensors = load_file((folder := adapter("mistral")) / WEIGHTS)
    change(tensors)
    save_file(tensors, folder / WEIGHTS)
    assert message in refusal("export", folder, "--out", tmp_path / "merged")


@pytest.mark.parametrize(("name", "count"), [("regex", 1), ("gemma3_text", 0)])
def test_pairs_for_a_tower_are_not_dropped_silently(name, count, adapter, tmp_path):
    notes = []
    jsparse.load(adapter(name), log=notes.append).export(tmp_path / "merged")
    assert sum("adapts a vision or audio tower" in note for note in notes) == count


def test_a_cut_file_a_pickle_and_an_adapter_as_its_own_base_are_refused(adapter, refusal, tmp_path):
    words = "export", (folder := adapter("mistral")), "--out", tmp_path / "merged"
    assert "is an adapter itself" in refusal(*words, "--base", folder)
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9])
    assert "is cut off" in refusal(*words)
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    assert "a pickle such as adapter_model.bin is never loaded" in refusal(*words)


def test_an_adapter_and_its_base_come_from_the_hubs_cache_at_the_revision_that_it_names(adapter, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    folder = adapter("mistral", base_model_name_or_path="one/adapted-base", revision="v1")
    for name, files, revision in (("adapted-base", HERE / "families/mistral", "v1"), ("adapter", folder, "main")):
        cache, commit = tmp_path / "hub" / f"models--one--{name}", str(len(revision)) * 40
        shutil.copytree(files, cache / "snapshots" / commit)
        (cache / "snapshots" / commit / ".gitattributes").touch()
        (cache / "refs").mkdir()
        (cache / "refs" / revision).write_text(commit)
    assert_gives_pefts_logits("one/adapter", folder)
    again = settings_of(export("one/adapter", tmp_path / "again", "--format", "peft"))
    assert (again["base_model_name_or_path"], again["revision"]) == ("one/adapted-base", "2" * 40)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gpt_neox_serial", {"lora_alpha": 5, "lora_targets": ["k_proj", "v_proj", "dense"]}),
        *(pytest.param(name, {}, marks=pytest.mark.slow) for name in ("gpt2", "phi3")),
        pytest.param("gpt2", {"train_embeddings": True, "lora_targets": "mlp.c_proj"}, marks=pytest.mark.slow),
        pytest.param("qwen2", {"train_tokens": [3, 5]}, marks=pytest.mark.slow),
        *(
            (name, {"lora_targets": ["q_proj", "o_proj"]} if "moe" in name or name == "gpt_oss" else {})
            for name in OF_FAMILIES
            if "TRANSFORMERS_PYTHON" in os.environ
        ),
    ],
)
def test_a_runs_adapter_adds_to_each_module_what_its_merged_export_has(name, flags, bases, text, tmp_path):
    base = shutil.copytree(HERE / name if name == "gpt2" else HERE / "families" / name, tmp_path / "base")
    shutil.copy(bases / "gpt2" / "tokenizer.json", base)
    settings = {"lora": 2, "learning_rate": 0.05, "steps": 2, "block_size": 16, "batch_size": 2, "val_fraction": 0}
    run = jsparse.tune(base, data=text, out=tmp_path / "run", eval_at_start=False, **settings, **flags, **ONE_CPU)
    folder = export(run.path, tmp_path / "adapter", "--format", "peft")
    for weight, tensor in weights_of(run.path).items():
        np.testing.assert_allclose(np.float32(weights_of(folder)[weight]), np.float32(tensor), atol=1e-6)
    if python := os.environ.get("TRANSFORMERS_PYTHON"):
        tokens = np.arange(5, 25)[None]
        logits = forward(jsparse.load(run.path, dtype="float32").model, tokens)
        np.savez(folder.with_suffix(".npz"), base=str(base), tokens=tokens, logits=logits)
        subprocess.run([python, HERE / "make_adapters.py", folder], check=True)
        return
    before, after = tensors_in(base), tensors_in(export(run.path, tmp_path / "merged", "--dtype", "float32"))
    added = {f"{key.removeprefix('base_model.model.')}.weight": value for key, value in products(folder).items()}
    assert all(np.abs(product).max() > 1e-3 for product in added.values())
    saved = [key.removeprefix("base_model.model.").partition(".token_a")[0] for key in load_file(folder / WEIGHTS)]
    for key, tensor in after.items():
        if not key.endswith("bias") and key not in saved and key.removesuffix(".weight") not in saved:
            product = added.pop(key, np.zeros(()))
            product = product.T if settings_of(folder)["fan_in_fan_out"] else product
            np.testing.assert_allclose(tensor, np.float32(before[key]) + product, atol=1e-6)
    assert not added
