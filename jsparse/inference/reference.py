"""The reference against which a stored model's preferences are scored: the model that it was tuned from."""

from jsparse.config.data import PREFERENCES
from jsparse.config.methods import LoRA
from jsparse.config.model import GPTConfig
from jsparse.data.batches import Examples, in_order
from jsparse.data.dataset import Dataset
from jsparse.printable import Log
from jsparse.store.model_source import ModelSource
from jsparse.store.reference import read_reference
from jsparse.store.sources import open_base
from jsparse.tasks.preference import PreferenceTask
from jsparse.training.reference import rounding_of, score_reference
from jsparse.training.trainer import Trainer

_INSTEAD = "score the chosen answers alone with `data` and `objective` sft"


def give_reference(
    source: ModelSource, trainer: Trainer, config: GPTConfig, data: Dataset, rows: Examples, log: Log, *, bfloat16: bool
) -> None:
    """Give the trainer's task the reference for `rows` of `data`, rounded as the weights of `source` are.

    A run has stored that of its own data. That serves only under the same rounding, so never after 8-bit weights.
    """
    task, record = trainer.task, source.record
    assert isinstance(task, PreferenceTask)
    base = None
    if record is not None and record.objective in PREFERENCES:
        stored = read_reference(source.path, record.data_fingerprint)
        if (stored.dtype, stored.quantized) == rounding_of(trainer) and data.fingerprint == record.data_fingerprint:
            task.reference = stored.log_probs
            return
        base, method = stored.model, record.config.method
        if not isinstance(method, LoRA):  # LoRA keeps its source's adapters apart, and so never rounds their sum.
            bfloat16 |= method.freezes_matrices and not record.config.execution.rests_in_float32
    base = base or source.tuned_from()
    if base is None:
        raise ValueError(f"{source} does not say which model it was tuned from, which is the reference; {_INSTEAD}")
    try:
        weights = open_base(base).weights(config, log, bfloat16=bfloat16)
    except ValueError:
        raise ValueError(
            f"the reference of {source} is {base.name}, which is gone or has changed; put it back, or {_INSTEAD}"
        ) from None
    score_reference(trainer, trainer.place(weights), in_order(rows, trainer.batch_size), evaluated=True)
