"""Every family against Transformers, whose results `make_families.py` stored.

If `TRANSFORMERS_PYTHON` names a Python that has Transformers, that also loads the exports of the tuned models.
"""

import dataclasses
import functools
import json
import os
import re
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors
from flax import nnx
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import jsparse
from jsparse import GPT, GPTConfig, load_pretrained
from jsparse.config.methods import Full
from jsparse.config.training import Execution, Optimizer
from jsparse.data.batches import Batch
from jsparse.inference.batching import generate
from jsparse.io.hub_config import hub_settings, parse_config
from jsparse.io.hub_model import HubModel
from jsparse.io.parameters import padded, stored_shapes
from jsparse.kernels import dispatch
from jsparse.layers.formats import PLAIN
from jsparse.models import attention
from jsparse.models.families import FAMILIES
from jsparse.models.sampling import Sampler
from jsparse.names import named_leaves
from jsparse.tasks.language import LanguageTask
from jsparse.training import rounding_error
from jsparse.training.loop import advance
from jsparse.training.trainer import Trainer
from tests.store.samples import bits

HERE = Path(__file__).parent / "families"
NAMES = sorted(path.name for path in HERE.iterdir())
TWINS = "gemma3_vision", "gpt_neox_serial", "llama_wide", "qwen3_5_vision", "gemma4_vision", "gemma4_unified"
TWINS += "granite", "granite4", "olmo3", "qwen3_moe", "qwen3_5_moe_vision", "gpt_oss"
"""Models that differ from another in little but names and constants, or whose layers have tests of their own.
Only the quick tests take them, unless Transformers is there."""
WITH_ROPE_PARAMETERS = "olmo3", "qwen3_5", "gemma4", "gemma4_unified"
"""Flat keys cannot hold their positions."""
RESPELT = {"gpt_neox_serial": "hidden_act", "granite4": "layer_types intermediate_size", "olmo3": "rope_parameters"}
RESPELT |= {"qwen3_moe": "intermediate_size"}
"""Keys that an export writes otherwise, with the same meaning."""
TWIN_FAMILIES = {"granitemoehybrid": "granite", "gemma4_unified_text": "gemma4_text"}
"""An earlier family holds the same models."""
CHUNKS = {"method": "chunks", "chunk_size": 4, "active_fraction": 0.5, "learning_rate": 0.01}
RECIPES = {"window": {}, "lora": {"lora": 2}, "chunks": CHUNKS, "dense": CHUNKS | {"active_fraction": 1.0}}


def forward(model, tokens):
    """It is traced anew each time, since some tests change the size of attention's blocks."""
    return nnx.jit(lambda model, tokens: model(tokens))(model, tokens)


def reference(name):
    with np.load(HERE / name / "reference.npz") as arrays:
        return dict(arrays)


def settings_of(name):
    return json.loads((HERE / name / "config.json").read_text())


def slow_but(*quick):
    names = [name for name in NAMES if name in quick or name not in TWINS or "TRANSFORMERS_PYTHON" in os.environ]
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def test_every_family_has_a_reference():
    assert {HubModel(HERE / name).family for name in NAMES} == FAMILIES.keys() - {"gpt2"}


