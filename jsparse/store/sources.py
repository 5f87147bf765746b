"""The source of a model, opened once: a run, a Hugging Face folder or hub name, an export, a delta or an adapter.

Opening a source reads only what describes the model. JAX is imported when the weights are asked for.
"""

import contextlib
import dataclasses
import functools
import numbers
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jsparse.config.methods import LoRA
from jsparse.config.model import GPTConfig
from jsparse.data.tokenizers.loading import SAVED_FILE
from jsparse.io.adapters import NO_TENSORS, Adapted, only
from jsparse.io.delta import Base, Delta, fingerprint, read_delta
from jsparse.io.hub_model import ADAPTER_CONFIG, CONFIG, HubFiles, HubModel
from jsparse.io.hub_towers import Towers
from jsparse.io.tensors import Safetensors, Shapes, Tensors, watch
from jsparse.io.weights import Header, open_export, read_header
from jsparse.printable import Log
from jsparse.store import bases, carried_tokenizer, folder
from jsparse.store.folder import absolute_source, is_run, saved_steps
from jsparse.store.model_source import ModelSource

if TYPE_CHECKING:
    from jsparse.store.run_weights import Choice

Name = str | os.PathLike[str]
Step = int | Literal["best", "last"] | None

PRETRAINED_BLOCK_SIZE = 1024


def open_source(name: Name, base: Name | None = None, *, step: Step = None) -> ModelSource:
    """Open the model at a path or of that name on the hub.

    `base` is where the base of a delta, an adapter or a LoRA run is now. `step` names a run's checkpoint.
    """
    if not isinstance(name, str | os.PathLike):
        raise ValueError(f"`source` is of type {type(name).__name__}; give a path or a name on the hub")
    if not os.fspath(name):
        raise ValueError("the model's name is empty; give a run, an export, a Hugging Face folder or a hub name")
    if step not in (None, "best", "last") and (isinstance(step, bool) or not isinstance(step, numbers.Integral)):
        raise ValueError(f"`step` is {step!r}; give a whole number, 'best' or 'last'")
    source = _opened(absolute_source(name), None if base is None else absolute_source(base), step)
    if base is not None and source.kind != "delta" and source.lora_rank is None:
        raise ValueError(f"`base` has no effect, as {source} is not a delta, an adapter or a LoRA run; drop it")
    if step is not None and source.kind != "run":
        raise ValueError(f"`step` has no effect, as {source} is not a run; drop it")
    return source


def _opened(name: str, base: str | None, step: Step) -> ModelSource:
    path = Path(name)
    if is_adapter(name):
        from jsparse.store.adapter_source import AdapterSource

        return AdapterSource(name, base)
    if not path.is_absolute():
        return HubSource(name)
    if not path.is_dir():
        file = open_export(path)
        delta = read_delta(file)
        return ExportSource(name, file, read_header(file)) if delta is None else DeltaSource(name, delta, base)
    if is_run(path):
        return RunSource(name, step, base)
    if (path / CONFIG).is_file():
        return HubSource(name)
    raise ValueError(
        f"{name} is not a run or a Hugging Face model, as it has no {folder.RECORD}, no {CONFIG} and no "
        f"{ADAPTER_CONFIG}; give the folder that a run was trained into, or a folder that Transformers or PEFT saved"
    )


def is_adapter(name: str) -> bool:
    """Return whether an `absolute_source` is a PEFT adapter."""
    path = Path(name)
    if path.is_absolute():
        return (path / ADAPTER_CONFIG).is_file() and not is_run(path)
    return HubFiles(name).is_adapter


class HubSource(ModelSource):
    kind = "hub"
    is_pretrained = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._hub = HubModel(name)
        self.has_towers = self._hub.has_towers
        context = self._hub.config.block_size
        block_size = min(context, PRETRAINED_BLOCK_SIZE)
        self.model = dataclasses.replace(self._hub.config, block_size=block_size, max_positions=context)

    @functools.cached_property
    def own_tokenizer(self) -> str | None:
        return self._hub.tokenizer_folder()

    @functools.cached_property
    def generation(self) -> Mapping[str, Any]:
        return self._hub.generation()

    def own_weights(self) -> Tensors:
        return self._tensors

    def towers(self) -> Towers | None:
        return self._hub.towers(self._tensors)

    @functools.cached_property
    def _tensors(self) -> Tensors:
        from jsparse.io.parameters import stored_shapes

        return self._hub.tensors(stored_shapes(self._hub.config))


