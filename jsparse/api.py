"""The library's verbs. Each verb of the command line is a few lines over one of them."""

import inspect
import numbers
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, get_args

from jsparse.config.keywords import TrainSettings, TuneSettings
from jsparse.config.recipes import Verb
from jsparse.config.settings import Settings
from jsparse.data.sources import paths
from jsparse.inference.language_model import LanguageModel, load
from jsparse.printable import printable
from jsparse.runs.release import releasing_arrays
from jsparse.runs.result import Plan, PrunedRun, Run
from jsparse.runs.settings import resolve

if TYPE_CHECKING:
    from flax import nnx

__all__ = ["LanguageModel", "load", "plan", "prune", "train", "tune"]

Function = TypeVar("Function", bound=Callable[..., Any])


def _with_settings(function: Function) -> Function:
    """List the settings in the signature of `function`, where notebooks and `help` look. Editors read `Unpack`."""
    signature = inspect.signature(function)
    *parameters, settings = signature.parameters.values()
    (keywords,) = get_args(settings.annotation)
    for name, kind in keywords.__annotations__.items():
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=..., annotation=kind))
    function.__signature__ = signature.replace(parameters=[*parameters, settings])  # type: ignore[attr-defined]
    return function


def show(message: str) -> None:
    print(printable(message), flush=True)


@_with_settings
def train(
    *,
    data: Any = None,
    out: str | os.PathLike[str] | None = None,
    model: "nnx.Module | None" = None,
    loss: Callable[[Any, Any], Any] | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    log: Callable[[str], None] | None = show,
    **settings: Unpack[TrainSettings],
) -> Run:
    """Train into the folder `out`, as `jsparse train` does. The `settings` have the names of its flags.

    `data` and `val_data` are paths, globs, or any iterable of records. `optimizer` may also be an optax optimizer,
    or a function such as `optax.lion` that makes one from the learning rate; `policy` may also be a `Policy`.
    `callback` is called with each row of `metrics.jsonl`, and `log` with each line of progress; `None` shows nothing.

    With `model` and `loss`, your own NNX model trains, and has the trained weights afterwards. `loss(model, batch)` is
    the mean over a batch, which is a pytree of arrays. `data` is then a list of batches, an iterator of them, or a
    function from the step to its batch.

    Ctrl-C or SIGTERM saves a checkpoint and raises `KeyboardInterrupt`; `resume=True` then goes on, bit for bit. An
    exception in `callback` stops the run in the same way, and is raised after the save. `overwrite=True` replaces a run
    that is in `out`, so that a notebook's cell can run twice. `export` is a Hugging Face folder for the finished model.
    """
    return _run("train", _with_arguments(settings, data=data, out=out), model, loss, callback, log)


@_with_settings
def tune(
    model: "str | os.PathLike[str] | nnx.Module | None" = None,
    *,
    data: Any = None,
    out: str | os.PathLike[str] | None = None,
    loss: Callable[[Any, Any], Any] | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    log: Callable[[str], None] | None = show,
    **settings: Unpack[TuneSettings],
) -> Run:
    """Fine-tune `model` as `train` would, with Muon on a moving window of columns, or with LoRA if `lora` is a rank.

    `model` is anything that `load` takes, or with `loss` your own NNX model. A run that is resumed needs no source.
    Records with `chosen` and `rejected` train by DPO.

    With a stored model, `loss(log_probs, batch)` gives each target's loss, or their mean. `log_probs` is float32
    `[rows, length]`, and zero where `batch["mask"]` is false. `batch` also has each numeric field of the records, and
    "inputs", "targets" and "segment_ids", all in that shape.
    """
    source, module = (model, None) if isinstance(model, str | os.PathLike) else (None, model)
    return _run("tune", _with_arguments(settings, model=source, data=data, out=out), module, loss, callback, log)


