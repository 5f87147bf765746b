"""The task that belongs to the objective of some data."""

import functools
from collections.abc import Callable

from jsparse.config.recipes import DEFAULT_BETA
from jsparse.data.dataset import Dataset
from jsparse.tasks.language import LanguageTask
from jsparse.tasks.own_loss import OwnLossTask, TokenLoss
from jsparse.tasks.preference import DPOTask, KTOTask


def task_for(data: Dataset, beta: float | None, loss: TokenLoss | None = None) -> Callable[..., LanguageTask]:
    """Return a constructor that takes the arguments of `LanguageTask`. A missing `loss` is the ordinary one."""
    if data.samples is None:
        return LanguageTask
    if data.objective == "custom":
        return functools.partial(OwnLossTask, data.samples, loss or (lambda log_probs, batch: -log_probs))
    return functools.partial(DPOTask if data.objective == "dpo" else KTOTask, data.samples, beta or DEFAULT_BETA)
