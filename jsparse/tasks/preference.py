"""Learning from preferences: DPO on pairs of answers, and KTO on answers that are good or bad.

Both judge an answer by its *ratio*: its summed log-probability less that under the reference, which is the model that
the run began from. The reference's numbers come with the batches, so no second model is held.
"""

import abc
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse.config.data import LABEL, SIDES
from jsparse.config.model import GPTConfig
from jsparse.data.batches import IGNORE, Examples, NumberedBatch, in_order, widened
from jsparse.data.packing import PackedBatch, with_segments
from jsparse.data.scored import SampleTable, sample_starts
from jsparse.models.gpt import GPT
from jsparse.tasks.language import LanguageTask

TIE = 1e-3
"""A smaller margin is rounding, and counts as half right."""
_REPORTED = "loss", "ranking_accuracy", "margin", "chosen_log_prob", "rejected_log_prob", "kl", "answer_tokens"


class Mismatched(NamedTuple):
    """The prompts of a batch with the answers of other records, in the same segments."""

    inputs: Any  # int32 [rows, length]
    targets: Any  # int32 [rows, length]
    reference: Any  # float32 [rows, segments]
    kl: Any  # float32 [rows], all the same, which the step fills in


class PreferenceBatch(NamedTuple):
    """Each segment is a prompt with one answer. The two of a pair are neighbours, from an even segment on."""

    inputs: Any  # int32 [rows, length]
    targets: Any  # int32 [rows, length]
    segment_ids: Any  # int32 [rows, length]
    signs: Any
    """float32 `[rows, segments]`: 1 for a chosen answer, -1 for a rejected one, and 0 for ordinary text.

    Ordinary text has the ordinary loss, so that the same programs measure forgetting and take the trial step.
    """
    reference: Any  # float32 [rows, segments]
    mismatched: Mismatched | None = None


class PreferenceTask(LanguageTask):
    """What DPO and KTO share. There is no dropout, which would show as a margin."""

    strict_rounding = takes_log_probs = True
    together: int
    """The samples in a record."""
    has_mismatched: bool

    def __init__(self, samples: SampleTable, beta: float, config: GPTConfig, *rows: Any, **options: Any) -> None:
        super().__init__(config, *rows, **options)
        self.samples, self.beta = samples, beta
        self.segments = self.max_segments = self.together * (self.max_segments or 2)
        self.reference = np.full((2, 1 + self.has_mismatched, samples.size), np.nan, np.float32)
        """The reference's summed log-probabilities, `[2, 1 or 2, samples]`.

        The first axis parts those that a step computes from an evaluation's, and the second adds KTO's mismatched ones.
        """
        self.reference[..., 0] = 0

    def completed(self, batch: Any, *, evaluated: bool = False) -> PreferenceBatch:
        text, *mismatched = self.as_text(batch)
        numbers = np.zeros_like(text.signs, np.int64)
        if isinstance(batch, NumberedBatch):
            starts = np.nonzero(sample_starts(batch))
            numbers[starts[0], text.segment_ids[starts]] = batch.numbers[starts]
        signs = np.where(numbers > 0, 2 * self.samples.fields[LABEL][numbers] - 1, np.float32(0))
        reference = self.reference[int(evaluated)][:, numbers]
        complete = text._replace(signs=signs, reference=reference[0])
        if not mismatched:
            return complete
        kl = np.zeros(len(signs), np.float32)
        return complete._replace(mismatched=Mismatched(mismatched[0].inputs, mismatched[0].targets, reference[1], kl))

    def as_text(self, batch: Any) -> list[PreferenceBatch]:
        """Return `batch` as ordinary text, and for KTO its mismatched samples too. Their losses give the reference."""
        if isinstance(batch, NumberedBatch):
            tokens = PackedBatch(batch.inputs, batch.targets, np.cumsum(sample_starts(batch), 1, np.int32) - 1)
        else:
            tokens = widened(with_segments(batch), max(self.tokens_in_row, batch.inputs.shape[1]))
        zeros = np.zeros((len(batch.inputs), self.segments), np.float32)
        own = PreferenceBatch(*tokens, zeros, zeros)
        if not self.has_mismatched:
            return [own]
        inputs, targets = np.zeros_like(own.inputs), np.full_like(own.targets, IGNORE)
        if isinstance(batch, NumberedBatch):
            for row, start in np.argwhere(sample_starts(batch) & (batch.numbers > 0)):
                self.samples.mismatched(batch.numbers[row, start]).write(inputs[row], targets[row], start)
        return [own, own._replace(inputs=inputs, targets=targets)]

    def batch_shapes(self, rows: int) -> Any:
        tokens = jax.ShapeDtypeStruct((rows, self.tokens_in_row), jnp.int32)
        numbers = jax.ShapeDtypeStruct((rows, self.segments), jnp.float32)
        mismatched = Mismatched(tokens, tokens, numbers, jax.ShapeDtypeStruct((rows,), jnp.float32))
        return PreferenceBatch(tokens, tokens, tokens, numbers, numbers, mismatched if self.has_mismatched else None)

    def batches(self, held_out: Examples, batch_size: int, rows: slice) -> Iterator[Any]:
        return map(functools.partial(self.completed, evaluated=True), in_order(held_out, batch_size, rows))

    def loss(self, model: GPT, batch: Any, keys: Array, *, remat: bool) -> tuple[Array, dict[str, Array]]:
        losses, metrics = self.losses(model, batch, remat=remat)
        return losses.sum(), metrics | {"answer_tokens": jnp.sum(batch.targets >= 0, dtype=jnp.float32)}

    def losses(self, model: GPT, batch: Any, *, remat: bool = False) -> tuple[Array, dict[str, Array]]:
        """Return each token's term of the loss. The terms of a row's records are summed at its first token."""
        log_probs = model.log_probs(batch.inputs, batch.targets, remat=remat, **self._options(batch))
        sums, signs = self._by_segment(log_probs, batch), self._signs(batch)
        margins, terms, metrics = self._judged(signs * (sums - batch.reference), batch)
        counted = signs[:, :: self.together] != 0
        right = jnp.where(jnp.abs(margins) < TIE, 0.5, margins > 0)
        metrics |= {
            "margin": jnp.where(counted, margins, 0).sum(),
            "ranking_accuracy": jnp.where(counted, right, 0).sum(),
            "chosen_log_prob": jnp.where(signs > 0, sums, 0).sum(),
            "rejected_log_prob": jnp.where(signs < 0, sums, 0).sum(),
        }
        of_text = jnp.where(_is_text(batch), -log_probs, 0)
        return of_text.at[:, 0].add(jnp.where(counted, terms, 0).sum(axis=1)), metrics

    def reported(self, means: dict[str, float]) -> dict[str, float]:
        return {name: means[name] for name in _REPORTED if name in means}

    def count(self, batch: Any) -> Array:
        records = jnp.sum(self._signs(batch)[:, :: self.together] != 0, dtype=jnp.int32)
        return records + jnp.sum(_is_text(batch) & (batch.targets >= 0), dtype=jnp.int32)

    def real_tokens(self, batch: Any) -> Array:
        """Padding is what follows a segment's last target."""
        owners = jnp.where(batch.targets >= 0, batch.segment_ids, self.segments)
        return jax.lax.cummin(owners, axis=1, reverse=True) == batch.segment_ids

    @abc.abstractmethod
    def _judged(self, signed: Array, batch: PreferenceBatch) -> tuple[Array, Array, dict[str, Array]]:
        """Map the ratios `[rows, segments]` with their signs to each record's margin and loss, and further metrics."""

    def _by_segment(self, values: Array, batch: PreferenceBatch) -> Array:
        """Sum `[rows, length]` to `[rows, segments]`. A scatter would add in any order on a GPU."""
        is_inside = batch.segment_ids[:, None] == jnp.arange(self.segments)[:, None]
        return jnp.where(is_inside, values[:, None], 0).sum(axis=2)

    def _signs(self, batch: PreferenceBatch) -> Array:
        return jnp.where(self._by_segment(batch.targets >= 0, batch) > 0, batch.signs, 0)


