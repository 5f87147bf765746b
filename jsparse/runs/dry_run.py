"""What a run would take on cards that need not be there, from the model's settings alone."""

import functools
from typing import NamedTuple

from jsparse.config.methods import LoRA
from jsparse.config.recipes import window_fractions
from jsparse.config.run import RunConfig
from jsparse.config.settings import updated
from jsparse.config.training import GIB
from jsparse.data.tokenizers.loading import load_tokenizer
from jsparse.io.parameters import count_weights
from jsparse.parallel.mesh import abstract_mesh, count_replicas, find_devices
from jsparse.printable import Log, format_size
from jsparse.runs.device_fit import fit_to_devices, make_trainer
from jsparse.runs.result import Plan
from jsparse.runs.settings import Request
from jsparse.store.saver import checkpoint_bytes
from jsparse.tasks.pruned import language_task
from jsparse.training.communication import communication
from jsparse.training.memory import capacity, host_plan, plan_memory, why_too_large

_STEPS_PER_EPOCH = 1000
_ANY_HOST = 2.0**20
"""More GiB than any run needs."""


class _Card(NamedTuple):
    kind: str = "NVIDIA H100"
    memory: float = 72.0
    """The GiB that a command takes of it."""
    present: int = 1
    local: bool = False


_IN_SEVERAL_PROCESSES = _Card(memory=59.4)
"""They keep JAX's own share."""


def dry_run(request: Request, processes: int, log: Log) -> Plan:
    """Make the choices that the run would make, on cards of this machine's kind or else on H100s, and report them."""
    config, card = _with_vocabulary(request), _local_card(request.config, processes)
    execution, rows = config.execution, config.length.batch_size
    shards = execution.tensor_parallel
    cards = execution.data_parallel * shards if execution.data_parallel else max(card.present * processes, shards)
    if cards % processes:
        raise ValueError(f"`num_processes` {processes} does not divide the {cards} cards; give more as `data_parallel`")
    replicas = count_replicas(cards, processes, shards, execution.replicas, rows, execution.grad_accum)
    # Cards that are not this machine's have another host.
    host_memory = execution.host_memory or (None if card.local and cards <= card.present * processes else _ANY_HOST)
    config = updated(config, {"device_memory": execution.device_memory or card.memory, "host_memory": host_memory})
    task, mesh = language_task(config.pruning, config.model), abstract_mesh(replicas, shards, card.kind)
    log(f"{count_weights(config.model, config.pruning):,} parameters on {replicas} x {shards} {card.kind}")
    build = functools.partial(make_trainer, task, _STEPS_PER_EPOCH, request.objects, mesh)
    fractions = window_fractions(config.model.n_embd, config.length.count_steps(_STEPS_PER_EPOCH))
    config, trainer = fit_to_devices(config, request.auto, build, fractions, log)
    memory, sent, refusal = plan_memory(trainer), communication(trainer), why_too_large(trainer, processes)
    in_base = trainer.method.storage.frozen if request.source and isinstance(config.method, LoRA) else frozenset()
    host, limit = host_plan(trainer, processes=processes), (config.execution.device_memory or 0) * GIB
    precision = trainer.layers.format.precision
    matmuls = "" if precision == "bf16" else f", matmuls in {precision}"
    stored = checkpoint_bytes(trainer, in_base)
    log(f"A step takes {rows} x {task.tokens_in_row} tokens; {trainer.method.describe()}{matmuls}")
    log(f"Memory for each card: {format_size(memory.total)} of {format_size(limit)} ({memory})")
    log(f"Memory for each process on its host: {host}")
    log(f"Each card sends {format_size(sum(sent))} in a step" + (f" ({sent})" if any(sent) else ""))
    log(f"A checkpoint takes {format_size(stored)}")
    log("It fits" if refusal is None else f"It does not fit: {refusal}")
    return Plan(refusal is None, memory.total, host.total, sum(sent), stored)


def _with_vocabulary(request: Request) -> RunConfig:
    config, model = request.config, request.source and request.source.model
    size = model.vocab_size if model else load_tokenizer(config.dataset.tokenizer).vocab_size
    return updated(config, {"vocab_size": size})


def _local_card(config: RunConfig, processes: int) -> _Card:
    devices = find_devices("auto" if config.execution.device in ("gpu", "cuda") else config.execution.device)
    if devices[0].platform != "gpu":
        return _Card() if processes == 1 else _IN_SEVERAL_PROCESSES
    return _Card(devices[0].device_kind, (capacity(devices) or 0) / GIB or _Card().memory, len(devices), local=True)
