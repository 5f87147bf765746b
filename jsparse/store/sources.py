"""The source of a model, opened once: a run, a Hugging Face folder or hub name, an export or a delta.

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

from jsparse.config.model import GPTConfig
from jsparse.config.settings import flatten
from jsparse.data.tokenizers.loading import Tokenizer, load_tokenizer
from jsparse.io.delta import Base, Delta, fingerprint, read_delta
from jsparse.io.hub_model import ADAPTER_CONFIG, CONFIG, TOKENIZER, HubModel, with_commit
from jsparse.io.tensors import Tensors, rounded_stochastically, watch
from jsparse.io.weights import Header, read_header, read_weights
from jsparse.printable import Log
from jsparse.store import bases, carried_tokenizer
from jsparse.store.folder import (
    RECORD,
    RunRecord,
    absolute_source,
    differences,
    is_run,
    read_record,
    read_tokenizer,
    saved_steps,
)

if TYPE_CHECKING:
    from jsparse.store.run_weights import Choice

Name = str | os.PathLike[str]
Step = int | Literal["best", "last"] | None

PRETRAINED_BLOCK_SIZE = 1024

# The weights mean the same under any of these. Learned positions fix the context by their shape.
_FREE_SETTINGS = ("dropout", "attention_dropout", "block_size", "max_positions", "model_type")
_PROBE_TEXT = "It's 1984: the quick brown fox naps,\n  and Zoë doesn't."
_HUGE_WEIGHT = 1e5
_VALUES_SAMPLED = 4096  # Divergence spares few values of a tensor, and a pass over a large model would take a minute.


def open_source(name: Name, base: Name | None = None, *, step: Step = None) -> "ModelSource":
    """Open the model at a path or of that name on the hub.

    `base` is where a delta's base is now, if it has moved. `step` names a run's checkpoint.
    """
    if not isinstance(name, str | os.PathLike):
        raise ValueError(f"`source` is of type {type(name).__name__}; give a path or a name on the hub")
    if not os.fspath(name):
        raise ValueError("the model's name is empty; give a run, an export, a Hugging Face folder or a hub name")
    if step not in (None, "best", "last") and (isinstance(step, bool) or not isinstance(step, numbers.Integral)):
        raise ValueError(f"`step` is {step!r}; give a whole number, 'best' or 'last'")
    source = _opened(absolute_source(name), None if base is None else absolute_source(base), step)
    if base is not None and source.kind != "delta":
        raise ValueError(f"`base` has no effect, as {source} is not a delta; drop it")
    if step is not None and source.kind != "run":
        raise ValueError(f"`step` has no effect, as {source} is not a run; drop it")
    return source


def _opened(name: str, base: str | None, step: Step) -> "ModelSource":
    path = Path(name)
    if not path.is_absolute():
        return HubSource(name)
    if not path.is_dir():
        delta = read_delta(path)
        return ExportSource(name, read_header(path)) if delta is None else DeltaSource(name, delta, base)
    if is_run(path):
        return RunSource(name, step)
    if (path / CONFIG).is_file() or (path / ADAPTER_CONFIG).is_file():
        return HubSource(name)
    raise ValueError(
        f"{name} is not a run or a Hugging Face model, as it has no {RECORD} and no {CONFIG}; "
        "give the folder that a run was trained into, or a folder that Transformers saved"
    )


class ModelSource:
    """What `open_source` returns. It prints as its `name`, which is an absolute path or a name on the hub."""

    kind: Literal["run", "hub", "export", "delta"]
    model: GPTConfig | None = None
    """It is `None` for a file of bare weights, such as `.nfv1`."""
    record: RunRecord | None = None
    """It is `None` unless the source is a run."""
    is_pretrained = False
    """Whether it is a Hugging Face model, or a delta or an export of one. A run has settings of its own instead."""
    may_read_a_checkpoint = False
    """If so, every process must read the weights, since processes read a checkpoint together."""
    _tokenizer_fingerprint: str | None = None

    def __init__(self, name: str) -> None:
        self.name, self.path = name, Path(name)
        self._logged: set[str] = set()

    def __str__(self) -> str:
        return self.name

    def described_model(self) -> GPTConfig:
        """Return `model`, and refuse a file of bare weights."""
        if self.model is None:
            raise ValueError(
                f"{self} does not say what model it holds; give a run, a Hugging Face folder or another export"
            )
        return self.model

    @property
    def step(self) -> int | None:
        """The step of a run's checkpoint, which is chosen once."""
        return None

    @property
    def own_tokenizer(self) -> str | None:
        """What `load_tokenizer` takes for the source's own tokenizer, or `None` if it comes without one."""
        raise NotImplementedError

    @functools.cached_property
    def generation(self) -> Mapping[str, Any]:
        """The model's `generation_config.json`. jsparse's own formats keep it with the tokenizer."""
        return load_tokenizer(self.own_tokenizer).generation if self.own_tokenizer else {}

    def tokenizer_name(self, given: str | None = None) -> str:
        """Return the tokenizer that the user has `given`, or else the source's own."""
        name = given or self.own_tokenizer
        if name is None:
            raise ValueError(f"{self} has no {TOKENIZER}; give its tokenizer with `tokenizer`")
        return name

    def load_tokenizer(self, given: str | None = None) -> Tokenizer:
        """Return the `given` tokenizer or the source's own, checked, and with the source's `generation`."""
        is_in_run = self.record is not None and not given
        tokenizer = read_tokenizer(self.path) if is_in_run else load_tokenizer(self.tokenizer_name(given))
        self._check_tokenizer(tokenizer, grow=False)
        return tokenizer.with_generation(self.generation) if given or self.kind == "hub" else tokenizer

    def fitted(self, model: GPTConfig, tokenizer: Tokenizer, *, grow: bool = False) -> GPTConfig:
        """Return `model` with the source's vocabulary, which with `grow` takes in all of the tokenizer's ids.

        It refuses a tokenizer or a setting under which the source's weights would be another model.
        """
        if self.model is None:
            if grow:
                raise ValueError(f"{self} does not say what model it holds; leave out `grow_embeddings`")
            return model
        self._check_tokenizer(tokenizer, grow=grow)
        model = dataclasses.replace(model, vocab_size=self.model.vocab_size)
        fixed = {name: value for name, value in flatten(model).items() if name not in _FREE_SETTINGS}
        if changed := differences(fixed, flatten(self.model)):
            raise ValueError(f"`init_from` {self} does not fit {changed}; leave that out")
        return dataclasses.replace(model, vocab_size=max(model.vocab_size, tokenizer.vocab_size)) if grow else model

    def own_weights(self) -> Tensors:
        """Return the tensors as they are stored, without padding. Every call gives the same ones, or an error."""
        raise NotImplementedError

    def weights(self, config: GPTConfig | None = None, log: Log | None = None, *, bfloat16: bool = False) -> Tensors:
        """Return the tensors of the model `config`, by default the source's own, padded and in their stored types.

        Names and shapes are checked at once, and values when they are read. `bfloat16` says that the caller will round
        the matrices to that type.
        """
        from jsparse.io.parameters import held_shapes, padded

        config = config or self.described_model()
        for note in self._notes():
            self._log_once(log, note)
        tensors = self._fitted_weights(self.own_weights(), config)
        if bfloat16 and self.record is not None and self.record.config.sparsity.lora:
            tensors = _with_rounded_matrices(tensors)

        def checked(name: str, tensor: np.ndarray) -> np.ndarray:
            if not np.isfinite(tensor).all():
                raise ValueError(f"{name} of {self} is not finite; give a model that has not diverged")
            if fault := _divergence(name, tensor):
                self._log_once(log, fault, topic="divergence")
            return tensor

        in_model_order = {name: tensors.shapes[name] for name in held_shapes(config)}
        checked_tensors = Tensors(
            in_model_order,
            lambda name: checked(name, tensors[name]),
            lambda name, rows: checked(name, tensors.rows(name, rows)),
        )
        return padded(checked_tensors, config)

    def weights_to_export(self, log: Log) -> Tensors:
        """Return `own_weights` as a result to keep. Those of a broken or unfinished run need their `step`."""

        def checked(name: str, tensor: np.ndarray) -> np.ndarray:
            if fault := _divergence(name, tensor):
                self._refuse_doubtful(fault)
                self._log_once(log, fault, topic="divergence")
            return tensor

        for note in self._notes():
            self._log_once(log, note)
        return self._fitted_weights(self.own_weights(), self.described_model()).mapped(checked)

    def tuned_from(self) -> Base | None:
        """Return the base of a tuned run or of a delta, and `None` for any other source."""
        return None

    def as_base(self) -> Base:
        """Return the base of a run that begins from this source. This reads all the weights."""
        types = {}

        def with_type_noted(name: str, tensor: np.ndarray) -> np.ndarray:
            types[name] = tensor.dtype.name
            return tensor

        digest = fingerprint(self.own_weights().mapped(with_type_noted))
        return Base(with_commit(self.name), digest, self.step, types)

    def _at_steps(self, step: int | None) -> Iterator["ModelSource"]:
        """Yield the source at `step`, or without one at every step that it has."""
        yield self

    def _notes(self) -> list[str]:
        return []

    def _refuse_doubtful(self, doubt: str) -> None:
        """Raise if the user could have chosen other weights, and did not choose."""

    def _log_once(self, log: Log | None, note: str, topic: str | None = None) -> None:
        if log is not None and (topic or note) not in self._logged:
            self._logged.add(topic or note)
            log(note)

    def _fitted_weights(self, tensors: Tensors, config: GPTConfig) -> Tensors:
        """Check `tensors` against `config`. A source that describes its model gets rows for further token ids."""
        from jsparse.io.parameters import check_fit, grown

        if self.model is not None:
            tensors = grown(tensors, config)
        check_fit(tensors, config, self.name)
        return tensors

    def _check_tokenizer(self, tokenizer: Tokenizer, *, grow: bool) -> None:
        """Accept another template or end token, another library's copy of the vocabulary, and unused added tokens."""
        if self.own_tokenizer is not None and self._tokenizer_fingerprint != tokenizer.fingerprint:
            own = load_tokenizer(self.own_tokenizer)
            is_same = own.fingerprint == tokenizer.fingerprint
            if not is_same and own.encode(_PROBE_TEXT).tolist() != tokenizer.encode(_PROBE_TEXT).tolist():
                raise ValueError(f"{self} was trained with another `tokenizer`; leave that out")
        rows = self.described_model().vocab_size
        if tokenizer.vocab_size <= rows:
            return
        if not tokenizer.added_ids.issuperset(tokenizer.ids[tokenizer.ids >= rows].tolist()):
            raise ValueError(
                f"{self} has {rows:,} token ids, and its tokenizer {tokenizer.vocab_size:,}; "
                "give the `tokenizer` that it was trained with"
            )
        if not grow:
            tokenizer.check_rows([*tokenizer.separator, *tokenizer.opening], rows, f"every text for {self}")


