"""A model's weights from any source, read as they are asked for."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

from jsparse.config.model import GPTConfig
from jsparse.config.pruning import Pruning
from jsparse.config.training import Execution
from jsparse.io.delta import Base, fingerprint, read_delta
from jsparse.io.hub_weights import HubModel
from jsparse.io.parameters import abstract_model, grown, held_shapes, padded, stored_shapes
from jsparse.io.tensors import Shapes, Tensors, resized, rounded_stochastically
from jsparse.io.weights import read_header, read_weights
from jsparse.layers.lora import adapter_shapes, merged
from jsparse.layers.parallel import TUNED_ROWS, row_parts
from jsparse.models.sparse import sparse_matrices
from jsparse.parallel.mesh import find_devices
from jsparse.store.checkpoints import Checkpoints
from jsparse.store.folder import read_record
from jsparse.store.sources import base_of, kind_of
from jsparse.store.steps import choose_step
from jsparse.training.methods.choice import tuned_tokens

Log = Callable[[str], None]

# Opening a checkpoint costs more than reading a small tensor, so neighbours up to this many weights come together.
_WEIGHTS_PER_READ = 2**27


def load_weights(source: str | Path, config: GPTConfig, log: Log, base: str | None = None) -> Tensors:
    """Weights as the model holds them, with the vocabulary padded, each in its stored type.

    Names and shapes are checked at once, and values when they are read. A run gives the checkpoint that it stands for.
    """
    return held_weights(stored_weights(source, config, log, base), source, config)


def held_weights(tensors: Tensors, source: str | Path, config: GPTConfig) -> Tensors:
    """The stored `tensors` of `source` with their padding. One that is not finite is refused when it is read."""

    def finite(name: str, tensor: np.ndarray) -> np.ndarray:
        if not np.isfinite(tensor).all():
            raise ValueError(f"{name} of {source} is not finite; give a model that has not diverged")
        return tensor

    # In the model's order, whichever the source has.
    shapes = {name: tensors.shapes[name] for name in held_shapes(config)}
    checked = Tensors(shapes, lambda n: finite(n, tensors[n]), lambda n, rows: finite(n, tensors.rows(n, rows)))
    return padded(checked, config)


def weights_to_run(tensors: Tensors, source: str | Path, config: GPTConfig, execution: Execution) -> Tensors:
    """`held_weights` for sampling or evaluating in the type that `execution` takes."""
    on_accelerator = find_devices(execution.device)[0].platform != "cpu"
    in_bfloat16 = execution.dtype == "bfloat16" or (execution.dtype == "auto" and on_accelerator)
    return held_weights(for_bfloat16(tensors, source) if in_bfloat16 else tensors, source, config)


def for_bfloat16(tensors: Tensors, source: str | Path) -> Tensors:
    """`tensors` of `source`, for a model that will round its matrices to the nearest bfloat16.

    That would undo much of what LoRA has learnt, so its merged matrices are rounded here as an export's are.
    """
    if kind_of(source) != "run" or not read_record(Path(source).expanduser()).config.sparsity.lora:
        return tensors
    matrices = {name: shape for name, shape in tensors.shapes.items() if name.startswith("blocks.") and len(shape) == 2}
    return tensors.replaced(matrices, lambda name: rounded_stochastically(name, np.asarray(tensors[name], np.float32)))


def stored_weights(source: str | Path, config: GPTConfig, log: Log, base: str | None = None) -> Tensors:
    """Without the padding. A model that says what it holds gets rows for further ids of `config`."""
    return _fitted(own_weights(source, log, base), source, config)


def own_weights(source: str | Path, log: Log, base: str | None = None) -> Tensors:
    """As `source` holds them, whatever model they are meant for."""
    path, kind = Path(source).expanduser(), kind_of(source)
    if kind == "hub":
        hub = HubModel(source)
        return hub.tensors(stored_shapes(hub.config))
    if kind == "run":
        choice = choose_step(path, None, log)
        if choice.doubt:
            log(f"{source} {choice.doubt}, and its step {choice.step} is taken")
        return run_weights(path, choice.step)
    if delta := read_delta(path):
        return delta.applied(base_weights(delta.base._replace(name=base_of(delta, base)), delta.header.model))
    return read_weights(path)


def base_weights(base: Base, config: GPTConfig) -> Tensors:
    """The stored weights of `base`, if they are still those that it names. Checking reads all of them."""
    mend = "give the one that the run began from with `base`"
    try:
        if (own := matching_weights(base, config)) is not None:
            return own
    except ValueError as error:
        raise ValueError(f"{base.name} cannot be the base; {mend} ({error})") from None
    raise ValueError(f"{base.name} is the wrong base, or its weights have changed; {mend}")


def matching_weights(base: Base, config: GPTConfig | None = None) -> Tensors | None:
    """The weights at the base's place that have its fingerprint, fitted to `config` if that is given."""
    for tensors in _candidates(base):
        fitted = tensors if config is None else _fitted(tensors, base.name, config)
        if fingerprint(tensors) == base.fingerprint:
            return fitted
    return None