class RunSource(ModelSource):
    kind = "run"

    def __init__(self, name: str, step: Step, base: str | None = None) -> None:
        super().__init__(name)
        self.record = folder.read_record(self.path)
        if "model" in self.record.objects:
            raise ValueError(
                f"{name} holds a model of your own class; "
                "the call that trained it puts its weights into that model, with `resume`"
            )
        self.model, self._tokenizer_fingerprint = self.record.config.model, self.record.tokenizer_fingerprint
        self._given_step, self._given_base = step, base
        method = self.record.config.method
        self.lora_rank = method.lora if isinstance(method, LoRA) else None

    @property
    def step(self) -> int:
        return self._choice.step

    @property
    def own_tokenizer(self) -> str:
        if not (self.path / SAVED_FILE).is_file():
            raise ValueError(f"{self} has no {SAVED_FILE}; copy the whole run")
        return self.name

    def own_weights(self) -> Tensors:
        self.in_base()  # A missing base is named at once.
        return self._stored().merged()

    def adapted(self) -> Adapted | None:
        return self._stored() if self.lora_rank else None

    def with_base(self, base: str) -> ModelSource:
        return RunSource(self.name, self._given_step, base) if self.lora_rank else self

    def in_base(self) -> Tensors:
        """Return the weights that the checkpoint leaves to the run's base, which is read and checked if it has any."""
        return only(self._base_weights, self._left_to_base) if self._left_to_base else NO_TENSORS

    def _stored(self) -> Adapted:
        """Read the checkpoint. The tensors are made anew each time, since they hold on to the part last read."""
        from jsparse.store.run_weights import run_weights

        assert self.record is not None
        step = self.step
        try:
            self._check_same_checkpoint()
        except (ValueError, FileNotFoundError):
            raise ValueError(
                f"the checkpoint of step {step} in {self} was removed or replaced after it was loaded; "
                "load the run again, and raise `keep_checkpoints` if it is still training"
            ) from None
        in_base = Tensors(self._left_to_base, lambda name: self._base_weights[name])
        return run_weights(self.path, self.record.config, step, in_base)

    @functools.cached_property
    def _left_to_base(self) -> Shapes:
        from jsparse.io.parameters import stored_shapes
        from jsparse.store.checkpoints import Checkpoints

        names = Checkpoints(self.path).in_base(self.step) if self.lora_rank else frozenset()
        return {name: shape for name, shape in stored_shapes(self.described_model()).items() if name in names}

    @functools.cached_property
    def _base_weights(self) -> Tensors:
        try:
            base = self.tuned_from()
            if base is None:
                raise ValueError(f"its {bases.BASE_FILE} is missing; copy the whole run")
            if Path(base.name) == self.path:
                raise ValueError("it lies in the place of that; give the one that the run began from with `base`")
            return open_base(base, self.model).unpadded_weights(self.described_model())
        except ValueError as error:
            raise ValueError(f"{self} holds LoRA's adapters without their base, and {error}") from None

    def _begin_export(self, log: Log) -> None:
        if self._choice.doubt:
            self._refuse_unchosen(f"{self} {self._choice.doubt}")
        super()._begin_export(log)

    def tuned_from(self) -> Base | None:
        base = bases.read_base(self.path)
        if base is None or not self.lora_rank:
            return base
        return base._replace(name=self._given_base) if self._given_base else bases.locate(base, self.path)

    def as_base(self) -> Base:
        from jsparse.store.checkpoints import Checkpoints

        Checkpoints(self.path).pin(self.step)
        base, earlier = super().as_base(), None
        with contextlib.suppress(ValueError):
            earlier = self.tuned_from()
        # A checkpoint has the types of training, so a tuned run hands on those of its own base.
        return base if earlier is None else base._replace(types=earlier.types)

    def _notes(self) -> list[str]:
        step, doubt, notes = self._choice
        return [*notes, f"{self} {doubt}, and its step {step} is taken"] if doubt else notes

    def _refuse_unchosen(self, doubt: str) -> None:
        if self._given_step is None:
            raise ValueError(f"{doubt}; to export it all the same, give `step` {self.step} or another")

    @functools.cached_property
    def _choice(self) -> "Choice":
        from jsparse.store.checkpoints import MANIFEST, Checkpoints
        from jsparse.store.run_weights import choose_step

        assert self.record is not None
        choice = choose_step(self.path, self.record.config, self._given_step)
        self._check_same_checkpoint = watch(Checkpoints(self.path).path(choice.step) / MANIFEST)
        return choice


class FinishedRun(RunSource):
    """A run that this process has just finished, and that stands for `step`. Its last save may still be going on.

    `arrays` are those of that step's checkpoint, if they are in memory, and `in_base` the weights that it leaves out.
    """

    def __init__(self, path: Path, step: int, arrays: Mapping[str, np.ndarray] | None, in_base: Tensors) -> None:
        super().__init__(str(path.resolve()), None)
        self._step, self._arrays, self._in_base = step, arrays, in_base

    def in_base(self) -> Tensors:
        return self._in_base

    def _stored(self) -> Adapted:
        from jsparse.store.run_weights import run_weights

        assert self.record is not None
        return run_weights(self.path, self.record.config, self.step, self._in_base, self._arrays)

    @functools.cached_property
    def _choice(self) -> "Choice":
        from jsparse.store.run_weights import Choice, choose_step

        assert self.record is not None
        if self._arrays is None:
            return choose_step(self.path, self.record.config, self._step)
        return Choice(self._step, None, [])