class HubSource(ModelSource):
    kind = "hub"
    is_pretrained = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._hub = HubModel(name)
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

    @functools.cached_property
    def _tensors(self) -> Tensors:
        from jsparse.io.parameters import stored_shapes

        return self._hub.tensors(stored_shapes(self._hub.config))


class RunSource(ModelSource):
    kind = "run"
    may_read_a_checkpoint = True

    def __init__(self, name: str, step: Step) -> None:
        super().__init__(name)
        self.record = read_record(self.path)
        if "model" in self.record.objects:
            raise ValueError(
                f"{name} holds a model of your own class; "
                "the call that trained it puts its weights into that model, with `resume`"
            )
        self.model, self._tokenizer_fingerprint = self.record.config.model, self.record.tokenizer_fingerprint
        self._given_step = step

    @property
    def step(self) -> int:
        return self._choice.step

    @property
    def own_tokenizer(self) -> str:
        return self.name

    def own_weights(self) -> Tensors:
        """The tensors are made anew each time, since they hold on to the part of the checkpoint last read."""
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
        return run_weights(self.path, self.record.config, step)

    def weights_to_export(self, log: Log) -> Tensors:
        if self._choice.doubt:
            self._refuse_doubtful(f"{self} {self._choice.doubt}")
        return super().weights_to_export(log)

    def tuned_from(self) -> Base | None:
        return bases.read_base(self.path)

    def as_base(self) -> Base:
        from jsparse.store.checkpoints import Checkpoints

        Checkpoints(self.path).pin(self.step)
        base, earlier = super().as_base(), None
        with contextlib.suppress(ValueError):
            earlier = self.tuned_from()
        # A checkpoint has the types of training, so a tuned run hands on those of its own base.
        return base if earlier is None else base._replace(types=earlier.types)

    def _at_steps(self, step: int | None) -> Iterator[ModelSource]:
        saved = saved_steps(self.path)
        if step is not None and step not in saved:
            raise ValueError(f"it has no checkpoint of step {step}")
        for candidate in reversed(saved) if step is None else [step]:
            source = RunSource(self.name, candidate)
            with contextlib.suppress(ValueError):  # Choosing a damaged checkpoint raises.
                if source.step == candidate:
                    yield source

    def _notes(self) -> list[str]:
        step, doubt, notes = self._choice
        return [*notes, f"{self} {doubt}, and its step {step} is taken"] if doubt else notes

    def _refuse_doubtful(self, doubt: str) -> None:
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


