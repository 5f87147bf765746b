"""The time and memory of the real train step, on random weights and tokens."""

import statistics
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jsparse.bench.pairs import pair_task, time_reference
from jsparse.bench.shapes import Shape
from jsparse.config.methods import Window, method_asked_for
from jsparse.config.recipes import recipe
from jsparse.config.run import RunConfig
from jsparse.config.settings import Settings, updated
from jsparse.data.batches import FEW_TARGETS, IGNORE, Batch
from jsparse.data.packing import PackedBatch
from jsparse.parallel.mesh import AnyMesh
from jsparse.tasks.language import LanguageTask
from jsparse.tasks.preference import DPOTask
from jsparse.tasks.pruned import language_task
from jsparse.training.trainer import Trainer

WARM_UP, REPEATS, CALLS = 5, 3, 10

RUN_STEPS = 10_000  # No schedule ends while the steps are timed.


class Timing(NamedTuple):
    step_ms: float
    peak_gib: float
    active_weights: float
    """The mean share of the blocks' weights that trained, in the last call of each burst."""
    active_layers: float
    """The mean share of the layers that had an active chunk."""
    reference_ms: float = 0.0
    """With DPO, the part of `step_ms` that a batch takes in the pass for the reference."""


def bench_trainer(shape: Shape, settings: Settings, mesh: AnyMesh | None = None) -> Trainer:
    """Return the trainer of a long run at `shape`, with the `settings` of `jsparse train`."""
    config = updated(RunConfig(model=shape.model), settings)
    records = shape.record_tokens and -(-shape.model.block_size // shape.record_tokens)
    task = language_task(config.pruning, config.model, None, records, skip_ignored=shape.target_share <= FEW_TARGETS)
    task, rows = pair_task(shape) if config.dataset.objective == "dpo" else task, shape.batch_size
    parts, steps = (task, config.method, config.optimizer, config.execution), 1 if shape.short else RUN_STEPS
    trainer = Trainer(*parts, batch_size=rows, steps=steps, mesh=mesh, quick_start=shape.short)
    trainer.reschedule(config.optimizer.learning_rate, RUN_STEPS)
    return trainer


def tuning_trainer(shape: Shape, settings: Settings, mesh: AnyMesh | None = None) -> Trainer:
    """Return `bench_trainer` with the defaults of `jsparse tune`."""
    return bench_trainer(shape, recipe("tune", method_asked_for(settings, Window)) | settings, mesh)


def random_batches(trainer: Trainer, target_share: float = 1.0) -> Any:
    """Return the batches of one call of the step, on the devices. The last `target_share` of a row carries a loss."""
    assert isinstance(trainer.task, LanguageTask)
    shape = trainer.steps_per_call, 2, trainer.batch_size, trainer.task.tokens_in_row
    tokens = np.random.default_rng(0).integers(trainer.task.config.vocab_size, size=shape, dtype=np.int32)
    tokens[:, 1, :, : -max(round(target_share * shape[-1]), 1)] = IGNORE
    if trainer.task.max_segments is None:
        return trainer.stack([Batch(*pair) for pair in tokens])
    ids = np.broadcast_to(np.arange(shape[-1], dtype=np.int32) * trainer.task.max_segments // shape[-1], shape[2:])
    return trainer.stack([PackedBatch(inputs, targets, ids) for inputs, targets in tokens])


def time_step(trainer: Trainer, target_share: float = 1.0) -> Timing:
    """Take the median of `REPEATS` bursts of steps, by the host's clock.

    A burst is `CALLS` calls, or a move with all the steps up to the next.
    """
    length, layout, method = trainer.steps_per_call, trainer.method.chunk_layout, trainer.method
    burst = method.interval if method.moves(method.interval) else CALLS * length
    state = trainer.init(0)
    if isinstance(trainer.task, DPOTask):
        reference, batches = time_reference(trainer, state.weights)
    else:
        reference, batches = 0.0, random_batches(trainer, target_share)
    seconds, metrics = [], []
    for steps in [WARM_UP * length] + [burst] * REPEATS:
        done, start = int(state.step), time.perf_counter()
        for call in trainer.calls(done, done + steps):
            state, latest = trainer.take_steps(state, batches, call)
        metrics.append(jax.device_get(latest))
        jax.block_until_ready(state)
        seconds.append((time.perf_counter() - start) / steps)
    if int(state.opt_state.count) != int(state.step):
        raise FloatingPointError("a timed step was not finite, so its time says nothing")

    weights, layers = method.share(metrics[-1].active[0]), 1.0
    if layout is not None:
        active = np.concatenate([m.active for m in metrics])
        weights = float(np.average(active.mean(axis=0), weights=layout.lines))
        layers = float(np.logical_or.reduceat(active, layout.offsets[:-1], axis=1).mean())
    peak = max(map(peak_bytes, _compile_step_and_move(trainer).values()))
    return Timing(1e3 * (statistics.median(seconds[1:]) + reference), peak / 2**30, weights, layers, 1e3 * reference)


def time_steps(trainers: Mapping[str, Trainer], target_share: float) -> dict[str, Timing]:
    """Compile all trainers side by side, and then time one after another."""
    with ThreadPoolExecutor() as threads:
        list(threads.map(_compile_step_and_move, trainers.values()))
    return {name: time_step(trainer, target_share) for name, trainer in trainers.items()}


def peak_bytes(compiled: Any) -> int:
    """Count what one device holds while a program runs: arguments, temporaries, and results that reuse neither."""
    sizes = compiled.memory_analysis()
    return (
        sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    )


def _compile_step_and_move(trainer: Trainer) -> dict[Any, Any]:
    return trainer.compile([0, trainer.method.interval])
