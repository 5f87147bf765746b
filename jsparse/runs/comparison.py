"""Runs side by side: what each reached and cost, how their settings differ, and what does not compare.

All of it is read from the runs' records and metrics, so it needs neither their checkpoints nor their data.
"""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jsparse.config.model import GPTConfig
from jsparse.config.settings import Settings, flatten, kinds
from jsparse.store.costs import Costs, read_costs
from jsparse.store.folder import METRICS, RunRecord, read_record, saved_steps
from jsparse.store.metrics import LossCurve, Row, finite_number, read_rows
from jsparse.store.run_weights import has_ended

_ARCHITECTURE = kinds(GPTConfig).keys() - {"block_size", "dropout", "attention_dropout"}


class Outcome(NamedTuple):
    """One run. `step` is the one that it stands for, and `state` says if it is not finished and sound."""

    name: str
    record: RunRecord
    rows: list[Row]
    step: int
    state: str | None
    costs: Costs | None

    def curve(self, key: str) -> dict[int, float]:
        """Return a field of the metrics by step. "forgetting" is the rise of `other_loss` since step 0."""
        if key == "forgetting":
            other = self.curve("other_loss")
            return {step: loss - other[0] for step, loss in other.items()} if 0 in other else {}
        values = {row["step"]: finite_number(row.get(key)) for row in self.rows}
        return {step: value for step, value in values.items() if value is not None}

    @property
    def results(self) -> dict[str, Any]:
        """The measurements at `step` and the costs of the whole run, without those that are not on record."""
        measured = dict.fromkeys(key for row in self.rows for key in row if key.startswith("val_"))
        results: dict[str, Any] = {"step": self.step, "steps": self.rows[-1]["step"]}
        results["val_loss_before"] = self.curve("val_loss").get(0)
        results |= {key: self.curve(key).get(self.step) for key in (*measured, "forgetting")}
        # The first step loads its program, so its speed says little.
        speeds = [speed for step, speed in self.curve("tokens_per_second").items() if step > 1]
        results["tokens_per_second"] = statistics.median(speeds) if speeds else None
        if self.costs is not None:
            results |= {key: value for key, value in self.costs._asdict().items() if key != "step"}
        return {key: value for key, value in results.items() if value is not None}


def read_outcome(name: str) -> Outcome:
    folder = Path(name).expanduser()
    record, rows = read_record(folder), read_rows(folder)
    if not rows:
        raise ValueError(f"{folder} has no rows in {METRICS}; let it train, or leave it out")
    curve, last, saved = LossCurve(rows), rows[-1]["step"], saved_steps(folder)
    state = None if last and has_ended(record.config, rows, last) else "has not finished"
    kept = saved if last in saved and not state else [*curve.val_losses, last]
    step = curve.best_of(kept) or last
    if curve.is_broken(last):
        state, step = "has diverged", curve.best_good(kept) or last
    costs = read_costs(folder)
    return Outcome(name, record, rows, step, state, costs if costs and costs.step >= last else None)


def differing_settings(outcomes: Sequence[Outcome]) -> list[Settings]:
    """Return each run's values of the settings that differ. A model's name stands for its whole architecture."""
    settings = [{name: x for name, x in flatten(outcome.record.config).items() if x != ()} for outcome in outcomes]
    names = dict.fromkeys(name for of_run in settings for name in of_run)
    differing = [name for name in names if any(of_run.get(name) != settings[0].get(name) for of_run in settings)]
    if "init_from" in differing and all(of_run["init_from"] for of_run in settings):
        differing = [name for name in differing if name not in _ARCHITECTURE]
    if len({outcome.record.tokenizer_fingerprint for outcome in outcomes}) == 1:  # Only its place differs.
        differing = [name for name in differing if name != "tokenizer"]
    return [{name: of_run.get(name) for name in differing} for of_run in settings]


def validation_warnings(outcomes: Sequence[Outcome]) -> list[str]:
    """Say why the runs' validation figures do not compare, if they do not."""
    validated = {number: run.record for number, run in enumerate(outcomes, 1) if run.curve("val_loss")}
    if len(validated) < 2:
        return []
    records = list(validated.values())
    return list(filter(None, (_data_warning(validated), _objective_warning(records), _scoring_warning(records))))


def _scoring_warning(records: Sequence[RunRecord]) -> str | None:
    scored = [record.config.reporting for record in records if record.config.reporting.eval_generate]
    if len({(reporting.answer_pattern, reporting.max_new_tokens) for reporting in scored}) > 1:
        return "the answer patterns or the limits on answers differ, so exact matches do not compare"
    return None


def _objective_warning(records: Sequence[RunRecord]) -> str | None:
    objectives = {(record.objective, record.config.preference.beta) for record in records}
    if len(objectives) > 1:
        return "the objectives or their betas differ, so the validation losses do not compare"
    if any(beta for _, beta in objectives) and len({record.config.init.init_from for record in records}) > 1:
        return "the runs have different references, so their losses, margins and ranking accuracies do not compare"
    return None


def _data_warning(validated: Mapping[int, RunRecord]) -> str | None:
    """Say so if the runs were not validated on the same tokens, or if their records cannot show that they were."""
    records = validated.values()
    if any("model" in record.objects for record in records):
        return "the validation data may differ, as a run of your own model keeps no fingerprint of its batches"
    if len({record.tokenizer_fingerprint for record in records}) > 1:
        return "the tokenizers differ, and so do the validation tokens; losses and token accuracies do not compare"
    # Older runs have only a fingerprint of all their data, which includes the validation data.
    known = {
        record.data_fingerprint: record.validation_fingerprint for record in records if record.validation_fingerprint
    }
    groups: dict[str, list[str]] = {}
    for number, record in validated.items():
        groups.setdefault(known.get(record.data_fingerprint, record.data_fingerprint), []).append(str(number))
    listed = "runs " + " against ".join(map(", ".join, groups.values()))
    if len(set(known.values())) > 1:
        is_mixed = any(record.config.dataset.data_weights for record in records)
        differ = "differ, or the weights of their sources do" if is_mixed else "differ"
        return f"the validation data {differ} ({listed}), so losses and scores do not compare"
    if len(groups) > 1:
        return (
            f"the validation data may differ ({listed}): their data differ, and an older run does not say in which part"
        )
    return None


def warnings(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """Yield what a reader must know before comparing the figures."""
    yield from validation_warnings(outcomes)
    for outcome in outcomes:
        if outcome.state:
            yield f"{outcome.name} {outcome.state}"
        elif not outcome.curve("val_loss"):
            yield f"{outcome.name} has no validation loss; score it with jsparse eval"
    if len({outcome.record.config.reporting.other_data for outcome in outcomes if outcome.curve("forgetting")}) > 1:
        yield "forgetting was measured on different texts"