class ExportSource(ModelSource):
    """A model in one safetensors or `.nfv1` file."""

    kind = "export"

    def __init__(self, name: str, header: Header | None) -> None:
        super().__init__(name)
        self._header = header
        if header is not None:
            self.model, self._tokenizer_fingerprint = header.model, header.tokenizer_fingerprint
            self.is_pretrained = header.model.model_type is not None

    @functools.cached_property
    def own_tokenizer(self) -> str | None:
        return None if self._header is None else carried_tokenizer.unpack(self.path, self._header, None)

    def own_weights(self) -> Tensors:
        return self._tensors

    @functools.cached_property
    def _tensors(self) -> Tensors:
        return read_weights(self.path)


class DeltaSource(ModelSource):
    kind = "delta"
    is_pretrained = True
    may_read_a_checkpoint = True  # Its base may be a run.

    def __init__(self, name: str, delta: Delta, base: str | None) -> None:
        super().__init__(name)
        self.delta, self._given_base = delta, base
        self.model, self._tokenizer_fingerprint = delta.header.model, delta.header.tokenizer_fingerprint

    @functools.cached_property
    def own_tokenizer(self) -> str:
        header = self.delta.header
        inherited = self._base_source.own_tokenizer if carried_tokenizer.is_partial(header) else None
        return carried_tokenizer.unpack(self.path, header, inherited)

    def own_weights(self) -> Tensors:
        return self.delta.applied(base_weights(self._checked_base, self.delta.header.model))

    def tuned_from(self) -> Base:
        return self.delta.base._replace(name=self._base_source.name)

    def as_base(self) -> Base:
        """A run that begins from a delta shares its base, so deltas never form a chain."""
        return self.tuned_from()

    @functools.cached_property
    def _base_source(self) -> ModelSource:
        try:
            source = open_source(self._given_base or bases.locate(self.delta))
            if source.kind == "delta":
                raise ValueError(f"{source} is a delta itself")
        except ValueError as error:
            raise ValueError(f"{self} needs its base, which `base` can point to ({error})") from None
        return source

    @functools.cached_property
    def _checked_base(self) -> ModelSource:
        return open_base(self.tuned_from(), self.delta.header.model)


