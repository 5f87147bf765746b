"""Hugging Face folders, against those that Transformers wrote and what llama.cpp, Ollama and vLLM look for."""

import dataclasses
import json
import shutil
import time
from pathlib import Path

import pytest
import safetensors

import jsparse
from jsparse import GPTConfig
from jsparse.io import hub_export
from jsparse.io.hub_config import hub_settings, parse_config
from jsparse.io.tensors import Tensors
from jsparse.store.sources import open_source

HERE = Path(__file__).parent
GPT2 = GPTConfig(use_head_bias=False)
LLAMA = GPTConfig(use_head_bias=False, use_rope=True, use_swiglu=True, norm="rms")
FULL, SLIDING = "full_attention", "sliding_attention"
TEMPLATE = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
END = {"content": "</s>", "special": True} | dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
PIECES = b"\n\x03\xff\x00a stand-in"


def export(name, folder, change=lambda tensors: tensors):
    config = open_source(HERE / name).model
    tensors = change(open_source(HERE / name).own_weights())
    hub_export.write_hub_folder(folder, tensors, config, {"tokenizer.json": b"{}"}, begin_id=1, stop_ids=[2])
    return folder


def tensors_in(folder):
    """By name: the file, and the type, shape and bytes."""
    return {
        name: (path.name, tensor)
        for path in folder.glob("*.safetensors")
        for name, tensor in safetensors.deserialize(path.read_bytes())
    }


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["gpt2", "llama3", "llama_biased"])
def test_the_tensors_and_settings_are_those_that_transformers_wrote(name, tmp_path):
    folders = export(name, tmp_path / "out"), HERE / name
    ours, theirs = ({name: tensor for name, (_, tensor) in tensors_in(folder).items()} for folder in folders)
    assert ours == theirs
    ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in folders)
    assert ours.keys() - theirs.keys() <= {"torch_dtype", "rope_theta", "rope_scaling", "n_ctx"}
    assert all(
        ours[key] == theirs[key] for key in ours.keys() & theirs.keys() if not key.endswith(("token_id", "version"))
    )
    assert ours["transformers_version"] == "5.0.0"
    assert parse_config(ours) == parse_config(theirs)
    assert json.loads((folders[0] / "generation_config.json").read_text()) == {"bos_token_id": 1, "eos_token_id": 2}
    assert len({path.stat().st_mode for path in folders[0].iterdir()}) == 1


def test_a_large_model_is_sharded_with_a_true_index_and_replaces_an_earlier_export(tmp_path, monkeypatch):
    whole = tensors_in(export("llama3", tmp_path / "out"))
    monkeypatch.setattr(hub_export, "SHARD_BYTES", 4000)
    shards = tensors_in(export("llama3", tmp_path / "out"))
    index, theirs = (
        json.loads((f / "model.safetensors.index.json").read_text()) for f in (tmp_path / "out", HERE / "llama3")
    )
    assert index["weight_map"] == {name: file for name, (file, _) in shards.items()}
    assert index["metadata"]["total_size"] == theirs["metadata"]["total_size"]
    assert all(shards[name][1] == tensor for name, (_, tensor) in whole.items())
    for file in set(index["weight_map"].values()):
        assert sum(len(tensor["data"]) for where, tensor in shards.values() if where == file) <= 4000
    assert not (tmp_path / "out" / "model.safetensors").exists()


def test_a_failed_export_leaves_the_earlier_one(tmp_path):
    def failing(tensors):
        return Tensors(tensors.shapes, lambda name: 1 / 0 if name == "tok_emb.weight" else tensors[name])

    export("gpt2", tmp_path / "out")
    before = contents(tmp_path)
    with pytest.raises(ZeroDivisionError):
        export("llama3", tmp_path / "out", failing)
    assert contents(tmp_path) == before
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_nothing_but_an_export_is_replaced(copy_of, tmp_path, monkeypatch):
    theirs = copy_of("gpt2")
    (export("gpt2", tmp_path / "out") / "notes.md").write_text("My notes.")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    before = contents(tmp_path)
    for out, message in (
        (theirs, "holds config.json"),
        (tmp_path / "out", "holds notes.md"),
        (theirs / "config.json", "is a file"),
        (Path(), "the working folder"),
    ):
        with pytest.raises(ValueError, match=message):
            export("gpt2", out)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("family", "option", "value"),
    [(GPT2, "use_bias", False), (GPT2, "n_kv_head", 2), (GPT2, "norm", "rms")]
    + [(LLAMA, "use_swiglu", False), (LLAMA, "norm", "layer"), (LLAMA, "use_rope", False)]
    + [(LLAMA, name, True) for name in ("use_head_bias", "use_qk_norm", "use_bridge", "parallel_residual")]
    + [(GPT2, name, 2) for name in ("causal_window_size", "sae_k", "ntm_memory_slots")],
)
def test_an_option_that_fits_no_family_is_refused_by_name(family, option, value):
    with pytest.raises(ValueError, match=f"cannot hold `{option}` {value}, as"):
        hub_settings(dataclasses.replace(family, **{option: value}))


