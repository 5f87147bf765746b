"""The time and memory of the real train step."""

import dataclasses
import statistics
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jsparse.bench.shapes import Shape, encode_weight
from jsparse.config.pruning import Pruning
from jsparse.config.training import MODES, PLAIN_ADAM, Execution, Sparsity
from jsparse.data.batches import Batch, BatchSource
from jsparse.parallel.mesh import AnyMesh
from jsparse.tasks.language import LanguageTask
from jsparse.tasks.pruned import language_task
from jsparse.training.trainer import Trainer

WARM_UP, REPEATS, CALLS = 5, 3, 10

_ADAM = dataclasses.replace(PLAIN_ADAM, bias_correction=True)  # Its rate is constant, so a run has no length.


class Timing(NamedTuple):
    step_ms: float
    peak_gib: float
    active_weights: float
    """The mean share of the blocks' weights that trained, in the last call of each burst."""
    active_layers: float
    """The mean share of the layers that had an active chunk."""


def bench_trainer(
    shape: Shape, mode: str, fraction: float, execution: Execution, mesh: AnyMesh | None = None, **sparse: Any
) -> Trainer:
    """A run whose every step is at `fraction` of the weights.

    Random ranks spread the chunks over all layers, which is the slow case. Scores are still computed and chunks sorted.
    """
    sparsity = Sparsity(fraction, warmup_steps=0, anneal_steps=0, policy="random", budget="weights", **sparse)
    sparsity = dataclasses.replace(sparsity, **MODES[mode])
    return Trainer(
        LanguageTask(shape.model), sparsity, _ADAM, execution, batch_size=shape.batch_size, steps=1, mesh=mesh
    )


def pruned_trainers(shape: Shape, pruning: Pruning, execution: Execution) -> dict[str, Trainer]:
    """A run with sparse weights, and the dense one whose MLPs are narrower by their density. The moves never end."""
    narrow = encode_weight(shape.model, pruning.weight_density)
    tasks = {"sparse_weights": language_task(pruning, shape.model), "dense_narrow_mlp": LanguageTask(narrow)}
    return {
        name: Trainer(task, Sparsity(1), _ADAM, execution, batch_size=shape.batch_size, steps=2**30)
        for name, task in tasks.items()
    }


def random_batches(trainer: Trainer) -> Any:
    """Those of one call, on the devices."""
    assert isinstance(trainer.task, LanguageTask)
    shape = trainer.steps_per_call, 2, trainer.batch_size, trainer.task.tokens_in_row
    tokens = np.random.default_rng(0).integers(trainer.task.config.vocab_size, size=shape, dtype=np.int32)
    return trainer.stack([Batch(*pair) for pair in tokens])


def time_step(trainer: Trainer, source: BatchSource | None = None) -> Timing:
    """The median of `REPEATS` bursts on the first batches of `source`, or else on random tokens, by the host's clock.

    A burst is `CALLS` calls, or a move with all the steps up to the next.
    """
    length, plan, method = trainer.steps_per_call, trainer.plan, trainer.method
    batches = random_batches(trainer) if source is None else trainer.stack([source(i) for i in range(length)])
    state = trainer.init(0)
    bursts, metrics = [], []
    for steps in [WARM_UP * length] + [method.interval if method.moves(method.interval) else CALLS * length] * REPEATS:
        done, start = int(state.step), time.perf_counter()
        for call in trainer.calls(done, done + steps):
            state, latest = trainer.take_steps(state, batches, call)
        metrics.append(jax.device_get(latest))
        jax.block_until_ready(state)
        bursts.append((time.perf_counter() - start) / steps)
    if int(state.opt_state.count) != int(state.step):
        raise FloatingPointError("a timed step was not finite, so its time says nothing")

    weights, layers = method.share(metrics[-1].active[0]), 1.0
    if plan is not None:
        layout, active = plan.layout, np.concatenate([m.active for m in metrics])
        weights = float(np.average(active.mean(axis=0), weights=layout.lines))
        layers = float(np.logical_or.reduceat(active, layout.offsets[:-1], axis=1).mean())
    peak = max(map(peak_bytes, compile_steady(trainer).values()))
    return Timing(1e3 * statistics.median(bursts[1:]), peak / 2**30, weights, layers)


def time_steps(trainers: Mapping[str, Trainer], sources: Mapping[str, BatchSource] | None = None) -> dict[str, Timing]:
    """Compile all side by side, then time one after another."""
    with ThreadPoolExecutor() as threads:
        list(threads.map(compile_steady, trainers.values()))
    return {name: time_step(trainer, (sources or {}).get(name)) for name, trainer in trainers.items()}


def compile_steady(trainer: Trainer, *, evaluation: bool = False) -> dict[Any, Any]:
    """The step and the move of a run that has no warm-up."""
    return trainer.compile([0, trainer.method.interval], evaluation=evaluation)


def peak_bytes(compiled: Any) -> int:
    """What one device holds while a compiled program runs: arguments, temporaries, and results that reuse neither."""
    sizes = compiled.memory_analysis()
    return (
        sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    )
