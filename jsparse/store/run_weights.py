"""The weights that a run stands for: which checkpoint is meant, and its arrays as a plain dense model."""

import functools
import math
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import jax
import numpy as np

from jsparse.config.methods import LoRA
from jsparse.config.run import RunConfig
from jsparse.io.adapters import Adapted, adapter_shapes, pairs_in
from jsparse.io.parameters import abstract_model, has_a_row_for_each_token, held_shapes, stored_shapes
from jsparse.io.tensors import Shapes, Tensors, resized
from jsparse.layers.parallel import TUNED_ROWS
from jsparse.models.lora_targets import lora_spec
from jsparse.models.sparse import sparse_matrices
from jsparse.optim.schedules import warmup_cosine
from jsparse.store.checkpoints import Checkpoints
from jsparse.store.folder import METRICS, saved_steps
from jsparse.store.metrics import LossCurve, Row, format_loss, read_rows

# Opening a checkpoint costs more than reading a small tensor, so neighbours up to this many weights come together.
_WEIGHTS_PER_READ = 2**27


class Choice(NamedTuple):
    """The step of a sound checkpoint, and what the user should hear about it."""

    step: int
    doubt: str | None
    """Why the step is not the run's result, if none was asked for. Such a checkpoint can be tried, but not exported."""
    notes: list[str]


def choose_step(run: Path, config: RunConfig, step: int | Literal["best", "last"] | None) -> Choice:
    """Without a `step`, a run that has ended stands for its best checkpoint, and any other run for its newest."""
    rows, saved = read_rows(run), saved_steps(run)
    if not saved:
        raise ValueError(f"{run} has no checkpoint yet; let it train to its first `save_interval`")
    if step is None:
        return _default_choice(run, config, rows, saved)
    curve, notes = LossCurve(rows), list[str]()
    if step == "last":
        chosen = Checkpoints(run).newest(notes.append) or 0
    elif step == "best":
        best = curve.best_of(saved)
        if best is None:
            raise ValueError(f"no checkpoint of {run} has a validation loss; give as `step` one of {_listed(saved)}")
        if best != curve.best_step:
            notes.append(
                f"the validation loss was lowest at step {curve.best_step}, which has no checkpoint, "
                f"so step {best} is taken"
            )
        chosen = _checked(run, best, saved)
    else:
        chosen = _checked(run, int(step), saved)
    if curve.is_broken(chosen):
        note = f"the run had diverged by step {chosen}, so these weights are broken"
        advice = curve.advice(chosen, saved)
        notes.append(f"{note}; {advice}" if advice else note)
    return Choice(chosen, None, notes)


def _default_choice(run: Path, config: RunConfig, rows: list[Row], saved: list[int]) -> Choice:
    curve, newest, notes = LossCurve(rows), saved[-1], list[str]()
    if curve.is_broken(max([newest, *(row["step"] for row in rows)])):
        good = curve.best_good(saved)
        if good is None:
            raise ValueError(
                f"{run} has diverged, and all its checkpoints are broken; train again with a lower `learning_rate`, "
                "or load or export it as it is with `step` last"
            )
        return Choice(_checked(run, good, saved), "has diverged", notes)
    ended = has_ended(config, rows, newest)
    lost_rows = not all(map(curve.covers, saved)) and (len(saved) > 1 or not ended)
    if lost_rows or not ended:
        doubt = f"has lost rows of {METRICS}, so its best step is not known" if lost_rows else "has not finished"
        return Choice(Checkpoints(run).newest(notes.append) or 0, doubt, notes)
    best = _checked(run, curve.best_of(saved) or newest, saved)
    if best != newest:
        loss = format_loss(curve.val_losses[best])
        notes.append(
            f"step {best} of {newest} is taken, as its validation loss of {loss} is the lowest of the checkpoints"
        )
    return Choice(best, None, notes)


