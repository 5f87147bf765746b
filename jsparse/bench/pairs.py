"""DPO on random pairs: its task, its batches, and the time of its pass for the reference."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from jsparse.bench.shapes import Shape
from jsparse.config.data import LABEL
from jsparse.config.recipes import DEFAULT_BETA
from jsparse.data.batches import FEW_TARGETS, in_order
from jsparse.data.scored import SampleTable
from jsparse.data.tokens.token_files import TokenFile
from jsparse.tasks.preference import DPOTask
from jsparse.training.reference import score_reference
from jsparse.training.state import Weights
from jsparse.training.trainer import Trainer

BATCHES = 20


def pair_task(shape: Shape) -> DPOTask:
    """Each row is one pair, whose answers are the last `target_share` of its two halves."""
    half, samples = shape.model.block_size // 2, 2 * shape.batch_size * (1 + BATCHES)
    tokens = np.random.default_rng(0).integers(shape.model.vocab_size, size=samples * (half + 1), dtype=np.int32)
    answers = np.tile(np.arange(half + 1) > half - max(round(shape.target_share * half), 1), samples).astype(np.uint8)
    offsets, fields = np.arange(samples + 1) * (half + 1), {LABEL: 1 - np.arange(samples) % 2}
    file = TokenFile(Path(), tokens, offsets, answers, int(tokens.max()), "", objective="dpo", fields=fields)
    table = SampleTable([file], 2 * half)
    return DPOTask(table, DEFAULT_BETA, shape.model, 2 * half, skip_ignored=shape.target_share <= FEW_TARGETS)


def time_reference(trainer: Trainer, weights: Weights) -> tuple[float, Any]:
    """Return the seconds that the pass takes for each batch once it is compiled, and the batches of one call."""
    task = trainer.task
    assert isinstance(task, DPOTask)
    first, *others = in_order(task.samples.records[""], trainer.batch_size)
    score_reference(trainer, weights, [first], evaluated=False)
    start = time.perf_counter()
    score_reference(trainer, weights, others, evaluated=False)
    return (time.perf_counter() - start) / BATCHES, trainer.stack([task.completed(first)])
