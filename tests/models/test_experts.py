"""Mixtures of experts against every expert applied to every token. `test_families.py` compares with Transformers."""

import dataclasses
import json
import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import jsparse
from jsparse import GPT, GPTConfig
from jsparse.config.methods import Chunks, LoRA, Window
from jsparse.config.pruning import Pruning
from jsparse.config.training import Optimizer
from jsparse.data.batches import Batch
from jsparse.io.hub_model import HubModel
from jsparse.io.parameters import stored_shapes
from jsparse.kernels import dispatch
from jsparse.kernels.xla import grouped as xla_grouped
from jsparse.layers.formats import FP8Format, Int8Format
from jsparse.layers.linear import quantized_formats
from jsparse.layers.lora import LoRASpec
from jsparse.layers.spec import LayerSpec
from jsparse.layers.window import ColumnWindow, window_value_and_grad
from jsparse.names import named_leaves, replace_leaves
from jsparse.ops.activations import clamped_gate, silu_gate, weighted_glu
from jsparse.ops.grouped import collect, grouped_matmul, route, spread
from jsparse.optim.muon import Matrix, orthogonalize
from jsparse.tasks.pruned import PrunedTask
from tests.training.helpers import drawn_state, lowered_step, make_trainer, train, uneven_batches, unsharded

FAMILIES = Path(__file__).parents[1] / "pretrained" / "families"
LLAMA = {"norm": "rms", "use_rope": True, "use_swiglu": True, "use_bias": False, "dropout": 0}
MODEL = GPTConfig(23, 6, 2, 2, 16, **LLAMA, swiglu_intermediate_size=8, n_experts=4)
MUON = Optimizer(optimizer="muon", learning_rate=0.02, weight_decay=0.1, input_scaling=True)


@pytest.mark.parametrize("tiles_at_once", [None, 2, 1000])
@pytest.mark.parametrize(("tokens", "experts"), [(1, 5), (37, 5), (300, 3)])
def test_no_routing_drops_a_token(tokens, experts, tiles_at_once, monkeypatch):
    monkeypatch.setattr(dispatch, "target", lambda: ("gpu" if tiles_at_once else "cpu", ""))
    monkeypatch.setattr(xla_grouped, "GATHERED_BYTES", 48 * (tiles_at_once or 0))
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(tokens, 3)).astype("f4"), rng.normal(size=(experts, 4, 3)).astype("f4")

    @jax.jit
    def through_experts(chosen):
        routing = route(chosen, experts)
        return collect(grouped_matmul(spread(x, routing), weight.reshape(-1, 3), routing, experts), routing)

    even, all_on_the_last = np.arange(2 * tokens) % experts, np.full(2 * tokens, experts - 1)
    one_each = np.minimum(np.arange(2 * tokens), experts - 1)
    for chosen in (np.reshape(c, (-1, 2)) for c in (even, all_on_the_last, one_each, rng.permutation(one_each))):
        np.testing.assert_allclose(through_experts(chosen), np.einsum("ti,tkoi->to", x, weight[chosen]), atol=1e-5)


def test_xla_does_not_copy_every_tiles_matrix_at_once(monkeypatch):
    """These are gpt-oss's sizes in the precision check."""
    monkeypatch.setattr(dispatch, "target", lambda: ("gpu", ""))
    tiles, height = xla_grouped.tiling(4096, 32)
    shapes = ((tiles, height, 2880), "float32"), ((32 * 5760, 2880), "bfloat16"), ((tiles,), "int32")
    program = jax.jit(lambda x, weight, owners: xla_grouped.matmul(x, weight, None, owners, 32))
    text = program.lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).as_text()
    copies = [int(count) for count in re.findall(r"tensor<(\d+)x5760x2880xf32>", text)]
    assert tiles > 32 and 0 < max(copies) * 5760 * 2880 * 4 <= 2**28


def dense_experts(w, x):
    """Apply four experts of which two are active, with biases, by their formulas."""

    def matrices(layer):
        weight = w[f"{layer}.weight"].reshape(4, -1, w[f"{layer}.weight"].shape[1])
        if f"{layer}.lora_a" not in w:
            return weight
        return weight + 1.5 * w[f"{layer}.lora_b"].reshape(4, -1, 2) @ w[f"{layer}.lora_a"].reshape(4, 2, -1)

    scores = x @ w["router.weight"].T + w["router.bias"]
    shares = jax.nn.softmax(jnp.where(scores >= jnp.sort(scores)[:, -2:-1], scores, -jnp.inf))
    gate, up = jnp.split(jnp.einsum("ti,eoi->teo", x, matrices("c_fc")) + w["c_fc.bias"].reshape(4, -1), 2, -1)
    each = jnp.einsum("tei,eoi->teo", jax.nn.silu(gate) * up, matrices("c_proj")) + w["c_proj.bias"].reshape(4, -1)
    return jnp.einsum("te,teo->to", shares, each)


