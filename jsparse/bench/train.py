"""The time and memory of the real train step."""

import dataclasses
import statistics
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from jsparse.bench.shapes import Shape
from jsparse.data.batches import Batch
from jsparse.parallel.mesh import AnyMesh
from jsparse.training.config import MODES, PLAIN_ADAM, Execution, Sparsity
from jsparse.training.trainer import Trainer

WARM_UP, REPEATS, STEPS = 5, 3, 10


class Timing(NamedTuple):
    step_ms: float
    peak_gib: float
    active_weights: float
    """The mean share of the blocks' weights that trained in a timed step."""
    active_layers: float
    """The mean share of the layers that had an active chunk."""


def bench_trainer(
    shape: Shape, mode: str, fraction: float, execution: Execution, mesh: AnyMesh | None = None
) -> Trainer:
    """A run whose every step is at `fraction` of the weights.

    Random ranks spread the chunks over all layers, which is the slow case. Scores are still computed and chunks sorted.
    """
    sparsity = Sparsity(fraction, warmup_steps=0, anneal_steps=0, policy="random", budget="weights")
    sparsity = dataclasses.replace(sparsity, **MODES[mode])
    adam, steps = dataclasses.replace(PLAIN_ADAM, bias_correction=True), WARM_UP + REPEATS * STEPS
    return Trainer(shape.model, sparsity, adam, execution, batch_size=shape.batch_size, steps=steps, mesh=mesh)


def time_step(trainer: Trainer) -> Timing:
    """The median of `REPEATS` bursts of `STEPS` steps on random tokens, by the host's clock."""
    config = trainer.config
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(2, trainer.batch_size, config.block_size))
    batch, step, state = trainer.place(Batch(*tokens.astype(np.int32))), trainer.compiled(0), trainer.init(0)
    bursts, metrics = [], []
    for length in [WARM_UP] + [STEPS] * REPEATS:
        start = time.perf_counter()
        for _ in range(length):
            state, latest = step(state, batch)
            metrics.append(latest)
        jax.block_until_ready(state)
        bursts.append((time.perf_counter() - start) / length)
    if any(m.skipped for m in metrics):
        raise FloatingPointError("a timed step was not finite, so its time says nothing")

    weights = layers = 1.0
    if trainer.plan is not None:
        layout, active = trainer.plan.layout, np.stack([m.active for m in metrics[WARM_UP:]])
        weights = float(np.average(active.mean(axis=0), weights=layout.lines))
        layers = float(np.logical_or.reduceat(active, layout.offsets[:-1], axis=1).mean())
    return Timing(1e3 * statistics.median(bursts[1:]), peak_bytes(step) / 2**30, weights, layers)


def peak_bytes(compiled: Any) -> int:
    """What one device holds while a compiled program runs: arguments, temporaries, and results that reuse neither."""
    sizes = compiled.memory_analysis()
    return (
        sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    )
