"""The steps that an H100 would get at a real size. They are lowered and not compiled."""

import re

import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from jsparse import GPTConfig
from jsparse.config.methods import Full, LoRA, Window
from jsparse.config.training import Execution, Optimizer
from jsparse.tasks.language import LanguageTask
from jsparse.training.trainer import Trainer

MODEL = GPTConfig(vocab_size=640, block_size=1280, n_layer=1, n_head=8, n_embd=1024)
WEIGHTS = {(1024, 3072), (1024, 1024), (1024, 4096), (640, 1032)}  # The head's has columns for its bias.


@pytest.mark.parametrize(
    ("sparsity", "whole"),
    [(Full(), WEIGHTS), (Window(0.125), set()), (LoRA(16), set())],
    ids=["dense", "window", "lora"],
)
def test_all_take_the_fused_kernels_and_only_dense_training_sums_a_whole_gradient_over_tokens(sparsity, whole):
    card = AbstractDevice("NVIDIA H100", 1, "gpu")
    mesh = AbstractMesh((1, 1), ("data", "model"), (AxisType.Auto,) * 2, abstract_device=card)
    trainer = Trainer(LanguageTask(MODEL), sparsity, Optimizer(), Execution(), batch_size=8, steps=1, mesh=mesh)
    program = trainer.lower(None).as_text()
    assert program.count("custom_call @mosaic_gpu") == 2 + 3  # GELU, and attention.
    over_tokens = re.findall(r"dot_general .*tensor<(?:8x1280|10240)x.*-> tensor<(\d+)x(\d+)x[a-z]", program)
    assert WEIGHTS & {tuple(sorted(map(int, shape))) for shape in over_tokens} == whole
