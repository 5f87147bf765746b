"""The batches of someone's own model: pytrees of arrays, from a function, a sequence or an iterator."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import jax
import numpy as np

from jsparse.data.batches import ALL_ROWS

_MEND = "give a list of batches, an iterator of them, or a function from the step to its batch"


class CustomBatches:
    """A `BatchSource`. A sequence is one epoch, taken in its order. An iterator is read on to the wanted step."""

    def __init__(self, batches: Any, setting: str) -> None:
        self.setting, self.steps_per_epoch = setting, 0
        """It is 0 where there are no epochs."""
        self._at: Callable[[int], Any]
        if isinstance(batches, str | bytes | dict) or hasattr(batches, "shape"):
            raise ValueError(f"with `loss`, `{setting}` cannot be a {type(batches).__name__}; {_MEND}")
        if isinstance(batches, Sized) and hasattr(batches, "__getitem__"):
            count = len(batches)
            if not count:
                raise ValueError(f"`{setting}` is empty; {_MEND}")
            self.steps_per_epoch, self._at = count, lambda step: batches[step % count]
        elif isinstance(batches, Iterable):
            self._at = _Reader(iter(batches), setting)
        elif callable(batches):
            self._at = batches
        else:
            raise ValueError(f"`{setting}` is of type {type(batches).__name__}; {_MEND}")
        self.first, self.shapes = self._arrays(0)
        rows = {shape[:1] for shape, _ in self.shapes[1]}
        if len(rows) != 1 or not any(row and row[0] for row in rows):
            raise ValueError(
                f"all arrays of a batch of `{setting}` must have its rows as their first axis, not {self.shapes[1]}"
            )
        self.batch_size = rows.pop()[0]

    def __call__(self, step: int, rows: slice = ALL_ROWS) -> Any:
        batch, shapes = self._arrays(step) if step else (self.first, self.shapes)
        if shapes != self.shapes:
            raise ValueError(
                f"batch {step} of `{self.setting}` holds {shapes[1]}, and the first {self.shapes[1]}; "
                "give all the same shapes, and drop or pad a short one"
            )
        return jax.tree.map(lambda array: array[rows], batch)

    def _arrays(self, step: int) -> tuple[Any, tuple[Any, list[tuple[tuple[int, ...], str]]]]:
        """Return the batch in JAX's types, with its structure and shapes."""
        leaves, structure = jax.tree.flatten(self._at(int(step)))
        arrays = [np.asarray(leaf) for leaf in leaves]
        odd = [array.dtype for array in arrays if array.dtype.kind in "OSU"]
        if odd:
            raise ValueError(f"batch {step} of `{self.setting}` holds {odd[0]}; give only arrays of numbers")
        arrays = [np.array(array, jax.dtypes.canonicalize_dtype(array.dtype)) for array in arrays]
        return jax.tree.unflatten(structure, arrays), (structure, [(array.shape, array.dtype.name) for array in arrays])


class _Reader:
    """An iterator as a function of rising steps. A resumed run passes over the batches that it has had."""

    def __init__(self, batches: Iterator[Any], setting: str) -> None:
        self.batches, self.setting, self.taken = batches, setting, 0

    def __call__(self, step: int) -> Any:
        for batch in itertools.islice(self.batches, step - self.taken, None):
            self.taken = step + 1
            return batch
        raise ValueError(
            f"`{self.setting}` ends before step {step + 1}; give fewer `steps`, or a list, which is repeated"
        )
