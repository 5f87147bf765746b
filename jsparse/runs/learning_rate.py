"""The window's default learning rate, found from what one step does to the model at hand.

A trial step on a few paragraphs lowers the loss on those same paragraphs. How far it does says how strongly the model
answers to a step, whatever the run's data is, and the best learning rate is about inversely proportional to it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jsparse.config.data import PREFERENCES
from jsparse.config.recipes import PREFERENCE_RATE
from jsparse.config.run import RunConfig
from jsparse.data.batches import Examples, in_order, mean_targets
from jsparse.data.dataset import Dataset
from jsparse.data.packing import Packed, PackedBatch
from jsparse.runs.packaged_text import trial_rows
from jsparse.tasks.language import LanguageTask
from jsparse.training.state import TrainState
from jsparse.training.trainer import Trainer
from jsparse.training.trial_step import TrialStep

TRIAL_RATE = 0.01
"""A much smaller step would vanish when the weights are rounded to bfloat16."""
TRIAL_TOKENS = 512
EFFECT = 1.5
"""The nats that a step at the default rate would gain on its own `TRIAL_TOKENS`, if the gain grew with the rate."""
MOST_RATE = 0.05
"""For a model that hardly answers to a step, as one with random weights does."""

_FULL_TARGETS, _SHORT_RUN, _POWER = 8192, 100, 0.2
_LONG_RUN = 200
"""Forgetting grows with the steps times the square of the learning rate. Past so many, that product stays the same."""
_MOST_FOR_TEXT = 0.75
"""Plain text is what the model was pretrained on. It has less to teach than answers do, and the same noise."""


class RateSearch(NamedTuple):
    """What `find_rate` needs to know of a run."""

    rows: Examples
    """The rows that the trial step trains on."""
    packed: bool
    """Whether the run's batches are packed."""
    targets: float
    """The tokens that carry a loss in one of the run's steps."""
    epochs: float
    factor: float = 1.0
    """The objective's share of the rate that supervised training would take."""
    plain_text: bool = False
    """Whether no record has a prompt and an answer."""


def learning_rate_search(config: RunConfig, data: Dataset, steps_per_epoch: int) -> RateSearch | None:
    """Prepare the search. If the tokenizer makes nothing to learn of English, there is none, and the recipe's stays."""
    rows = trial_rows(config, data, TRIAL_TOKENS)
    if not rows:
        return None
    targets = len(data.train) * mean_targets(data.train) / steps_per_epoch
    epochs = config.length.count_steps(steps_per_epoch) / steps_per_epoch
    factor = PREFERENCE_RATE if data.objective in PREFERENCES else 1
    plain_text = all(file.answers is None for file in data.files)
    return RateSearch(rows, isinstance(data.train, Packed), targets, epochs, factor, plain_text)


def find_rate(trainer: Trainer, trial: TrialStep, state: TrainState, search: RateSearch) -> tuple[TrainState, float]:
    """Set the trainer's learning rate, and return a copy of the donated `state` with that learning rate."""
    whole: Any = next(in_order(search.rows, trainer.batch_size))
    if search.packed:
        whole = PackedBatch(whole.inputs, whole.targets, np.zeros_like(whole.inputs))
    assert isinstance(trainer.task, LanguageTask)
    batch = trainer.task.completed(whole._make(part[trainer.rows] for part in whole))
    before = trainer.losses(state.weights, batch)
    state, after = trial.losses_after(state, TRIAL_RATE, batch)
    counted = whole.targets.ravel() >= 0
    effect = trial_effect(before[counted], after[counted])
    supervised = rate_for(effect, search.targets, trainer.steps, search.epochs, plain_text=search.plain_text)
    rate = float(f"{search.factor * supervised:.2g}")
    trainer.reschedule(rate, trainer.steps)
    return state, rate


def trial_effect(before: np.ndarray, after: np.ndarray) -> float:
    """Return the nats that the trial step gains, from each token's loss before and after it."""
    # A loss cannot fall below zero, so its logarithm is what falls in proportion to the step.
    gain = before.mean() * math.log(max(before.mean(), 1e-6) / max(after.mean(), 1e-6))
    # A step that overshoots gains little or nothing, but changes the tokens' losses all the more.
    change = math.sqrt(np.mean(np.square(after - before))) / 2
    # Muon's step has one size, and each of more tokens gets less of it.
    return float(max(gain, change) * math.sqrt(len(before) / TRIAL_TOKENS))


def rate_for(effect: float, targets: float, steps: int, epochs: float, *, plain_text: bool = False) -> float:
    """Return the learning rate. Few targets make a step noisy, and many steps or epochs add up, so all lower it."""
    if not math.isfinite(effect):
        raise ValueError("a trial step made the model's loss infinite; give a lower `learning_rate` than 0.01")
    of_model = TRIAL_RATE * EFFECT / max(effect, TRIAL_RATE * EFFECT / MOST_RATE)
    of_run = min(max(targets, 1) / _FULL_TARGETS, 1) / max(steps / _SHORT_RUN, epochs, 1)
    of_length = min(_LONG_RUN / steps, 1) ** (0.5 - _POWER)
    share = min(of_run**_POWER * of_length, _MOST_FOR_TEXT if plain_text else 1)
    return float(f"{of_model * share:.2g}")