@pytest.mark.parametrize("name", NAMES)
def test_logits_match_transformers_with_and_without_the_cache(name, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_TILE", 16)
    model, want = load_pretrained(HERE / name, dtype="float32"), reference(name)
    np.testing.assert_allclose(forward(model, want["tokens"]), want["logits"], rtol=0, atol=1e-4)
    extend, cache = nnx.jit(lambda m, tokens, cache: m.extend(tokens, cache, total=40)), model.empty_cache(1)
    for end in range(4, 41, 4):
        logits, cache = extend(model, want["tokens"][:, end - 4 : end], cache)
        np.testing.assert_allclose(logits, want["logits"][:, end - 1], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", slow_but("phi3", "qwen3_5", "gemma4", "gpt_oss"))
def test_sampling_writes_what_transformers_does_without_a_cache(name, monkeypatch):
    """Phi-3's text outgrows LongRoPE's short frequencies on the way."""
    monkeypatch.setattr("jsparse.inference.decoder.BLOCK", 4)
    model, want = load_pretrained(HERE / name, dtype="float32"), reference(name)
    prompts = [want["tokens"][0, :20].tolist(), [*want["tokens"][0, :20].tolist(), *want["greedy"][:9].tolist()]]
    written = generate(model, prompts, Sampler(0), [0, 0], max_new_tokens=11)
    assert written == [want["greedy"][:11].tolist(), want["greedy"][9:].tolist()]


@pytest.mark.parametrize("name", NAMES)
def test_an_export_has_the_tensors_and_settings_that_transformers_wrote(name, tmp_path):
    def tensors(folder):
        return dict(safetensors.deserialize((folder / "model.safetensors").read_bytes()))

    jsparse.load(HERE / name).export(tmp_path / "out", "hf")
    assert tensors(tmp_path / "out") == tensors(HERE / name)
    ours, theirs = json.loads((tmp_path / "out" / "config.json").read_text()), settings_of(name)
    assert parse_config(ours) == parse_config(theirs)
    assert "rope_parameters" not in ours or name in WITH_ROPE_PARAMETERS
    other = "transformers_version", "text_config", *RESPELT.get(name, "").split()
    assert {key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]} <= set(other)
    config = parse_config(ours)[1]
    assert parse_config(hub_settings(config))[1] == config
    first = TWIN_FAMILIES.get(config.model_type, config.model_type)
    assert hub_settings(dataclasses.replace(config, model_type=None))["model_type"] == first


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("qwen2", {"layer_types": None}),
        ("smollm3", {"layer_types": None, "no_rope_layers": None}),
        ("gemma2", {"layer_types": None, "hidden_act": "gelu_pytorch_tanh", "cache_implementation": "hybrid"}),
        ("gpt_neox", {"rope_parameters": None, "rotary_pct": 0.5, "rotary_emb_base": 50}),
        ("granite4", {"layer_types": ["attention"] * 2, "init_method": "mup", "normalization_function": "rmsnorm"}),
        ("qwen3_5", {"layer_types": None, "full_attention_interval": 2, "attn_output_gate": True, "mtp_layers": 1}),
        ("gemma4_unified", {"per_layer_config": None, "global_head_dim": 8, "num_global_key_value_heads": 1}),
        ("phi3", {"auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}, "attention_bias": False}),
        (
            "gemma3_text",
            {"layer_types": None, "sliding_window_pattern": 2, "rope_parameters": None, "rope_local_base_freq": 20}
            | {"rope_theta": 300, "rope_scaling": {"rope_type": "linear", "factor": 8}},
        ),
    ],
)
def test_the_keys_of_published_models_mean_the_same(name, older):
    assert parse_config(settings_of(name) | older) == parse_config(settings_of(name))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("granite4", {"num_local_experts": 4}, "mixture of experts"),
        ("granite4", {"layer_types": ["mamba", "attention"]}, "Mamba layers"),
        ("qwen3", {"model_type": "qwen2_moe", "num_experts": 8}, "mixture of experts"),
        ("qwen3_5_vision", {"model_type": "qwen3_vl_moe", "text_config": {"num_experts": 8}}, "mixture of experts"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "active_experts"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ("qwen3_5", {"linear_num_value_heads": 3}, "does not divide"),
        ("gemma4", {"enable_moe_block": True}, "mixture of experts"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"vocab_size_per_layer_input": 30}, "a row there for each token"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 8}}}, "the same for every full_attention layer"),
        ("gemma4", {"num_kv_shared_layers": 4}, "no block before those has its window"),
    ],
)
def test_what_is_not_served_is_refused_in_a_sentence(name, changes, message):
    with pytest.raises(ValueError, match=message):
        parse_config(settings_of(name) | changes)


def test_null_turns_a_setting_off_and_an_absent_one_has_its_default():
    assert parse_config({"model_type": "gemma4", "text_config": {"model_type": None}})[0] == "gemma4_text"
    assert parse_config({"model_type": "mistral"})[1].sliding_window == 4096
    assert parse_config({"model_type": "mistral", "sliding_window": None})[1].sliding_window is None
    assert parse_config({"model_type": "gemma2", "attn_logit_softcapping": None})[1].attention_softcap is None


@pytest.mark.parametrize("name", slow_but("olmo2"))
def test_the_gradient_on_a_mesh_is_that_of_the_logits(name, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_TILE", 16)
    hub, (tokens, targets) = HubModel(HERE / name), np.random.default_rng(0).integers(37, size=(2, 2, 40), dtype="i4")
    weights = padded(hub.tensors(stored_shapes(hub.config)), hub.config)
    shards = min(2, *(kind.kv_heads for kind in hub.config.kinds))  # Two of the Gemma 4 samples have only one.
    execution = Execution(device="cpu", data_parallel=2, tensor_parallel=shards, remat=True)
    trainer = Trainer(LanguageTask(hub.config, 40), Full(), Optimizer(grad_clip=0), execution, batch_size=2, steps=1)
    state = advance(trainer, trainer.init(0, weights), lambda _, rows: Batch(tokens[rows], targets[rows]), 1, id)
    moments = named_leaves(jax.jit(trainer.placement.to_unsharded)(state).opt_state)

    def loss(model):
        return -(jax.nn.log_softmax(model(tokens)) * jax.nn.one_hot(targets, 37)).sum() / 80

    monkeypatch.setattr(attention, "QUERY_TILE", 40)
    for parameter, want in named_leaves(nnx.jit(nnx.grad(loss))(load_pretrained(HERE / name, dtype="float32"))).items():
        (got,) = [10 * leaf for path, leaf in moments.items() if path.endswith(f"mu.{parameter}")]
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=max(2e-6, 1e-4 * np.abs(want).max()), err_msg=parameter)