def open_base(base: Base, config: GPTConfig | None = None) -> ModelSource:
    """Open `base`, and check that its weights fit `config` and still have its fingerprint. This reads all of them."""
    advice = "give the one that the run began from with `base`"
    try:
        for source in open_source(base.name)._at_steps(base.step):
            tensors = source.own_weights()
            if config is not None:
                source._fitted_weights(tensors, config)
            if fingerprint(tensors) == base.fingerprint:
                return source
    except ValueError as error:
        raise ValueError(f"{base.name} cannot be the base; {advice} ({error})") from None
    raise ValueError(f"{base.name} is the wrong base, or its weights have changed; {advice}")


def base_weights(base: ModelSource, config: GPTConfig) -> Tensors:
    """Return the unpadded weights of `base` with the vocabulary of `config`, as a run began from them."""
    return base._fitted_weights(base.own_weights(), config)


@contextlib.contextmanager
def finding_base(source: ModelSource | None) -> Iterator[Future[Base | None]]:
    """Yield the base of a run that begins from `source`. The first process reads it in a thread during the block.

    Every process must call this, since processes read a checkpoint together.
    """
    from jsparse.parallel import hosts

    together = source is not None and source.kind == "run" and hosts.is_distributed()
    reads = together or hosts.is_first()
    with ThreadPoolExecutor(1, "jsparse-base") as thread:
        base = thread.submit(lambda: source.as_base() if source is not None and reads else None)
        if together:
            base.result()
        yield base
    base.result()


def _with_rounded_matrices(tensors: Tensors) -> Tensors:
    """Round LoRA's merged matrices as an export does. Rounding to the nearest would undo much of what it learnt."""
    matrices = {name: shape for name, shape in tensors.shapes.items() if name.startswith("blocks.") and len(shape) == 2}
    return tensors.replaced(matrices, lambda name: rounded_stochastically(name, np.asarray(tensors[name], np.float32)))


def _divergence(name: str, tensor: np.ndarray) -> str | None:
    if (np.abs(tensor.flat[:_VALUES_SAMPLED].astype(np.float32)) < _HUGE_WEIGHT).all():
        return None
    return f"{name} holds values that are huge or not finite, so the model has likely diverged"
