"""What every source of a model offers: its config, its tokenizer and its weights, each checked."""

import dataclasses
import functools
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jsparse.config.model import GPTConfig
from jsparse.config.settings import flatten
from jsparse.data.tokenizers.loading import Tokenizer, load_tokenizer
from jsparse.io.adapters import Adapted
from jsparse.io.delta import Base, fingerprint
from jsparse.io.hub_model import TOKENIZER, with_commit
from jsparse.io.tensors import Tensors, is_finite, rounded_stochastically
from jsparse.printable import Log
from jsparse.store import folder
from jsparse.store.folder import RunRecord

# The weights mean the same under any of these. Learned positions fix the context by their shape.
FREE_SETTINGS = ("dropout", "attention_dropout", "block_size", "max_positions", "model_type")
_PROBE_TEXT = "It's 1984: the quick brown fox naps,\n  and Zoë doesn't."
_HUGE_WEIGHT = 1e5
_VALUES_SAMPLED = 4096  # Divergence spares few values of a tensor, and a pass over a large model would take a minute.


class ModelSource:
    """What `open_source` returns. It prints as its `name`, which is an absolute path or a name on the hub."""

    kind: Literal["run", "hub", "export", "delta", "adapter"]
    model: GPTConfig | None = None
    """It is `None` for a file of bare weights, such as `.nfv1`."""
    record: RunRecord | None = None
    """It is `None` unless the source is a run."""
    is_pretrained = False
    """Whether it is a Hugging Face model, or a delta or an export of one. A run has settings of its own instead."""
    lora_rank: int | None = None
    """It is `None` unless the source has LoRA's adapters."""
    _tokenizer_fingerprint: str | None = None
    _has_warned = _has_logged_notes = False

    def __init__(self, name: str) -> None:
        self.name, self.path, self._hashing = name, Path(name), threading.Lock()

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
        tokenizer = load_tokenizer(self.tokenizer_name(given))
        self._check_tokenizer(tokenizer, grow=False)
        return tokenizer.with_generation(self.generation) if given or self.kind in ("hub", "adapter") else tokenizer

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
        fixed = {name: value for name, value in flatten(model).items() if name not in FREE_SETTINGS}
        if changed := folder.differences(fixed, flatten(self.model)):
            raise ValueError(f"`init_from` {self} does not fit {changed}; leave that out")
        return dataclasses.replace(model, vocab_size=max(model.vocab_size, tokenizer.vocab_size)) if grow else model

    def own_weights(self) -> Tensors:
        """Return the tensors as they are stored, without padding. Every call gives the same ones, or an error."""
        raise NotImplementedError

    def adapted(self) -> Adapted | None:
        """Return `own_weights` with the adapters apart, or `None` if the source has no `lora_rank`."""
        return None

    def with_base(self, base: str) -> "ModelSource":
        """Return this source, reading its base at another place if it needs one."""
        return self

    def unpadded_weights(self, config: GPTConfig) -> Tensors:
        """Return `own_weights` checked against `config`. A source that describes its model gets rows for new ids."""
        from jsparse.io.parameters import check_fit, refitted

        tensors = self.own_weights() if self.model is None else refitted(self.own_weights(), self.model, config)
        check_fit(tensors, config, self.name)
        return tensors

    def weights(self, config: GPTConfig | None = None, log: Log | None = None, *, bfloat16: bool = False) -> Tensors:
        """Return the tensors of the model `config`, by default the source's own, padded and in their stored types.

        Names and shapes are checked at once, and values when they are read. `bfloat16` says that the caller will round
        the matrices to that type.
        """
        from jsparse.io.parameters import padded

        config = config or self.described_model()
        self.log_notes(log)
        tensors = self.unpadded_weights(config)
        if bfloat16 and self.lora_rank:
            tensors = tensors.mapped(_rounded_if_matrix)

        def checked(name: str, tensor: np.ndarray) -> np.ndarray:
            if not is_finite(tensor):
                raise ValueError(f"{name} of {self} is not finite; give a model that has not diverged")
            return self._watched(name, tensor, log, exporting=False)

        return padded(tensors.mapped(checked, by_rows=True), config)

    def weights_to_export(self, log: Log) -> Tensors:
        """Return the unpadded weights as a result to keep. Those of a broken or unfinished run need their `step`."""
        self._begin_export(log)
        tensors = self.unpadded_weights(self.described_model())
        return tensors.mapped(functools.partial(self._watched, log=log, exporting=True))

    def adapted_to_export(self, log: Log) -> Adapted:
        """Return the same with the adapters apart, if there are any."""
        self._begin_export(log)
        adapted = self.adapted() or Adapted(self.unpadded_weights(self.described_model()), {}, 1, frozenset())
        watched = functools.partial(self._watched, log=log, exporting=True)
        for name, pairs in adapted.pairs.items():
            for pair in pairs:
                watched(name, pair.b[:1] @ pair.a)
        return adapted._replace(frozen=adapted.frozen.mapped(watched))

    def tuned_from(self) -> Base | None:
        """Return the base of a tuned run, a delta or an adapter, and `None` for any other source."""
        return None

    def as_base(self) -> Base:
        """Return the base of a run that begins from this source. The first call reads all the weights."""
        with self._hashing:
            return self._as_base

    @functools.cached_property
    def _as_base(self) -> Base:
        types = {}

        def with_type_noted(name: str, tensor: np.ndarray) -> np.ndarray:
            types[name] = tensor.dtype.name
            return tensor

        digest = fingerprint(self.own_weights().mapped(with_type_noted))
        return Base(with_commit(self.name), digest, self.step, dict(sorted(types.items())))  # Threads have read them.

    def as_itself(self) -> Base:
        """Return a record of these very weights. For a delta or an adapter, `as_base` gives those under them."""
        return self.as_base() if self.kind == "run" else ModelSource.as_base(self)

    def log_notes(self, log: Log | None) -> None:
        """Say once what the user should know of these weights."""
        if log is not None and not self._has_logged_notes:
            self._has_logged_notes = True
            for note in self._notes():
                log(note)

    def _notes(self) -> list[str]:
        return []

    def _begin_export(self, log: Log) -> None:
        self.log_notes(log)

    def _refuse_unchosen(self, doubt: str) -> None:
        """Refuse an export of doubtful weights if the user could have chosen others, and did not choose."""

    def _watched(self, name: str, tensor: np.ndarray, log: Log | None, *, exporting: bool) -> np.ndarray:
        """Return `tensor`, after a warning if it is the first whose values show divergence."""
        if not (np.abs(tensor.flat[:_VALUES_SAMPLED].astype(np.float32)) < _HUGE_WEIGHT).all():
            doubt = f"{name} holds values that are huge or not finite, so the model has likely diverged"
            if exporting:
                self._refuse_unchosen(doubt)
            if log is not None and not self._has_warned:
                self._has_warned = True
                log(doubt)
        return tensor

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


def _rounded_if_matrix(name: str, tensor: np.ndarray) -> np.ndarray:
    """Round LoRA's merged matrices as an export does. Rounding to the nearest would undo much of what it learnt."""
    is_matrix = name.startswith("blocks.") and tensor.ndim == 2
    return rounded_stochastically(name, np.asarray(tensor, np.float32)) if is_matrix else tensor
