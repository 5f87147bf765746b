"""The steps that a card would get at a real size. They are lowered and not compiled."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jsparse import GPTConfig
from jsparse.config.methods import COMPACT_RECIPE, Chunks, Full, LoRA, Window
from jsparse.config.training import Optimizer
from jsparse.parallel.mesh import abstract_mesh
from jsparse.training.communication import communication
from tests.training.helpers import lowered_step, make_trainer

MODEL = GPTConfig(vocab_size=640, block_size=1280, n_layer=1, n_head=8, n_embd=1024)
WEIGHTS = {(1024, 3072), (1024, 1024), (1024, 4096), (640, 1032)}  # The head's has columns for its bias.
METHODS = {"dense": Full(), "chunks": Chunks(**COMPACT_RECIPE), "window": Window(0.125), "lora": LoRA(16)}
SPARSE_DX = Chunks(0.3, warmup_steps=0, anneal_steps=0, policy="random", sparse_dx=True)


def step_on(mesh, method, model=MODEL, **execution):
    return lowered_step(make_trainer(model, method, batch_size=8 * mesh.shape["data"], mesh=mesh, **execution))


@pytest.mark.parametrize(("method", "whole"), [("dense", WEIGHTS), ("window", set()), ("lora", set())])
def test_all_take_the_fused_kernels_and_only_dense_training_sums_a_whole_gradient_over_tokens(method, whole):
    program = step_on(abstract_mesh(1, 1), METHODS[method], steps_per_call=1)
    assert program.count("custom_call @mosaic_gpu") == 2 + 3  # GELU, and attention.
    over_tokens = re.findall(r"dot_general .*tensor<(?:8x1280|10240)x.*-> tensor<(\d+)x(\d+)x[a-z]", program)
    assert WEIGHTS & {tuple(sorted(map(int, shape))) for shape in over_tokens} == whole


@pytest.mark.parametrize(("card", "kernels"), [("NVIDIA H100", 2 + 3), ("NVIDIA A100", 0)])
def test_a_sharded_step_takes_the_fused_kernels_where_they_were_measured(card, kernels):
    assert step_on(abstract_mesh(2, 2, card), Full()).count("custom_call @mosaic_gpu") == kernels


@pytest.mark.parametrize(("implementation", "method"), [("xla", SPARSE_DX), ("triton", Full())])
def test_a_step_holds_no_kernel_of_another_back_end_than_the_named_one(implementation, method):
    model = dataclasses.replace(MODEL, use_qk_norm=True)
    program = step_on(abstract_mesh(2, 2), method, model, implementation=implementation)
    assert "@mosaic_gpu" not in program
    assert ("xla.gpu.triton" in program) == (implementation == "triton")


def test_a_small_sparse_step_has_every_triton_kernel():
    model = GPTConfig(vocab_size=23, block_size=8, n_layer=1, n_head=2, n_embd=16, attention_dropout=0.1)
    program = step_on(abstract_mesh(2, 2), dataclasses.replace(SPARSE_DX, chunk_size=8), model)
    for name in ("chunk_dw", "chunk_dx", "chunk_map", "logsumexp", "norm_fork", "norm_backward"):
        assert f'name = "{name}"' in program


def test_compact_state_with_muon_can_be_planned_for_cards_that_are_not_there():
    model, muon = dataclasses.replace(MODEL, n_embd=64), Optimizer(optimizer="muon")
    assert communication(make_trainer(model, METHODS["chunks"], muon, mesh=abstract_mesh(2, 1))).gradients


@pytest.mark.parametrize("method", METHODS)
def test_in_fp8_xla_casts_the_operands_that_no_kernel_quantises_and_the_weights_that_are_held_wider(method):
    model = dataclasses.replace(MODEL, n_layer=2, n_head=16, n_embd=2048)
    program = step_on(abstract_mesh(1, 1), METHODS[method], model, precision="auto", steps_per_call=1)
    casts = set(re.findall(r"convert .*-> tensor<(\d+x\d+)xf8(E\d)", program))
    weights = {(f"{a}x{b}", "E4") for n in (2048, 6144, 8192) for a, b in ((2048, n), (n, 2048))}
    windows = {(shape, "E4") for shape in ("6144x256", "2048x256", "8192x256", "2048x1024")}
    weights = {"window": windows, "lora": set()}.get(method, weights) | {("2048x640", "E4")}
    gradients = {(f"10240x{n}", "E5") for n in (2048, 6144)}
    assert casts == weights | gradients | {("10240x2048", "E4")}
    assert all(name in program for name in ("round_tokens", "activation_gradient", "rounded_softmax"))


@pytest.mark.parametrize("shards", [pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 4)] + [8])
def test_a_window_of_a_tenth_sends_a_ninth_of_the_dense_gradients_however_many_shards_there_are(shards):
    llama = GPTConfig(
        640, 2048, 1, 32, 4096, n_kv_head=8, use_swiglu=True, swiglu_intermediate_size=14336, use_rope=True
    )
    sent = communication(make_trainer(llama, Window(0.1), mesh=abstract_mesh(2, shards))).gradients
    dense = 4 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) / shards
    assert 9 < dense / sent < 11


@pytest.mark.slow
def test_every_process_gets_the_same_step_whatever_the_order_of_its_sets():
    """Otherwise their collectives could come in different orders, and the compile cache would miss."""
    script = """
from tests.training.test_lowered import *
for method in Full(), Window(0.125):
    print(step_on(abstract_mesh(2, 2), method, GPTConfig(256, 8, 1, 2, 32), shard_weights=True, steps_per_call=1))
"""
    root, seeds = Path(__file__).parents[2], [os.environ | {"PYTHONHASHSEED": seed} for seed in "01"]
    assert len({subprocess.check_output([sys.executable, "-c", script], cwd=root, env=env) for env in seeds}) == 1