@pytest.mark.parametrize("method", ["dense", "window", "lora"])
def test_gradients_are_those_of_dense_autodiff_in_float64(method):
    with jax.enable_x64():
        rng, layers = np.random.default_rng(0), LayerSpec(lora=LoRASpec(2, 1.5) if method == "lora" else None)
        config = dataclasses.replace(MODEL, use_bias=True, n_layer=1)
        graph, state = nnx.split(nnx.eval_shape(lambda: GPT(config, layers=layers, rngs=nnx.Rngs(0)).blocks[0].mlp))
        weights = {name: jnp.asarray(rng.normal(size=leaf.shape) / 3) for name, leaf in named_leaves(state).items()}
        x, g = rng.normal(size=(2, 19, 16))
        want, want_dx = jax.jit(jax.grad(lambda w, x: jnp.vdot(dense_experts(w, x), g), (0, 1)))(weights, x)

        def bound(weights):
            return nnx.merge(graph, replace_leaves(state, weights), copy=True)

        if method == "window":
            windows = dict.fromkeys(["c_fc.weight", "c_proj.weight"], ColumnWindow(8, 3))
            starts = dict.fromkeys(windows, np.uint32(2))
            loss = lambda mlp: jnp.vdot(mlp(jnp.asarray(x)), g)  # noqa: E731
            got = jax.jit(lambda w: window_value_and_grad(loss, bound(w), windows, starts, checked=False)[1])(weights)
            want |= {name: want[name][:, np.isin(np.arange(want[name].shape[1]) % 8, [2, 3, 4])] for name in windows}
        else:
            got, dx = jax.jit(jax.grad(lambda w, x: jnp.vdot(bound(w)(x), g), (0, 1)))(weights, x)
            np.testing.assert_allclose(dx, want_dx, atol=1e-11)
        for name in want.keys() - ({"c_fc.weight", "c_proj.weight"} if method == "lora" else set()):
            np.testing.assert_allclose(got[name], want[name], atol=1e-11, err_msg=name)


@pytest.mark.parametrize("weight_format", [FP8Format(), Int8Format()], ids=["fp8", "int8"])
def test_experts_of_one_byte_are_near_their_originals(weight_format):
    rng, layers = np.random.default_rng(0), LayerSpec(weight_format)
    config = dataclasses.replace(MODEL, use_bias=True, n_layer=1)
    mlp = nnx.eval_shape(lambda: GPT(config, layers=layers, rngs=nnx.Rngs(0)).blocks[0].mlp)
    graph, state = nnx.split(mlp)
    weights = {name: rng.normal(size=leaf.shape) / 3 for name, leaf in named_leaves(state).items()}

    def quantized(x):
        held = jax.tree.map(jnp.asarray, weights)
        for name, own in quantized_formats(mlp).items():
            held[own.scale_of(name)] = scale = own.choose_scale(held[name])
            held[name] = own.encode(held[name], scale)
        return nnx.merge(graph, replace_leaves(state, held), copy=True)(x)

    def both_passes(function):
        y, pull_back = jax.vjp(function, x)
        return jnp.stack([y, *pull_back(x)])

    x = jnp.asarray(rng.normal(size=(19, 16)))
    got, want = (jax.jit(both_passes, static_argnums=0)(f) for f in (quantized, lambda x: dense_experts(weights, x)))
    assert (np.linalg.norm(got - want, axis=(1, 2)) < 0.06 * np.linalg.norm(want, axis=(1, 2))).all()


def test_muon_takes_each_expert_as_a_matrix_of_its_own():
    rng = np.random.default_rng(0)
    update, squares = rng.normal(size=(2, 3 * 12, 20)).astype("f4"), rng.uniform(size=40).astype("f4")

    def step(**form):
        muon = orthogonalize({"w": Matrix(strip=16, inputs=np.arange(40).reshape(2, 20), **form)}, "float32")
        return jax.jit(lambda u: muon.update(u, muon.init(u), input_squares=squares)[0]["w"])({"w": update})

    np.testing.assert_allclose(step(experts=3), step(parts=(12,) * 3), atol=1e-4)


