"""One model on disk: its settings, its tokenizer and its weights. JAX is imported only for the weights."""

import functools
import numbers
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np

from jsparse.data.tokenizers.loading import Tokenizer, load_tokenizer
from jsparse.io.tensors import Tensors, watch
from jsparse.store.absolute_paths import anchored_source
from jsparse.store.folder import read_record, read_tokenizer
from jsparse.store.sources import check_tokenizer, describe, generation_of, kind_of, tokenizer_name

Name = str | os.PathLike[str]
Step = int | Literal["best", "last"] | None

_HUGE = 1e5
_SAMPLE = 4096  # Values of each tensor. Divergence spares few, and a pass over a large model would take a minute.


class StoredModel:
    """`name` and `base` are absolute, so the working folder may change. `record` is `None` unless it is a run."""

    def __init__(
        self, source: Name, step: Step, base: Name | None, tokenizer: Name | None, log: Callable[[str], None]
    ) -> None:
        if not isinstance(source, str | os.PathLike):
            raise ValueError(f"`source` is of type {type(source).__name__}; give a path or a name on the hub")
        source, base = os.fspath(source), None if base is None else os.fspath(base)
        if (description := describe(source, base)) is None:
            raise ValueError(
                f"{source} does not say what model it holds; give a run, a Hugging Face folder or another export"
            )
        self.name, self.base, self.kind = anchored_source(source), base and anchored_source(base), kind_of(source)
        self.config, self.log, self._description = description.model, log, description
        self.record = read_record(Path(self.name)) if self.kind == "run" else None
        if step not in (None, "best", "last") and (isinstance(step, bool) or not isinstance(step, numbers.Integral)):
            raise ValueError(f"`step` is {step!r}; give a whole number, 'best' or 'last'")
        if step is not None and self.record is None:
            raise ValueError(f"`step` has no effect, as {source} is not a run; drop it")
        self._wanted_step, self.own_tokenizer = step, not tokenizer
        self._warned, self._told_doubt = False, False
        self.has_tokenizer = bool(tokenizer or description.tokenizer)
        if self.has_tokenizer:
            if self.record and self.own_tokenizer:
                self.tokenizer = read_tokenizer(Path(self.name))
            else:
                self.tokenizer = load_tokenizer(tokenizer or tokenizer_name(source, description, None))
            check_tokenizer(source, description, self.tokenizer)
            if self.kind == "hub" or not self.own_tokenizer:
                self.tokenizer = self.tokenizer.with_generation(generation_of(source, base))

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """A model that has none is refused only by what needs one."""
        return load_tokenizer(tokenizer_name(self.name, self._description, None))

    @property
    def step(self) -> int | None:
        return self._pinned[0]

    def weights(self, *, final: bool = False) -> Tensors:
        """In their stored types, without the padding. Every call gives the same ones, or an error.

        With `final` they are to stand as the run's result, so those of a broken or unfinished run need their `step`.
        """
        step, doubt, read_all = self._pinned
        if doubt and final:
            raise ValueError(f"{self.name} {doubt}; to export it all the same, give `step` {step} or another")
        if doubt and not self._told_doubt:
            self._told_doubt = True
            self.log(f"{self.name} {doubt}, and its step {step} is taken")
        tensors, must_be_sound = read_all(), final and self.record is not None and self._wanted_step is None

        def read(name: str) -> np.ndarray:
            tensor = tensors[name]
            if (np.abs(tensor.flat[:_SAMPLE].astype(np.float32)) < _HUGE).all():
                return tensor
            fault = f"{name} holds values that are huge or not finite, so the model has likely diverged"
            if must_be_sound:
                raise ValueError(f"{fault}; to export it all the same, give `step` {step} or another")
            if not self._warned:
                self._warned = True
                self.log(fault)
            return tensor

        return Tensors(tensors.shapes, read)

    @functools.cached_property
    def _pinned(self) -> tuple[int | None, str | None, Callable[[], Tensors]]:
        """The step, the doubt about it, and a function that gives its weights."""
        from jsparse.store.checkpoints import MANIFEST, Checkpoints
        from jsparse.store.steps import choose_step
        from jsparse.store.weights import run_weights, stored_weights

        if self.record is None:
            tensors = stored_weights(self.name, self.config, self.log, self.base)
            return None, None, lambda: tensors
        run = Path(self.name)
        step, doubt = choose_step(run, self._wanted_step, self.log)
        check_same = watch(Checkpoints(run).path(step) / MANIFEST)

        def weights() -> Tensors:  # Made anew each time, since they keep the part of the checkpoint last read.
            try:
                check_same()
            except (ValueError, FileNotFoundError):
                raise ValueError(
                    f"the checkpoint of step {step} in {run} was removed or replaced after it was loaded; "
                    "load the run again, and raise `keep_checkpoints` if it is still training"
                ) from None
            return run_weights(run, step)

        return step, doubt, weights