@pytest.mark.slow
@pytest.mark.parametrize("name", slow_but())
def test_a_tuned_model_has_learnt_and_its_export_is_the_same_model(name, tmp_path):
    """The recipes take turns, unless Transformers is there to check them all."""
    python, tokens = os.environ.get("TRANSFORMERS_PYTHON"), reference(name)["tokens"]
    vocabulary = {"type": "WordLevel", "vocab": {f"w{i}": i for i in range(37)}, "unk_token": "w0"}
    content = {"version": "1.0", "model": vocabulary, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    (tokenizer := tmp_path / "tokenizer.json").write_text(json.dumps(content))
    data, recipes = [{"input_ids": tokens[0].tolist()}] * 2, list(RECIPES)
    if HubModel(HERE / name).config.n_experts:
        recipes.remove("chunks")
    for recipe in recipes if python else [recipes[NAMES.index(name) % len(recipes)]]:
        settings = {"tokenizer": tokenizer, "steps": 6, "batch_size": 2, "block_size": 39, "data_parallel": 1}
        run = jsparse.tune(
            HERE / name,
            data=data,
            val_data=data,
            out=tmp_path / "runs" / recipe,
            log=None,
            **settings | RECIPES[recipe],
        )
        assert run.metrics[-1]["val_loss"] < run.metrics[0]["val_loss"]
        tuned, out = jsparse.load(run.path, dtype="float32"), tmp_path / f"{name}-{recipe}"
        tuned.export(out, "hf", dtype="float32")
        exported = load_pretrained(out, dtype="float32")
        assert exported.config == load_pretrained(HERE / name).config == tuned.model.config
        assert bits(named_leaves(nnx.state(exported))) == bits(named_leaves(nnx.state(tuned.model)))
        if python:
            np.savez(out.with_suffix(".npz"), tokens=tokens, logits=forward(tuned.model, tokens))
    if python:
        exports = [tmp_path / f"{name}-{recipe}" for recipe in recipes]
        subprocess.run([python, HERE.with_name("make_families.py"), *exports], check=True)


@pytest.mark.parametrize("options", [{"attention_softcap": 50.0}, {"sliding_window": 512, "head_dim": 20}])
def test_attention_that_cudnn_cannot_take_holds_no_array_of_tokens_by_tokens(options):
    config = GPTConfig(vocab_size=640, block_size=2560, n_layer=1, n_head=2, n_embd=128, **options)
    mesh = AbstractMesh(
        (1, 1), ("data", "model"), (AxisType.Auto,) * 2, abstract_device=AbstractDevice("NVIDIA H100", 1, "gpu")
    )
    trainer = Trainer(LanguageTask(config), Full(), Optimizer(), Execution(), batch_size=1, steps=1, mesh=mesh)
    shapes = re.findall(r"tensor<([\dx]+)x[a-z]", trainer.lower(None).as_text())
    assert max(np.prod(list(map(int, shape.split("x")))) for shape in shapes) < 2560**2 / 2


@pytest.mark.parametrize("name", slow_but("phi3", "qwen3_5"))
def test_a_packed_sequence_has_the_logits_that_it_has_alone(name, monkeypatch):
    """The first is short enough for LongRoPE's other frequencies."""
    monkeypatch.setattr(attention, "QUERY_TILE", 16)
    model, want = load_pretrained(HERE / name, dtype="float32"), reference(name)
    tokens, ids = np.hstack([want["tokens"][:, 9:22], want["tokens"]]), np.repeat([[0, 1]], [13, 40], axis=1)
    packed = nnx.jit(lambda model: model(tokens, segment_ids=ids))(model)
    np.testing.assert_allclose(packed, np.hstack([forward(model, tokens[:, :13]), want["logits"]]), atol=1e-4)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_the_check_of_precision_runs_the_same_model_a_block_at_a_time(name, monkeypatch):
    def error_of_float32(ends, weights, streams, tokens):
        model = ends[0].bound(weights)
        logits = model.logits(model.after_blocks(streams[0], model.empty_cache(1), None)[0])
        return [abs(logits - want["logits"]).max()] * 3

    monkeypatch.setattr(rounding_error, "_compared", error_of_float32)
    hub, want = HubModel(HERE / name), reference(name)
    weights = padded(hub.tensors(stored_shapes(hub.config)), hub.config)
    tokens = rounding_error.Tokens(want["tokens"], 0 * want["tokens"], want["tokens"] >= 0)
    assert rounding_error.rounding_error(hub.config, weights, tokens, PLAIN, jax.devices()[0]).activations < 1e-4


def test_cudnn_is_given_the_window_and_the_scale(monkeypatch):
    attend, want = jax.nn.dot_product_attention, reference("gemma3_text")
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *qkv, implementation, **options: attend(*qkv, **options)
    )
    monkeypatch.setattr(attention, "can_fuse", lambda *_: True)
    monkeypatch.delattr(attention, "_attend")
    model = load_pretrained(HERE / "gemma3_text", dtype="float32")
    np.testing.assert_allclose(jax.jit(lambda: model(want["tokens"][:, :39]))(), want["logits"][:, :39], atol=1e-4)
    twice = jax.jit(lambda: model(np.tile(want["tokens"], 2), segment_ids=np.arange(80)[None] // 40))()
    np.testing.assert_allclose(twice, np.hstack([want["logits"]] * 2), atol=1e-4)


@pytest.mark.parametrize(("card", "widest"), [("NVIDIA H100", 256), ("NVIDIA A100", 128)])
def test_only_hopper_fuses_heads_of_256(card, widest):
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=AbstractDevice(card, None, "gpu"))):
        assert attention.widest_fused_head() == widest


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{}, {"head_dim": 256, "n_kv_head": 1}, {"attention_softcap": 5.0, "logit_softcap": 3.0}], ids=str
)
def test_on_a_card_windows_wide_heads_and_caps_give_float32s_gradient_in_linear_memory(options):
    config = dataclasses.replace(
        parse_config(settings_of("gemma3_text"))[1], n_embd=128, head_dim=64, attention_scale=0.1
    )
    config = dataclasses.replace(config, block_size=16384, sliding_window=200, **options)
    half, full = (GPT(config, dtype=dtype, rngs=nnx.Rngs(0)) for dtype in ("bfloat16", "float32"))
    tokens = np.random.default_rng(0).integers(37, size=(2, 1, 16384))
    jit = functools.partial(jax.jit, compiler_options=dispatch.compiler_options("gpu", tuned=False))
    fused = config.attention_softcap is None and config.head_size <= attention.widest_fused_head()
    lowered = jit(nnx.grad(lambda model: model.loss(*tokens))).lower(half)
    assert any(kernel in lowered.as_text() for kernel in ("cudnn", "attention_dkv")) == fused
    assert lowered.compile().memory_analysis().temp_size_in_bytes < config.n_head * 16384**2 * 2 / 2
    ids = np.arange(778)[None] // 500
    for packing in ({}, {"segment_ids": ids}, {"segment_ids": ids, "max_segments": 2}):
        gradient = jit(nnx.grad(lambda model, packing=packing: model.loss(*tokens[..., :778], **packing)))
        got, want = (named_leaves(gradient(model)) for model in (half, full))
        for name in (name for name in want if "c_attn" in name):
            assert np.linalg.norm(got[name] - want[name]) < 0.1 * np.linalg.norm(want[name]), (name, packing.keys())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("qwen3_5", {"linear_key_dim": 128, "linear_value_dim": 128}),
        ("gemma4", {"full_head_dim": 512, "layer_input_dim": 64, "swiglu_intermediate_size": 128}),
    ],
)
def test_on_a_card_delta_net_and_shared_wide_heads_give_float32s_gradient(name, sizes):
    config = parse_config(settings_of(name))[1]
    config = dataclasses.replace(config, block_size=600, n_embd=128, head_dim=256, attention_scale=0.06, **sizes)
    tokens, ids = np.random.default_rng(0).integers(37, size=(2, 1, 600)), np.arange(600)[None] // 250
    gradient = nnx.jit(nnx.grad(lambda model: model.loss(*tokens, segment_ids=ids, max_segments=3)))
    got, want = (named_leaves(gradient(GPT(config, dtype=t, rngs=nnx.Rngs(0)))) for t in ("bfloat16", "float32"))
    for parameter in (parameter for parameter in want if "attn.c_" in parameter):
        assert np.linalg.norm(got[parameter] - want[parameter]) < 0.1 * np.linalg.norm(want[parameter]), parameter