def has_ended(config: RunConfig, rows: Sequence[Row], step: int) -> bool:
    """Return whether the run would take no step after `step` if it were resumed."""
    rows = [row for row in rows if row["step"] <= step]
    length, patience = config.length, config.reporting.patience
    if patience is not None and LossCurve(rows).evaluations_since_best >= patience:
        return True
    if length.steps is not None:
        return step >= length.steps
    epochs = [row for row in rows if isinstance(row.get("epoch"), int) and row["epoch"] > 0]
    if epochs:
        return step >= length.count_steps(epochs[-1]["step"] // epochs[-1]["epoch"])
    if (length.epochs or 1) >= 1 or not rows or rows[-1]["step"] != step:
        return False
    # No row of a run under one epoch tells its length, but the learning rate shows where its schedule ends.
    optimizer, learning_rate = config.optimizer, rows[-1].get("lr")
    schedule = warmup_cosine(
        peak=optimizer.learning_rate, steps=step, warmup_ratio=optimizer.warmup_ratio, min_ratio=optimizer.lr_min_ratio
    )
    return not isinstance(learning_rate, float) or math.isclose(learning_rate, schedule(step - 1), rel_tol=1e-4)


def _checked(run: Path, step: int, saved: list[int]) -> int:
    if step not in saved:
        raise ValueError(f"{run} has no checkpoint of `step` {step}; give one of {_listed(saved)}")
    if fault := Checkpoints(run).fault(step):
        raise ValueError(
            f"the checkpoint of step {step} in {run} is damaged ({fault}); "
            "copy it again, or load or export another `step`"
        )
    return step


def _listed(steps: list[int]) -> str:
    return ", ".join(map(str, steps))


def run_weights(
    run: Path, config: RunConfig, step: int, in_base: Tensors, in_memory: Mapping[str, np.ndarray] | None = None
) -> Adapted:
    """Return the weights of a sound checkpoint in their stored types, and its adapters if it has any.

    `in_base` are the weights that it leaves to its base. Tuned rows go into their embedding tables, and sparse matrices
    get their zeros. If the checkpoint's arrays are `in_memory`, no file is read. Several threads may read the tensors
    at once.
    """
    model = config.model
    held, shapes = held_shapes(model), stored_shapes(model)
    tuned_ids = list(config.method.tuned_tokens)
    tuned_rows = {f"{table}.weight": f"{table}.{TUNED_ROWS}" for table in model.tables if tuned_ids}
    sparse = {matrix.weight: matrix for matrix in sparse_matrices(held, config.pruning) if config.pruning.stores_sparse}

    def arrays_of(name: str) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the checkpoint's arrays from which the weight `name` is made."""
        arrays: dict[str, tuple[int, ...]] = {}
        if name in sparse:
            arrays |= sparse[name].shapes
        elif name not in in_base:
            arrays[name] = held[name]
        if name in tuned_rows:
            arrays[tuned_rows[name]] = (len(tuned_ids), model.n_embd)
        return arrays

    def read_arrays(wanted: Shapes) -> dict[str, np.ndarray]:
        likes = {f"params.{name}": jax.ShapeDtypeStruct(shape, np.float32) for name, shape in wanted.items()}
        stored = in_memory or Checkpoints(run).read(step, likes)
        return {name: stored[f"params.{name}"] for name in wanted}

    group_of, weights_before = {}, 0
    for name in sorted(held):
        group_of[name] = weights_before // _WEIGHTS_PER_READ
        weights_before += 0 if name in in_base else math.prod(held[name])
    reading = threading.Lock()

    @functools.lru_cache(2)  # A thread may still need the group before.
    def read_group(number: int) -> dict[str, np.ndarray]:
        names = [name for name in held if group_of[name] == number]
        return read_arrays({array: shape for name in names for array, shape in arrays_of(name).items()})

    def read(name: str) -> np.ndarray:
        with reading:
            group = read_group(group_of[name])
        if name in sparse:
            return sparse[name].dense(group)
        tensor = in_base[name] if name in in_base else group[name]
        if name in tuned_rows:
            tensor = np.array(tensor)
            tensor[tuned_ids] = group[tuned_rows[name]]
        return resized(tensor, shapes[name][0])

    frozen = Tensors(shapes, in_base.__getitem__, in_base.rows)
    frozen = frozen.replaced({name: shape for name, shape in shapes.items() if arrays_of(name)}, read)
    if not isinstance(config.method, LoRA):
        return Adapted(frozen, {}, 1, frozenset())
    lora = lora_spec(config.method)
    parts = lora.adapted_weights(abstract_model(model, "float32"))
    layouts = [adapter_shapes(name, held[name][1], rows, lora.rank) for name, rows in parts.items()]
    adapters = read_arrays({name: shape for layout in layouts for name, shape in layout.items()})
    grown = [name for name in shapes if config.init.grow_embeddings and has_a_row_for_each_token(name, model)]
    pairs = {name: pairs_in(adapters, name, rows) for name, rows in parts.items()}
    return Adapted(frozen, pairs, lora.scale, frozenset(in_base).difference(tuned_rows, grown))