@pytest.mark.parametrize(("method", "changing"), [(Window(0.5), "weight"), (LoRA(2), "lora_b")], ids=["window", "lora"])
def test_an_expert_without_tokens_and_the_router_do_not_move(method, changing):
    """A row of one repeated token takes the same two experts at every place, and the first step took others."""
    trainer = make_trainer(dataclasses.replace(MODEL, n_layer=1), method, MUON, steps=100, dtype="float32")
    varied, same = uneven_batches(MODEL, [6] * 4), np.full((4, 6), 3, "i4")
    state, _ = train(trainer, varied, 1)
    before = unsharded(trainer, state).params
    after = unsharded(trainer, train(trainer, lambda *_: Batch(same, same), 2, state)[0]).params
    for layer in ("c_fc", "c_proj"):
        name = f"blocks.0.mlp.{layer}.{changing}"
        assert (before[name] != after[name]).reshape(4, -1).any(axis=1).sum() == 2
    np.testing.assert_array_equal(*(params["blocks.0.mlp.router.weight"] for params in (before, after)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "layouts"),
    [
        (Window(0.5, reselect_interval=2), [{"quick_start": True}, {"data_parallel": 2, "shard_weights": True}]),
        (LoRA(2), [{"tensor_parallel": 2, "remat": True}, {"offload": True}]),
    ],
    ids=["window", "lora"],
)
def test_stacks_and_meshes_train_the_same_experts_of_one_byte(method, layouts, monkeypatch):
    monkeypatch.setattr("jsparse.training.trainer._LEAST_FOLDED", 1)
    source, norms = uneven_batches(MODEL, [6, 3, 5, 6]), []
    model = dataclasses.replace(MODEL, attention_sinks=True, use_bias=True)
    for layout in [{}, *layouts]:
        trainer = make_trainer(model, method, MUON, device="cpu", resting_precision="fp8", **layout)
        state, records = train(trainer, source, 4, drawn_state(trainer, model))
        assert state.params["blocks.0.mlp.c_fc.weight"].dtype.itemsize == 1
        assert bool(trainer.layers.stacks.blocks) == ("quick_start" in layout or "offload" in layout)
        norms.append([record.grad_norm for record in records])
        np.testing.assert_allclose(norms[-1], norms[0], rtol=1e-3)


def cards(kind, grid=(1, 1)):
    return AbstractMesh(grid, ("data", "model"), (AxisType.Auto,) * 2, abstract_device=AbstractDevice(kind, 1, "gpu"))


@pytest.mark.parametrize(
    ("kind", "grid", "method", "resting", "wanted"),
    [
        ("H100", (1, 1), Window(0.1), "fp8", {"widening_forward", "widening_dx", "dw"}),
        ("H100", (2, 2), LoRA(4), "auto", {"forward", "dx", "dw"}),
        ("A100", (1, 1), Window(0.1), "auto", set()),
    ],
)
def test_experts_take_the_mosaic_kernels_on_hopper_only(kind, grid, method, resting, wanted):
    model = dataclasses.replace(MODEL, n_layer=1, n_embd=64, swiglu_intermediate_size=128)
    trainer = make_trainer(model, method, mesh=cards(f"NVIDIA {kind}", grid), resting_precision=resting)
    assert set(re.findall(r"mosaic_grouped_((?:widening_)?(?:forward|d[wx]))", lowered_step(trainer))) == wanted


@pytest.mark.parametrize("gate", [silu_gate, clamped_gate])
def test_the_weighted_gates_kernel_gives_the_gradients_of_autodiff(gate):
    rng = np.random.default_rng(0)
    x, weights, g = (5 * rng.normal(size=shape).astype("f4") for shape in [(2, 3, 600), (2, 3), (2, 3, 300)])
    got = jax.vjp(lambda x, weights: weighted_glu(gate, x, weights, "triton"), x, weights)[1](g)
    want = jax.vjp(lambda x, weights: gate(x[..., :300], x[..., 300:]) * weights[..., None], x, weights)[1](g)
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())


def test_the_gathers_kernel_copies_rows_and_gives_zeros_past_the_last():
    x, indices = np.random.default_rng(0).normal(size=(5, 520)).astype("f4"), np.arange(12).reshape(4, 3) * 5 % 6
    got = dispatch.backend("gather", "triton").take_rows(x, indices)
    np.testing.assert_array_equal(got, np.pad(x, ((0, 1), (0, 0)))[indices])


def test_a_step_for_a_card_multiplies_far_fewer_rows_than_every_expert_would():
    model = dataclasses.replace(MODEL, n_layer=1, block_size=4096, swiglu_intermediate_size=24, n_experts=64)
    text = lowered_step(make_trainer(model, Window(0.5), batch_size=8, mesh=cards("NVIDIA H100")))
    rows = [math.prod(map(int, shape)) for shape in re.findall(r"dot_general.*-> tensor<(\d+)x(\d+)x48xbf16>", text)]
    assert "ragged_dot" not in text and 2 * 8 * 4096 <= max(rows) <= 2 * 2 * 8 * 4096