def _candidates(base: Base) -> Iterator[Tensors]:
    """Of a run, the checkpoint on record, whichever is its best by now; without one on record, each in turn."""
    if kind_of(base.name) != "run":
        yield own_weights(base.name, lambda _: None)
        return
    run = Path(base.name).expanduser()
    checkpoints = Checkpoints(run)
    if base.step is not None and base.step not in checkpoints.steps():
        raise ValueError(f"it has no checkpoint of step {base.step}")
    for step in checkpoints.steps()[::-1] if base.step is None else [base.step]:
        if not checkpoints.fault(step):
            yield run_weights(run, step)


def run_weights(run: Path, step: int) -> Tensors:
    """The weights of a sound checkpoint in their stored types, without the padding. Nothing else reads them.

    LoRA's adapters are merged into their matrices, which makes those float32. Tuned rows go into their tables.
    Sparse matrices get their zeros.
    """
    settings, checkpoints = read_record(run).config, Checkpoints(run)
    config, rank = settings.model, settings.sparsity.lora
    parts = row_parts(abstract_model(config, "float32")) if rank else {}
    held, shapes = held_shapes(config), stored_shapes(config)
    ids = list(tuned_tokens(settings.sparsity))
    tuned = {f"{table}.weight": f"{table}.{TUNED_ROWS}" for table in config.tables if ids}
    sparse = {m.weight: m for m in sparse_matrices(held, settings.pruning) if settings.pruning.stores_sparse}
    group_of, before = {}, 0
    for name in sorted(held):
        group_of[name], before = before // _WEIGHTS_PER_READ, before + math.prod(held[name])

    group: dict[str, np.ndarray] = {}

    def read(name: str) -> np.ndarray:
        if (sparse[name].values if name in sparse else name) not in group:
            group.clear()
            names = [other for other in held if group_of[other] == group_of[name]]
            wanted = {n: held[n] for n in names if n not in sparse}
            wanted |= {part: shape for n in names if n in sparse for part, shape in sparse[n].shapes.items()}
            wanted |= {
                a: shape
                for n in names
                if n in parts
                for a, shape in adapter_shapes(n, held[n], parts[n], rank or 0).items()
            }
            wanted |= {tuned[n]: (len(ids), config.n_embd) for n in names if n in tuned}
            arrays = checkpoints.read(
                step, {f"params.{n}": jax.ShapeDtypeStruct(s, np.float32) for n, s in wanted.items()}
            )
            group.update({n: arrays[f"params.{n}"] for n in wanted})
            for table in tuned.keys() & group.keys():
                group[table] = np.array(group[table])
                group[table][ids] = group[tuned[table]]
        if name in sparse:
            return sparse[name].dense(group)
        return merged(name, group, parts[name]) if name in parts else resized(group[name], shapes[name][0])

    return Tensors(shapes, read)


def count_weights(config: GPTConfig, pruning: Pruning | None = None) -> int:
    """Without the rows that pad the vocabulary, and the zeros that `pruning` leaves in the end."""
    shapes = stored_shapes(config)
    zeros = sum((m.cells - m.count) * m.block**2 for m in sparse_matrices(shapes, pruning or Pruning()))
    return sum(map(math.prod, shapes.values())) - zeros


def _fitted(tensors: Tensors, source: str | Path, config: GPTConfig) -> Tensors:
    if kind_of(source) != "export" or read_header(Path(source).expanduser()):
        tensors = grown(tensors, config)
    _check_fit(source, tensors.shapes, stored_shapes(config))
    return tensors


def _check_fit(source: str | Path, found: Shapes, wanted: Shapes) -> None:
    faults = [f"{name} is missing" for name in wanted if name not in found]
    for name, shape in found.items():
        if name not in wanted:
            faults.append(f"{name} is not in the model")
        elif shape != wanted[name]:
            faults.append(f"{name} is {list(shape)} and not {list(wanted[name])}")
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ValueError(
            f"{source} does not fit the model: {', '.join(faults[:3])}{more}; "
            "give the settings and the `tokenizer` that it was trained with, or export it again if it is cut off"
        )
