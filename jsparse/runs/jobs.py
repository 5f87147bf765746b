"""What a run trains, and on what: a language model on text, or someone's own model on their batches."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jsparse.config.data import PREFERENCES
from jsparse.config.methods import LoRA
from jsparse.config.run import RunConfig
from jsparse.config.settings import updated
from jsparse.data import preview
from jsparse.data.batches import (
    BatchSource,
    Examples,
    ShuffledEpochs,
    count_batches,
    has_few_targets,
    long_batches,
)
from jsparse.data.dataset import Dataset
from jsparse.data.mixing import MixedEpochs, Source, describe_sources, rows_in_epoch
from jsparse.data.packing import Packed, describe_packing, max_segments
from jsparse.data.tokenizers.loading import Tokenizer
from jsparse.inference.scoring import Scorer
from jsparse.io.adapters import NO_TENSORS, merged, pairs_in
from jsparse.io.parameters import count_weights
from jsparse.io.tensors import Tensors
from jsparse.models.lora_targets import lora_spec
from jsparse.names import named_leaves, replace_leaves
from jsparse.printable import Log, Verbatim
from jsparse.runs.hooks.answers import validation_scorer
from jsparse.runs.hooks.sample import ProgressSample
from jsparse.runs.learning_rate import RateSearch
from jsparse.runs.lora_start import lora_start
from jsparse.runs.objective import TaskBatches, with_objective
from jsparse.runs.packaged_text import other_text, rehearsal_rows
from jsparse.runs.pruned_source import check_zeros_stay
from jsparse.runs.pruning import calibrated
from jsparse.runs.settings import Request
from jsparse.runs.unlearnt_tokens import with_tuned_rows, with_tuned_tokens
from jsparse.store.folder import RunRecord, check_data
from jsparse.store.metrics import read_rows
from jsparse.store.model_source import ModelSource
from jsparse.tasks.choice import task_for
from jsparse.tasks.custom import CustomBatches, CustomTask
from jsparse.tasks.pruned import PrunedTask
from jsparse.tasks.task import Task

_NO_EPOCHS = 2**31
_SHOWN_TOKENS = 60


class Job(NamedTuple):
    """A task with its data, and what the loop needs to know of both."""

    record: RunRecord
    task: Task
    source: BatchSource
    steps_per_epoch: int
    validation: Any
    """The held-out data in the form that the task's `batches` takes, or `None`."""
    parameters: int
    batches: str
    """A description of the batches, for the run's first line."""
    tokenizer: Tokenizer | None = None
    first_weights: Callable[[], Mapping[str, Any]] = dict
    """It returns the weights that replace the task's random ones."""
    receive: Callable[[Mapping[str, Any]], None] | None = None
    """It is called with the parameters that the run stands for, when the run ends or stops."""
    val_batches: int = 0
    sample: ProgressSample | None = None
    scorer: Scorer | None = None
    other: Examples | None = None
    """The text on which a pretrained model's forgetting is measured."""
    rate_search: RateSearch | None = None
    """It is `None` unless the run is to find its learning rate."""
    source_weights: Callable[[], Mapping[str, Any]] | None = None
    """The dense weights that a new run begins from, if it has a source."""
    loaded: list[Any] | None = None
    """It holds the first state until the run takes it, if that was loaded during the plan."""
    sources: Sequence[Source] = ()
    """The entries of the data, if `data_weights` mixes them."""
    continued: ModelSource | None = None
    """A new run's source if that is not its base: a delta, an adapter, or a run whose adapters it goes on with."""
    origin: ModelSource | None = None
    """The source of the first weights, without the adapters that the run goes on with."""
    in_base: Tensors = NO_TENSORS
    """The weights that the run's base has too. Checkpoints leave out those that are frozen."""

    @property
    def evaluates(self) -> bool:
        return self.validation is not None or self.other is not None

    def with_config(self, config: RunConfig) -> "Job":
        return self._replace(record=self.record._replace(config=config))


class OwnModel(NamedTuple):
    model: nnx.Module
    loss: Callable[[Any, Any], Any]
    data: Any
    val_data: Any


