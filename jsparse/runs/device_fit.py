"""Choosing the window and the memory options with which a run fits its devices."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

from jsparse.config.run import RunConfig
from jsparse.config.settings import Settings, flatten, updated
from jsparse.config.training import MEMORY_OPTIONS
from jsparse.parallel import hosts
from jsparse.parallel.mesh import AnyMesh
from jsparse.printable import Log
from jsparse.tasks.task import Task
from jsparse.training.host_memory import why_host_is_too_small
from jsparse.training.memory import (
    about_unused_memory,
    activation_bytes,
    fits_with_margin,
    format_settings,
    host_plan,
    memory_options,
)
from jsparse.training.trainer import Trainer

Build = Callable[[RunConfig], Trainer]


def make_trainer(
    task: Task, steps_per_epoch: int, objects: Mapping[str, Any], mesh: AnyMesh | None, config: RunConfig
) -> Trainer:
    return Trainer(
        task,
        config.method,
        config.optimizer,
        config.execution,
        batch_size=config.length.batch_size,
        steps=config.length.count_steps(steps_per_epoch),
        mesh=mesh,
        custom_optimizer=objects.get("optimizer"),
        policy=objects.get("policy"),
        quick_start=True,
    )


def fit_to_devices(
    asked: RunConfig, auto: Set[str], build: Build, fractions: Sequence[float], log: Log
) -> tuple[RunConfig, Trainer]:
    """Change the `auto` settings until the run fits, and return them with their trainer.

    Gradient accumulation, checkpointing and offload come before a narrower window, which changes what is learnt.
    """
    if not auto & {"active_fraction", "shard_weights", "offload", "offload_optimizer", *MEMORY_OPTIONS}:
        return asked, build(asked)
    free_options = tuple(name for name in MEMORY_OPTIONS if name in auto)
    for candidate in _candidates(asked, auto, build, fractions):
        config, trainer = candidate
        ways = [{}, *memory_options(trainer, free_options)]
        options = _first_that_fits(trainer, ways)
        if options is not None:
            narrowed = flatten(config.method).get("active_fraction") != fractions[0]
            reason = f"the largest up to {fractions[0]:g} that fits in memory" if narrowed else ""
            break
    else:
        options = min(ways, key=lambda way: activation_bytes(trainer, way))
        reason = "the smallest that is tried, as none leaves the devices room to spare"
    if "active_fraction" in auto and reason:
        log(f"`active_fraction` is {flatten(config.method)['active_fraction']:g}, {reason}")
    before = flatten(asked.execution)
    taken = {name: value for name, value in flatten(config.execution).items() if value != before[name]} | options
    if taken:
        log(f"The run takes {format_settings(taken)} to fit the devices{about_unused_memory(trainer)}")
    if options:
        config = updated(config, options)
        trainer = build(config)
    return config, trainer


def _first_that_fits(trainer: Trainer, ways: Sequence[Settings]) -> Settings | None:
    def fits(way: Settings) -> bool:
        return fits_with_margin(trainer, way) and not why_host_is_too_small(host_plan(trainer, way), trainer.execution)

    return next((way for way in ways if all(hosts.gather(fits(way)))), None)


def _candidates(
    config: RunConfig, auto: Set[str], build: Build, fractions: Sequence[float]
) -> Iterator[tuple[RunConfig, Trainer]]:
    """Yield settings from the most state to the least. Each window tries FSDP, then 8-bit weights, and then offload."""
    may_quantize = bool(auto & {"active_fraction", "grad_accum", "remat"})
    for window in [{"active_fraction": fraction} for fraction in fractions] if "active_fraction" in auto else [{}]:
        config = updated(config, window)
        trainer = build(config)
        yield config, trainer
        if "shard_weights" in auto and trainer.may_shard:
            config = updated(config, {"shard_weights": True})
            trainer = build(config)
            yield config, trainer
        if may_quantize and config.execution.resting_precision == "auto" and trainer.may_quantize:
            config = updated(config, {"resting_precision": "fp8"})
            trainer = build(config)
            yield config, trainer
        offloaded = config  # The next window is tried without offload first.
        if "offload" in auto and trainer.may_offload:
            offloaded = updated(offloaded, {"offload": True})
            trainer = build(offloaded)
            yield offloaded, trainer
        if "offload_optimizer" in auto and trainer.may_offload_optimizer:
            offloaded = updated(offloaded, {"offload_optimizer": True})
            yield offloaded, build(offloaded)