@_with_settings
def prune(
    model: str | os.PathLike[str] | None = None,
    *,
    density: float | None = None,
    data: Any = None,
    out: str | os.PathLike[str] | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    log: Callable[[str], None] | None = show,
    **settings: Unpack[TrainSettings],
) -> PrunedRun:
    """Keep the share `density` of the MLPs' weights in `model`, and `train` what is left on `data` to recover.

    `model` is anything that `load` takes. Weights are ranked by their size times that of their input, singly or in
    squares of `weight_block`. A run that is resumed needs neither `model` nor `density`.
    """
    if not isinstance(model, str | os.PathLike | None):
        raise ValueError(f"`model` is of type {type(model).__name__}; give a path or a name on the hub")
    if density is not None and not (isinstance(density, numbers.Real) and 0 < float(density) < 1):
        raise ValueError(f"`density` must lie in (0, 1), not {density!r:.80}")
    given = _with_arguments(settings, model=model, density=density, data=data, out=out)
    run = _run("prune", given, None, None, callback, log)

    from jsparse.parallel import hosts
    from jsparse.runs.pruning import assessed

    with releasing_arrays():
        return assessed(run, log if log and hosts.is_first() else lambda text: None)


@_with_settings
def plan(
    model: str | os.PathLike[str] | None = None,
    *,
    data: Any = None,
    out: str | os.PathLike[str] | None = None,
    tuning: bool = True,
    num_processes: int = 1,
    log: Callable[[str], None] | None = show,
    **settings: Unpack[TrainSettings],
) -> Plan:
    """Return what `tune` would take with these `settings`, or without `tuning` what `train` would, as `--dry_run` does.

    It reads no weights and no `data`, and writes nothing to `out`. `data_parallel` times `tensor_parallel` is the
    number of cards, which need not be there, and `device_memory` the GiB to count on for each.
    """
    if not isinstance(num_processes, numbers.Integral) or num_processes < 1:
        raise ValueError(f"`num_processes` must be a whole number from 1, not {num_processes!r:.80}")
    request = resolve(_with_arguments(settings, model=model), "tune" if tuning else "train", dry=True)
    if tuning and request.config.init.init_from is None:
        raise ValueError("the model to tune is missing; give a hub name, or a folder with its config.json")

    from jsparse.runs.dry_run import dry_run

    return dry_run(request, num_processes, log or (lambda text: None))


def _with_arguments(settings: Mapping[str, Any], **arguments: Any) -> Settings:
    """Return `settings` with those of a verb's own `arguments` that are given, under their names as settings."""
    merged = dict(settings)
    for argument, value in arguments.items():
        name = {"model": "init_from", "density": "weight_density"}.get(argument, argument)
        if value is not None and name in settings:
            raise ValueError(f"`{name}` is the same as the argument `{argument}`; give it once")
        if value is not None:
            merged[name] = value
    return merged


def _run(verb: Verb, settings: Settings, model: Any, loss: Any, callback: Any, log: Any) -> Run:
    for name, function in (("loss", loss), ("callback", callback), ("log", log)):
        if not (function is None or callable(function)):
            raise ValueError(f"`{name}` must be a function, not {function!r:.80}")
    if model is None and loss is not None and any(map(settings.get, ("init_from", "resume", "config"))):
        settings = settings | {"loss": loss}
    elif model is not None or loss is not None:
        _check_own(model, loss)
    request = resolve(settings, verb, own_model=model is not None)
    if model is None:
        paths.expand(request.config.dataset.data)  # A wrong path is named before JAX loads.
        if verb != "train" and request.config.init.init_from is None:
            raise ValueError(f"the model to {verb} is missing; give a hub name, a folder, a run or an export first")
    if verb == "prune" and not request.config.pruning.stores_sparse:
        raise ValueError("prune takes the weights out at once; for `weight_schedule` gradual or a dense run, use train")

    from jsparse.runs import training
    from jsparse.runs.jobs import OwnModel

    own = None if model is None else OwnModel(model, loss, settings.get("data"), settings.get("val_data"))
    with releasing_arrays():
        return training.train(request, own, log, callback)


def _check_own(model: Any, loss: Any) -> None:
    from flax import nnx

    if model is None:
        raise ValueError("`loss` needs a model; give your NNX module as `model`, or a pretrained one to tune")
    if not isinstance(model, nnx.Module):
        raise ValueError(
            f"`model` must be an NNX module, with `loss`, not {type(model).__name__}; "
            "to start from a stored model, give its name to tune, or as `init_from`"
        )
    if loss is None:
        raise ValueError("`model` needs `loss`; give a function of the model and a batch")
