"""A user's own loss on the log-probabilities of our `GPT`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse.config.model import GPTConfig
from jsparse.data.batches import Examples, NumberedBatch, in_order
from jsparse.data.packing import with_segments
from jsparse.data.scored import SampleTable
from jsparse.models.gpt import GPT
from jsparse.tasks.language import LanguageTask

TokenLoss = Callable[[Array, Mapping[str, Array]], Array]
"""It maps the targets' log-probabilities `[rows, length]` and the batch to each target's loss, or to their mean."""


class FieldBatch(NamedTuple):
    inputs: Any  # int32 [rows, length]
    targets: Any  # int32 [rows, length]
    segment_ids: Any  # int32 [rows, length]
    is_data: Any
    """bool `[rows, 1]`. Other rows have the ordinary loss, as forgetting and the trial step need."""
    fields: dict[str, Any]
    """float32 `[rows, length]`: the numeric fields of the record that each token is from."""


class OwnLossTask(LanguageTask):
    """Trains the rows of the data by `loss`, which also gets the numeric fields of `samples`."""

    takes_log_probs = True

    def __init__(self, samples: SampleTable, loss: TokenLoss, config: GPTConfig, *rows: Any, **options: Any) -> None:
        super().__init__(config, *rows, **options)
        self.samples, self._loss = samples, loss

    def completed(self, batch: Any) -> FieldBatch:
        is_data = isinstance(batch, NumberedBatch)
        numbers = batch.numbers if is_data else np.zeros_like(batch.inputs)
        fields = {name: values[numbers] for name, values in self.samples.fields.items()}
        return FieldBatch(*with_segments(batch), np.full((len(numbers), 1), is_data), fields)

    def batch_shapes(self, rows: int) -> Any:
        tokens, numbers = (jax.ShapeDtypeStruct((rows, self.tokens_in_row), kind) for kind in (jnp.int32, jnp.float32))
        is_data = jax.ShapeDtypeStruct((rows, 1), jnp.bool_)
        return FieldBatch(tokens, tokens, tokens, is_data, dict.fromkeys(self.samples.fields, numbers))

    def batches(self, held_out: Examples, batch_size: int, rows: slice) -> Iterator[Any]:
        return map(self.completed, in_order(held_out, batch_size, rows))

    def loss(self, model: GPT, batch: Any, keys: Array, *, remat: bool) -> tuple[Array, dict[str, Array]]:
        log_probs = model.log_probs(batch.inputs, batch.targets, dropout_keys=keys, remat=remat, **self._options(batch))
        return self._terms(log_probs, batch).sum(), {}

    def losses(self, model: GPT, batch: Any) -> tuple[Array, dict[str, Array]]:
        losses, metrics = super().losses(model, batch)
        return self._terms(-losses, batch), metrics

    def _options(self, batch: Any) -> dict[str, Any]:
        """Rows that are not packed need no mask in attention."""
        return super()._options(batch) | ({} if self.max_segments else {"segment_ids": None})

    def _terms(self, log_probs: Array, batch: FieldBatch) -> Array:
        """Return each target's loss. Each `where` also drops the NaN of a loss that divides by an empty mask."""
        mask = (batch.targets >= 0) & batch.is_data
        tokens = {name: getattr(batch, name) for name in ("inputs", "targets", "segment_ids")}
        own = self._loss(jnp.where(mask, log_probs, 0), _Fields(batch.fields | tokens | {"mask": mask}))
        if not isinstance(own, Array) or own.shape not in ((), mask.shape):
            found = f"shape {list(own.shape)}" if isinstance(own, Array) else f"a {type(own).__name__}"
            raise ValueError(
                f"`loss` must give each target's loss in the shape of log_probs, {list(mask.shape)}, or their mean "
                f"as one number, not {found}"
            )
        return jnp.where(mask, own.astype(jnp.float32), -log_probs)


class _Fields(dict[str, Array]):
    def __missing__(self, name: str) -> Array:
        raise ValueError(
            f"`loss` reads {name!r}, and the batch has only {', '.join(sorted(self))}; a field comes with it if it "
            "is a number in every record of the data and of the validation data, and those are chats or instructions"
        )