def test_any_rotary_scaling_keeps_its_frequencies():
    config = dataclasses.replace(LLAMA, rope_factor=3, rope_short_wavelength=70.7, rope_long_wavelength=333.3)
    exported = parse_config(hub_settings(config))[1]
    assert exported.rotary(0).frequencies == pytest.approx(config.rotary(0).frequencies, rel=1e-12)


def moved_in(folder):
    """The file keeps the time at which it was written, which is before the export."""
    (folder.parent / "mine.json").replace(folder / "config.json")


def edited_and_all_permissions_changed(folder):
    (folder / "config.json").write_text("my settings")
    for path in sorted(folder.iterdir(), key=lambda path: path.name == "jsparse_export.json"):
        path.chmod(0o600)


def saved_over(folder):
    (folder / "config.json").write_text("my settings")


@pytest.mark.parametrize("change", [saved_over, moved_in, edited_and_all_permissions_changed])
def test_an_export_that_has_changed_is_not_replaced(change, tmp_path):
    (tmp_path / "mine.json").write_text("my settings")
    folder = export("gpt2", tmp_path / "out")
    time.sleep(0.05)  # File times advance in ticks.
    change(folder)
    with pytest.raises(ValueError, match="has changed since it was exported"):
        export("gpt2", folder)
    assert (folder / "config.json").read_text() == "my settings"


def read(path):
    return json.loads(path.read_text())


def exported_config(name, **changes):
    return hub_settings(parse_config(read(HERE / name / "config.json") | changes)[1])


def add_tokenizer(folder, **config):
    model = {"type": "WordLevel", "vocab": {"a": 0, "</s>": 1}, "unk_token": "a"}
    content = {"version": "1.0", "added_tokens": [END | {"id": 1}], "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(content))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE} | config))
    (folder / "tokenizer.model").write_bytes(PIECES)
    return folder


def test_the_tokenizer_leaves_with_all_that_the_servers_read_also_by_way_of_one_file(copy_of, tmp_path):
    base = add_tokenizer(copy_of("llama3"), add_prefix_space=False, tokenizer_class="LlamaTokenizer")
    jsparse.load(base).export(tmp_path / "one.safetensors")
    shutil.rmtree(base)
    out = jsparse.load(tmp_path / "one.safetensors").export(tmp_path / "out", "hf").path
    config = read(out / "tokenizer_config.json")
    assert (out / "tokenizer.model").read_bytes() == PIECES
    assert config["chat_template"] == (out / "chat_template.jinja").read_text() == TEMPLATE
    assert config["added_tokens_decoder"] == {"1": END}
    assert (config["add_prefix_space"], config["add_bos_token"]) == (False, False)


@pytest.mark.parametrize(("name", "kept"), [("families/phi3", True), ("llama3", False)])
def test_only_phi_4_keeps_its_tokenizers_class(name, kept, copy_of, tmp_path):
    base = add_tokenizer(copy_of(name), tokenizer_class="GPT2Tokenizer")
    out = jsparse.load(base).export(tmp_path / "out", "hf").path
    wanted = "GPT2Tokenizer" if kept else "PreTrainedTokenizerFast"
    assert read(out / "tokenizer_config.json")["tokenizer_class"] == wanted


def test_the_rotary_keys_and_the_context_have_their_published_forms():
    phi, gemma = exported_config("families/phi3"), exported_config("families/gemma3_text")
    assert phi["rope_scaling"].keys() == {"type", "short_factor", "long_factor"}
    assert (gemma["rope_theta"], gemma["rope_local_base_freq"], gemma["rope_scaling"]["factor"]) == (300, 20, 8)
    assert "rope_parameters" not in phi | gemma
    assert exported_config("gpt2")["n_ctx"] == 48


@pytest.mark.parametrize("names", [{}, {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}])
def test_ministrals_blocks_slide_as_their_types_say(names):
    settings = read(HERE / "families/mistral/config.json") | names
    window = settings["sliding_window"]
    for types, windows in (([FULL, SLIDING], [None, window]), ([FULL, FULL], [None, None]), (None, [window, window])):
        config = parse_config(settings | {"layer_types": types})[1]
        assert [config.window(0), config.window(1)] == windows
        assert hub_settings(config).get("layer_types") == (types if windows[0] != windows[1] else None)
        assert parse_config(hub_settings(config))[1] == config


def test_a_key_of_yarn_that_transformers_ignores_changes_nothing_and_is_handed_on():
    settings = read(HERE / "families/qwen3/config.json")
    changed = settings | {"rope_parameters": settings["rope_parameters"] | {"attn_factor": 0.878}}
    plain, config = (parse_config(one)[1] for one in (settings, changed))
    assert config.rotary(0) == plain.rotary(0)
    assert hub_settings(config)["rope_scaling"] == hub_settings(plain)["rope_scaling"] | {"attn_factor": 0.878}