def language_job(request: Request, saved: RunRecord | None, data: Dataset, log: Log) -> Job:
    """Return the job of training a GPT on `data`."""
    config, out = with_objective(request, saved, data), request.out
    init, origin = config.init, request.source
    config = updated(config, {"vocab_size": data.vocab_size if saved is None else saved.config.model.vocab_size})
    if saved is None and origin is not None:
        model = origin.fitted(config.model, data.tokenizer, grow=init.grow_embeddings)
        config = dataclasses.replace(config, model=model)
        check_zeros_stay(config, origin, request.given)
        data = dataclasses.replace(data, tokenizer=data.tokenizer.with_generation(origin.generation))
    spare = [id_ for id_ in data.tokenizer.added_ids if id_ >= config.model.vocab_size]
    data.tokenizer.check_rows(data.holds(spare), config.model.vocab_size, "the `data`")
    config = with_tuned_tokens(config, origin, data, log) if saved is None else config
    adapters = in_base = NO_TENSORS
    if origin is not None and isinstance(config.method, LoRA):
        fixed = request.given if saved is None else LoRA.setting_names()
        config, origin, adapters, in_base = lora_start(config, origin, fixed, log)
    tuned = config.method.tuned_tokens
    rehearsed = rehearsal_rows(config, data)
    source = epochs_of(config, data, rehearsed, log)
    record = RunRecord(
        config, data.fingerprint, data.tokenizer.fingerprint, validation_fingerprint=data.validation_fingerprint
    )
    for note in data.notes + ([] if saved is None else check_data(out, record, saved)):
        log(f"note: {note}")
    batch_size, length = config.length.batch_size, data.train.length
    if request.verb != "train":
        _show_first_record(data, log)
    if isinstance(data.train, Packed):
        log(describe_packing(data.train, batch_size))
    other = other_text(config, data, out, log) if _measures_forgetting(config, out if saved else None) else None
    apart = [rows for entry in data.sources for rows in (entry.train, entry.validation)]
    long = long_batches(batch_size, data.train, data.validation, other, source.examples, *apart)
    # The records of `other_data` may be longer than any that trains.
    longest = min(max([config.model.block_size, *long]), config.model.positions)
    model = dataclasses.replace(config.model, block_size=longest)
    segments = max_segments(data.train, data.validation, other, rehearsed, *apart)
    make_task = task_for(data, config.preference.beta, request.objects.get("loss"))
    if config.pruning.prunes:
        make_task = functools.partial(PrunedTask, config.pruning)
    task = make_task(model, length, segments, tuned, long, skip_ignored=has_few_targets(data.train))

    is_its_base = origin is None or (origin is request.source and origin.kind not in ("delta", "adapter"))

    @functools.cache
    def source_weights() -> Tensors:
        assert origin is not None
        in_bfloat16 = config.method.freezes_matrices and config.execution.dtype != "float32"
        return origin.weights(config.model, log, bfloat16=in_bfloat16)

    def first_weights() -> Mapping[str, Any]:
        if init.init_from is None:
            return {}
        weights = source_weights()
        source_weights.cache_clear()  # They may hold a part of a checkpoint in memory.
        if isinstance(task, PrunedTask) and config.pruning.stores_sparse:
            return calibrated(weights, task, config, source, len(data.train), log)
        return with_tuned_rows(weights.replaced(adapters.shapes, adapters.__getitem__), config.model.tables, tuned)

    return Job(
        record,
        task,
        source if data.samples is None else TaskBatches(task, source),
        source.steps_per_epoch,
        data.validation,
        count_weights(config.model, config.pruning),
        f"{batch_size} x {length} tokens ({data.tokenizer.name}), {source.steps_per_epoch:,} to an epoch",
        data.tokenizer,
        first_weights,
        val_batches=sum(count_batches(rows, batch_size) for rows in (data.validation, other) if rows is not None),
        sample=None if (prompt := config.reporting.sample_prompt) is None else ProgressSample(prompt, config, data),
        scorer=validation_scorer(config, data),
        other=other,
        origin=origin,
        in_base=in_base,
        source_weights=source_weights if saved is None and init.init_from is not None else None,
        sources=data.sources,
        continued=None if is_its_base else request.source,
    )


def _show_first_record(data: Dataset, log: Log) -> None:
    if data.objective not in PREFERENCES:
        shown = preview.describe(preview.first_row(data.train), data.tokenizer, _SHOWN_TOKENS)
        log(Verbatim(f"The first record: {shown}"))
        return
    log(f"`objective` is {data.objective}, on {preview.describe_preferences(data.files)}")
    records = preview.records(data.files, data.tokenizer, data.block_size)
    for (number, side), record in zip(preview.sides(data.files), records, strict=False):
        if number > 1:
            return
        log(Verbatim(f"The first record, {side}: {preview.describe(record, data.tokenizer, _SHOWN_TOKENS)}"))


