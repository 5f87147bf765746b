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

WARM_UP, REPEATS, CALLS = 5, 3, 10


class Timing(NamedTuple):
    step_ms: float
    peak_gib: float
    active_weights: float
    """The mean share of the blocks' weights that trained, in the last call of each burst."""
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
    adam = dataclasses.replace(PLAIN_ADAM, bias_correction=True)  # Its rate is constant, so the run has no length.
    return Trainer(shape.model, sparsity, adam, execution, batch_size=shape.batch_size, steps=1, mesh=mesh)


def time_step(trainer: Trainer) -> Timing:
    """The median of `REPEATS` bursts of `CALLS` calls on random tokens, by the host's clock."""
    config, length = trainer.config, trainer.steps_per_call
    shape = length, 2, trainer.batch_size, config.block_size
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=shape, dtype=np.int32)
    batches, state = trainer.stack([Batch(*pair) for pair in tokens]), trainer.init(0)
    bursts, metrics = [], []
    for calls in [WARM_UP] + [CALLS] * REPEATS:
        start = time.perf_counter()
        for _ in range(calls):
            state, latest = trainer.take_steps(state, batches, range(length))
        metrics.append(jax.device_get(latest))
        jax.block_until_ready(state)
        bursts.append((time.perf_counter() - start) / (calls * length))
    if int(state.adam.count) != int(state.step):
        raise FloatingPointError("a timed step was not finite, so its time says nothing")

    weights = layers = 1.0
    if trainer.plan is not None:
        layout, active = trainer.plan.layout, np.concatenate([m.active for m in metrics])
        weights = float(np.average(active.mean(axis=0), weights=layout.lines))
        layers = float(np.logical_or.reduceat(active, layout.offsets[:-1], axis=1).mean())
    return Timing(1e3 * statistics.median(bursts[1:]), peak_bytes(trainer.compiled(0)) / 2**30, weights, layers)


def peak_bytes(compiled: Any) -> int:
    """What one device holds while a compiled program runs: arguments, temporaries, and results that reuse neither."""
    sizes = compiled.memory_analysis()
    return (
        sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    )