class DPOTask(PreferenceTask):
    """A pair's loss is `-log sigmoid(beta * margin)`. The margin is its chosen answer's ratio less the other's."""

    together, has_mismatched = 2, False

    def _judged(self, signed: Array, batch: PreferenceBatch) -> tuple[Array, Array, dict[str, Array]]:
        margins = signed[:, ::2] + signed[:, 1::2]
        return margins, -jax.nn.log_sigmoid(self.beta * margins), {}


class KTOTask(PreferenceTask):
    """An answer's loss is `sigmoid(-beta * margin)`. The margin is its ratio less `kl`, and for a bad one the reverse.

    `kl` is the mean ratio of the whole batch's mismatched samples, but at least zero. It has no gradient.
    """

    together, has_mismatched = 1, True

    def prepared(self, batch: Any, total: Callable[[Callable[[Any, Any], Array]], Array]) -> Any:
        if batch.mismatched is None:
            return batch

        def ratios_and_count(model: GPT, part: Any) -> Array:
            inputs, targets, reference, _ = part.mismatched
            sums = self._by_segment(model.log_probs(inputs, targets, **self._options(part)), part)
            counted = self._signs(part) != 0
            return jnp.stack([jnp.where(counted, sums - reference, 0).sum(), counted.sum()])

        ratios, count = total(ratios_and_count)
        kl = jnp.maximum(ratios / jnp.maximum(count, 1), 0)
        return batch._replace(mismatched=batch.mismatched._replace(kl=batch.mismatched.kl + kl))

    def reported(self, means: dict[str, float]) -> dict[str, float]:
        """Each side's log-probability is a mean over the answers of that side."""
        means = dict(means)
        for side in SIDES:
            means[f"{side}_log_prob"] /= means[f"{side}_share"] or math.nan
        return super().reported(means)

    def _judged(self, signed: Array, batch: PreferenceBatch) -> tuple[Array, Array, dict[str, Array]]:
        signs = self._signs(batch)
        kl = 0 if batch.mismatched is None else batch.mismatched.kl[:, None]
        margins = signed - signs * kl
        shares = {"chosen_share": jnp.maximum(signs, 0).sum(), "rejected_share": jnp.maximum(-signs, 0).sum()}
        return margins, jax.nn.sigmoid(-self.beta * margins), {"kl": (jnp.abs(signs) * kl).sum(), **shares}


def _is_text(batch: PreferenceBatch) -> Array:
    """Mark `[rows, 1]` the rows that hold no preference."""
    return batch.signs[:, :1] == 0
