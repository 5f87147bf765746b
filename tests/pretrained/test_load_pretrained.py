"""Against the logits of Transformers, which `make_samples.py` stored."""

import json
import shutil
from pathlib import Path

import chex
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from jsparse import load_pretrained
from jsparse.names import named_leaves

HERE = Path(__file__).parent


def assert_logits_match(model, name, stride=1, atol=1e-4):
    with np.load(HERE / "logits.npz") as stored:
        got = nnx.jit(lambda model, tokens: model(tokens))(model, stored[f"{name}/tokens"])
        chex.assert_trees_all_close(
            np.asarray(got, "float32")[..., ::stride], stored[f"{name}/logits"], rtol=0, atol=atol
        )


def change_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize("name", ["gpt2", "llama3", "llama_biased"])
def test_logits_match_transformers(name):
    assert_logits_match(load_pretrained(HERE / name, dtype="float32"), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_models_match_transformers(name, online):
    assert_logits_match(load_pretrained(name, dtype="float32"), name, stride=997, atol=1e-3)


def test_a_tied_head_stays_one_parameter_and_matrices_take_the_dtype():
    leaves = named_leaves(nnx.state(load_pretrained(HERE / "llama_biased", dtype="bfloat16")))
    assert "lm_head.weight" not in leaves
    assert {(leaf.ndim, leaf.dtype.name) for leaf in leaves.values()} == {(1, "float32"), (2, "bfloat16")}


def test_the_settings_of_transformers_4_mean_the_same(copy_of):
    rope = json.loads((HERE / "llama3" / "config.json").read_text())["rope_parameters"]
    folder = copy_of("llama3", rope_parameters=None, rope_theta=int(rope.pop("rope_theta")), rope_scaling=rope)
    assert load_pretrained(folder).config == load_pretrained(HERE / "llama3").config


def test_an_old_gpt2_with_no_prefix_its_masks_a_copied_head_and_a_bom_gives_the_same_logits(copy_of):
    def as_old(tensors):
        bare = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
        return bare | {"h.0.attn.bias": np.ones((1, 1, 48, 48), bool), "lm_head.weight": bare["wte.weight"].copy()}

    change_weights(folder := copy_of("gpt2"), as_old)
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")
    assert_logits_match(load_pretrained(folder, dtype="float32"), "gpt2")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt2", {"model_type": "bert"}, "model_type is 'bert'"),
        ("gpt2", {"architectures": ["GPT2ForSequenceClassification"]}, "architectures is"),
        ("gpt2", {"auto_map": {"AutoModel": "code.Model"}}, "remote code"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx is True"),
        ("gpt2", {"activation_function": "relu"}, "activation_function is 'relu'"),
        ("gpt2", {"n_layer": "2"}, "n_layer must be of type int"),
        ("gpt2", {"n_layer": 3}, r"lack h\.2\."),
        ("gpt2", {"n_layer": 1}, r"hold h\.1\."),
        ("gpt2", {"vocab_size": 38}, "shape of wte.weight"),
        ("llama3", {"quantization_config": {}}, "quantised"),
        ("gpt2", {"num_hidden_layers": 3}, r"lack h\.2\."),
        ("llama3", {"sliding_window": 4}, "sliding_window is 4"),
        ("llama3", {"is_causal": False}, "is_causal is False"),
        ("llama3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types is"),
        ("llama3", {"transformers_weights": "other.safetensors"}, "transformers_weights is"),
        ("llama3", {"num_key_value_heads": 3}, "shape of layers.0.self_attn.k_proj.weight"),
        ("llama3", {"head_dim": 16}, "shape of layers.0.self_attn"),
        ("llama3", {"attention_bias": True}, r"lack layers\.0\.self_attn\.k_proj\.bias"),
        ("llama_biased", {"tie_word_embeddings": False}, "lack lm_head.weight; .* set tie_word_embeddings"),
        ("llama3", {"rope_parameters": None, "rope_scaling": {"type": "dynamic"}}, "rope_type is 'dynamic'"),
        ("llama3", {"rope_parameters": {"rope_type": "llama3"}}, "needs factor"),
        ("llama3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("families/qwen3", {"model_type": "qwen2_moe"}, "model_type is 'qwen2_moe'"),
        ("families/qwen3", {"model_type": ["qwen3"]}, "model_type is"),
        ("families/qwen3", {"rope_scaling": {"type": "yarn", "mscale": 2}}, "rotary settings mscale"),
        ("families/qwen2", {"layer_types": ["linear_attention"] * 2}, "layer_types is"),
        ("families/qwen2", {"use_sliding_window": False}, "no sliding_window is in use"),
        ("families/mistral", {"layer_types": ["full_attention", "chunked_attention"]}, "layer_types is"),
        ("families/smollm3", {"no_rope_layers": [1]}, "no_rope_layers has 1 entries"),
        ("families/phi3", {"rope_scaling": {"type": "su", "short_factor": [1]}}, "`rope_short_factors` must be"),
        ("families/gemma2", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar must be"),
        ("families/gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ("families/gemma3_vision", {"quantization_config": {}}, "quantised"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(name, changes, message, copy_of):
    with pytest.raises(ValueError, match=rf"my \[model\]: .*{message}"):
        load_pretrained(copy_of(name, **changes))


def test_a_tied_model_that_is_stored_only_as_its_head_gives_the_same_logits(copy_of):
    def as_head(tensors):
        return {name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in tensors.items()}

    change_weights(folder := copy_of("llama_biased"), as_head)
    assert_logits_match(load_pretrained(folder, dtype="float32"), "llama_biased")


@pytest.mark.parametrize("name", ["llama3", "families/qwen3"])
def test_a_stored_head_of_its_own_wins_over_a_config_that_ties_it(name, copy_of):
    assert not json.loads((HERE / name / "config.json").read_text())["tie_word_embeddings"]
    models = (load_pretrained(folder) for folder in (copy_of(name, tie_word_embeddings=True), HERE / name))
    chex.assert_trees_all_equal(*(named_leaves(nnx.state(model)) for model in models))


@pytest.mark.parametrize(
    ("old", "new"),
    [("", "_orig_mod."), ("", "module._orig_mod."), (".mlp.", "._checkpoint_wrapped_module.mlp.")],
)
def test_the_names_that_pytorchs_wrappers_leave_give_the_same_weights(old, new, copy_of):
    change_weights(folder := copy_of("llama_biased"), lambda ts: {n.replace(old, new, 1): t for n, t in ts.items()})
    models = (load_pretrained(source) for source in (folder, HERE / "llama_biased"))
    chex.assert_trees_all_equal(*(named_leaves(nnx.state(model)) for model in models))


def test_any_other_prefix_is_named(copy_of):
    change_weights(folder := copy_of("llama_biased"), lambda ts: {f"policy.{n}": t for n, t in ts.items()})
    with pytest.raises(ValueError, match=r"have the prefix 'policy\.model\.'"):
        load_pretrained(folder)


def test_on_an_accelerator_only_the_activations_are_bfloat16_by_default(monkeypatch):
    monkeypatch.setattr("jsparse.io.parameters.default_dtype", lambda: "bfloat16")
    model = load_pretrained(HERE / "llama3")
    assert model.dtype.name == "bfloat16"
    assert {leaf.dtype.name for leaf in named_leaves(nnx.state(model)).values()} == {"float32"}
    assert_logits_match(model, "llama3", atol=0.2)


def test_a_setting_that_transformers_ignores_too_is_named_in_a_warning(copy_of):
    with pytest.warns(UserWarning, match="trained_on$"):
        load_pretrained(copy_of("llama3", trained_on="verse", sliding_window=None))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("gpt2", lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pickled weights"),
        (
            "gpt2",
            lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:-9]),
            "cut off",
        ),
        ("gpt2", lambda f: change_weights(f, lambda ts: {n: t.astype("int8") for n, t in ts.items()}), "type I8"),
        ("gpt2", lambda f: (f / "config.json").write_text("{"), "config.json is damaged or is not JSON"),
        ("gpt2", lambda f: (f / "config.json").unlink(), "no config.json"),
        ("gpt2", shutil.rmtree, "does not exist"),
        ("llama3", lambda f: next(f.glob("model-00002*")).unlink(), "names model-00002"),
    ],
)
def test_missing_or_damaged_files_are_named(name, damage, message, copy_of):
    damage(folder := copy_of(name))
    with pytest.raises(ValueError, match=message):
        load_pretrained(folder)
