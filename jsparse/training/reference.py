"""The pass over the data that gives a preference task the log-probabilities of its reference."""

import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jsparse.data.batches import NumberedBatch, prefetch
from jsparse.data.scored import sample_starts
from jsparse.tasks.preference import PreferenceBatch, PreferenceTask
from jsparse.training.state import Weights
from jsparse.training.trainer import Trainer


def rounding_of(trainer: Trainer) -> tuple[str, bool]:
    """Return the type of the trainer's activations, and whether its weights are in 8 bits."""
    return trainer.model_info.roles.compute_dtype.name, trainer.layers.format.quantized


def score_reference(trainer: Trainer, weights: Weights, batches: Iterable[Any], *, evaluated: bool) -> None:
    """Take `weights` as the reference for the samples of these whole `batches`, unless they have one already.

    A step may round otherwise than an evaluation, as with 8-bit matmuls, whose scales also depend on the batch. So the
    samples that train are scored in the run's own batches, and by the model of its step. No rounding then shows as a
    margin at the start.
    """
    task = trainer.task
    assert isinstance(task, PreferenceTask)
    tables = task.reference[int(evaluated)]
    is_known = ~np.isnan(tables[0])

    def texts() -> Iterator[tuple[np.ndarray, NumberedBatch, PreferenceBatch]]:
        for batch in batches:
            if not is_known[batch.numbers].all():
                is_known[batch.numbers] = True
                for table, text in zip(tables, task.as_text(batch), strict=True):
                    yield table, batch, jax.tree.map(operator.itemgetter(trainer.rows), text)

    with contextlib.closing(prefetch(texts())) as loaded, trainer.target():
        places, inputs = itertools.tee(loaded)
        results = trainer.scored(weights, (text for _, _, text in inputs), as_trained=not evaluated)
        # A result is read once the next is under way, so that the device does not wait for the host.
        late = (result for result, _ in itertools.pairwise(itertools.chain(results, [None])))
        for (table, batch, _), (losses, _, _) in zip(places, late, strict=True):  # type: ignore[misc]
            starts = np.flatnonzero(sample_starts(batch).ravel()[: len(losses)])  # A long batch has lost unused rows.
            numbers, sums = batch.numbers.ravel()[starts], np.add.reduceat(np.asarray(losses, np.float64), starts)
            is_new = np.isnan(table[numbers])
            table[numbers[is_new]] = -sums[is_new]