class ExportSource(ModelSource):
    """A model in one safetensors or `.nfv1` file."""

    kind = "export"

    def __init__(self, name: str, file: Tensors, header: Header | None) -> None:
        super().__init__(name)
        self._file, self._header = file, header
        if header is not None:
            self.model, self._tokenizer_fingerprint = header.model, header.tokenizer_fingerprint
            self.is_pretrained = header.model.model_type is not None

    @functools.cached_property
    def own_tokenizer(self) -> str | None:
        return None if self._header is None else carried_tokenizer.unpack(self.path, self._header, lambda: None)

    def own_weights(self) -> Tensors:
        if isinstance(self._file, Safetensors):
            self._file.check_floats(*self._file)
        return self._file


class DeltaSource(ModelSource):
    kind = "delta"
    is_pretrained = True

    def __init__(self, name: str, delta: Delta, base: str | None) -> None:
        super().__init__(name)
        self.delta, self._given_base, self.lora_rank = delta, base, delta.lora_rank
        self.model, self._tokenizer_fingerprint = delta.header.model, delta.header.tokenizer_fingerprint

    @functools.cached_property
    def own_tokenizer(self) -> str:
        return carried_tokenizer.unpack(self.path, self.delta.header, lambda: self._base_source.own_tokenizer)

    def own_weights(self) -> Tensors:
        return self._applied().merged()

    def adapted(self) -> Adapted | None:
        return self._applied() if self.lora_rank else None

    def with_base(self, base: str) -> ModelSource:
        return DeltaSource(self.name, self.delta, base)

    def _applied(self) -> Adapted:
        return self.delta.applied(self._checked_base.unpadded_weights(self.delta.header.model))

    def tuned_from(self) -> Base:
        return self.delta.base._replace(name=self._base_source.name)

    def as_base(self) -> Base:
        """A run that begins from a delta shares its base, so deltas never form a chain."""
        return self.tuned_from()

    @functools.cached_property
    def _base_source(self) -> ModelSource:
        try:
            source = open_source(self._given_base or bases.locate(self.delta.base, self.path).name)
            if source.kind in ("delta", "adapter"):
                raise ValueError(f"{source} is {'a delta' if source.kind == 'delta' else 'an adapter'} itself")
        except ValueError as error:
            raise ValueError(f"{self} needs its base, which `base` can point to ({error})") from None
        return source

    @functools.cached_property
    def _checked_base(self) -> ModelSource:
        return open_base(self.tuned_from(), self.delta.header.model)


def open_base(base: Base, config: GPTConfig | None = None) -> ModelSource:
    """Open `base`, and check that its weights fit `config` and still have its fingerprint. This reads all of them."""
    advice = "give the one that the run began from with `base`"
    if Path(base.name).is_absolute() and not Path(base.name).exists():
        raise ValueError(f"{base.name} does not exist any more; {advice}")
    try:
        for source in _candidates(base):
            if config is not None:
                source.unpadded_weights(config)
            if fingerprint(source.own_weights()) == base.fingerprint:
                return source
    except ValueError as error:
        raise ValueError(f"{base.name} cannot be the base; {advice} ({error})") from None
    raise ValueError(f"{base.name} is the wrong base, or its weights have changed; {advice}")


def _candidates(base: Base) -> Iterator[ModelSource]:
    """Of a run, yield the checkpoint on record, whichever is its best by now, or without one on record each in turn."""
    path = Path(base.name)
    if not is_run(path):
        yield open_source(base.name)
        return
    if base.step not in (None, *saved_steps(path)):
        raise ValueError(f"it has no checkpoint of step {base.step}")
    if base.step is not None:
        yield RunSource(absolute_source(path), base.step)
        return
    for step in reversed(saved_steps(path)):
        source = RunSource(absolute_source(path), step)
        with contextlib.suppress(ValueError):  # A damaged checkpoint is passed over.
            source.own_weights()
            yield source


@contextlib.contextmanager
def finding_base(source: ModelSource | None) -> Iterator[Future[Base | None]]:
    """Yield the base of a run that begins from `source`. The first process reads it in a thread during the block."""
    from jsparse.parallel import hosts

    reads = hosts.is_first()
    with ThreadPoolExecutor(1, "jsparse-base") as thread:
        base = thread.submit(lambda: source.as_base() if source is not None and reads else None)
        yield base
    base.result()
