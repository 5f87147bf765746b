"""What llama.cpp, Ollama, vLLM and both versions of Transformers look for in a Hugging Face folder."""

import json
import shutil
from pathlib import Path

import pytest

import jsparse
from jsparse.data.tokenizers.loading import load_tokenizer
from jsparse.io.hub_config import hub_settings, parse_config
from jsparse.store.sources import open_source

HERE = Path(__file__).parent
FULL, SLIDING = "full_attention", "sliding_attention"
TEMPLATE = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
END = {"content": "</s>", "special": True} | dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
PIECES = b"\n\x03\xff\x00a stand-in"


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


def test_the_stored_export_of_version_3_keeps_its_key_of_yarn_and_its_tokenizer_of_version_4():
    source = open_source(HERE / "yarn_v3.safetensors")
    assert source.model.yarn_unused_values == {"attn_factor": 0.878}
    assert load_tokenizer(source.own_tokenizer).sentencepiece == PIECES