def _measures_forgetting(config: RunConfig, resumed: Path | None) -> bool:
    """Say whether the run scores other text. The packaged sample's loss needs that of step 0 to compare with."""
    if config.reporting.other_data:
        return True
    rows = [] if resumed is None else read_rows(resumed)
    if rows:
        return "other_loss" in rows[0]
    return config.init.init_from is not None and config.reporting.eval_at_start


def epochs_of(config: RunConfig, data: Dataset, rehearsed: Examples | None, log: Log) -> ShuffledEpochs:
    """Return the batches of the run. The `rehearsed` chats are mixed in as one more source."""
    parts = [source.train for source in data.sources] or [data.train]
    rows = rows_in_epoch(data.sources) or [len(data.train)]
    if rehearsed is not None:
        added = min(math.ceil(config.init.rehearsal * len(data.train)), len(rehearsed))
        parts, rows = [*parts, rehearsed], [*rows, added]
        log(
            f"An epoch adds {added:,} rows of ordinary chats to the data's {len(data.train):,}, so that the model "
            "keeps its other answers; give `rehearsal` 0 if all of them are meant to change"
        )
    for line in describe_sources(data.sources):
        log(line)
    if len(parts) == 1:
        return ShuffledEpochs(data.train, config.length.batch_size, config.init.seed)
    return MixedEpochs(parts, rows, config.length.batch_size, config.init.seed)


def custom_job(request: Request, saved: RunRecord | None, own: OwnModel) -> Job:
    """Return the job of training the caller's own model on their batches."""
    source, held_out = CustomBatches(own.data, "data"), None
    if own.val_data is not None:
        held_out = CustomBatches(own.val_data, "val_data")
        if not held_out.steps_per_epoch:
            raise ValueError("`val_data` is read at every evaluation; give a list of batches")
        if held_out.shapes != source.shapes:
            raise ValueError(
                f"a batch of `val_data` holds {held_out.shapes[1]}; give those of `data`, {source.shapes[1]}"
            )
    if not source.steps_per_epoch and request.config.length.steps is None:
        raise ValueError("`data` has no length, so it has no epochs; give `steps`")
    described = f"{source.steps_per_epoch or 'any number of'} batches of {source.shapes[1]}"
    if saved is not None and saved.data_fingerprint != described:
        raise ValueError(
            f"cannot resume {request.out} on {described}, as it had {saved.data_fingerprint}; give the same `data`"
        )
    task = CustomTask(own.model, own.loss, source.first)
    if saved is not None and saved.model_fingerprint != task.fingerprint:
        raise ValueError(
            f"cannot resume {request.out} with this `model`, as its arrays have other names or shapes; "
            "build it as before, and sparsify the same layers"
        )
    config = updated(request.config, {"batch_size": source.batch_size})

    return Job(
        RunRecord(config, described, "", model_fingerprint=task.fingerprint),
        task,
        source,
        source.steps_per_epoch or _NO_EPOCHS,
        held_out,
        sum(np.size(leaf) for leaf in named_leaves(nnx.state(own.model, nnx.Param)).values()),
        f"{source.batch_size} rows",
        receive=functools.partial(_update, own.model, lora=config.method if isinstance(config.method, LoRA) else None),
        val_batches=0 if held_out is None else held_out.steps_per_epoch or 0,
    )


def _update(model: nnx.Module, params: Mapping[str, Any], *, lora: LoRA | None) -> None:
    """Give `model` these values, each in the type and place of the one that it has. Adapters are merged."""
    state, parts = nnx.state(model, nnx.Not(nnx.RngState)), lora_spec(lora).adapted_weights(model) if lora else {}

    def value(name: str, old: Any) -> jax.Array:
        new = params[name]
        if lora and name in parts:
            new = merged(new, pairs_in(params, name, parts[name]), lora.scale)
        new = np.array(new, jnp.result_type(old))
        return jax.device_put(new, old.sharding if getattr(old, "committed", False) else None)

    nnx.update(model, replace_leaves(state, {name: value(name, old) for name, old in named_leaves(state).items()}))