@pytest.mark.slow
def test_lora_on_experts_goes_on_from_its_delta_and_is_no_peft_adapter(tmp_path):
    vocabulary = {"type": "WordLevel", "vocab": {f"w{i}": i for i in range(37)}, "unk_token": "w0"}
    (tokenizer := tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": vocabulary}))
    data = [{"input_ids": list(range(9))}] * 2
    settings = {"data": data, "val_data": data, "steps": 2, "batch_size": 2, "block_size": 8, "data_parallel": 1}
    settings |= {"tokenizer": tokenizer, "log": None}
    first = jsparse.tune(FAMILIES / "qwen3_moe", out=tmp_path / "a", lora=2, lora_targets=["up_proj"], **settings)
    with pytest.raises(ValueError, match="has trained experts"):
        jsparse.load(first.path).export(tmp_path / "peft", "peft")
    jsparse.load(first.path).export(tmp_path / "a.delta")
    second = jsparse.tune(tmp_path / "a.delta", out=tmp_path / "b", **settings)
    assert second.metrics[0]["val_loss"] == pytest.approx(first.metrics[-1]["val_loss"], abs=1e-5)
    assert first.metrics[-1]["val_loss"] < first.metrics[0]["val_loss"] - 1e-4


def test_chunks_and_pruning_are_refused():
    with pytest.raises(ValueError, match="mixture of experts cannot train in chunks"):
        make_trainer(MODEL, Chunks(active_fraction=0.5, chunk_size=4))
    with pytest.raises(ValueError, match="mixture of experts cannot be pruned"):
        PrunedTask(Pruning(weight_density=0.5), MODEL)


def copied(name, folder, change, **settings):
    """Save a family's model with its tensors changed, and return what jsparse reads from there."""
    tensors = safetensors.numpy.load_file(FAMILIES / name / "model.safetensors")
    folder.mkdir()
    safetensors.numpy.save_file(change(tensors), folder / "model.safetensors")
    config = json.loads((FAMILIES / name / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return weights_of(folder)


def weights_of(folder):
    hub = HubModel(folder)
    return hub.tensors(stored_shapes(hub.config))


def test_qwens_experts_load_from_fused_tensors_too(tmp_path):
    def fused(tensors):
        for block in {name.partition("experts.")[0] for name in tensors if ".experts." in name}:
            gate, up, down = (
                np.stack([tensors.pop(f"{block}experts.{expert}.{part}_proj.weight") for expert in range(6)])
                for part in ("gate", "up", "down")
            )
            tensors |= {f"{block}experts.gate_up_proj": np.hstack([gate, up]), f"{block}experts.down_proj": down}
        return tensors

    got, want = copied("qwen3_5_moe_vision", tmp_path / "fused", fused), weights_of(FAMILIES / "qwen3_5_moe_vision")
    for name in want:
        np.testing.assert_array_equal(got[name], want[name])
        np.testing.assert_array_equal(got.rows(name, slice(0, 21)), want[name][:21])


def test_mxfp4_is_widened_as_transformers_does(tmp_path):
    folder = FAMILIES.with_name("mxfp4")
    with np.load(folder / "reference.npz") as want:
        logits = nnx.jit(GPT.__call__)(jsparse.load_pretrained(folder, dtype="float32"), want["tokens"])
        np.testing.assert_allclose(logits, want["logits"], atol=1e-4)
    jsparse.load(folder).export(tmp_path / "out", "hf")
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()
    with pytest.raises(ValueError, match="is not MXFP4"):
        blocks = {"down_proj_blocks": np.zeros((4, 16, 1, 16), "u1")}
        copied("gpt_oss", tmp_path / "bad", lambda t: t | blocks, quantization_config={"quant_method": "mxfp4"})


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"shared_expert_size": 64}, {"clamped_swiglu": True, "attention_sinks": True}])
def test_on_a_card_experts_give_float32s_gradient(options, monkeypatch):
    """Every expert is active, since rounding may change a token's choice."""
    monkeypatch.setattr(xla_grouped, "GATHERED_BYTES", 2**19)
    config = GPTConfig(
        37, 600, 2, 2, 128, **LLAMA, swiglu_intermediate_size=192, n_experts=4, active_experts=4, **options
    )
    tokens = np.random.default_rng(0).integers(37, size=(2, 1, 600))
    gradient = nnx.jit(nnx.grad(lambda model: model.loss(*tokens)))
    got, want = (named_leaves(gradient(GPT(config, dtype=t, rngs=nnx.Rngs(0)))) for t in ("bfloat16", "float32"))
    for name in (name for name in want if ".mlp." in name or ".attn." in name):
        assert np.linalg.norm(got[name] - want[name]) < 0.1 * np.linalg.norm(want[name]), name
