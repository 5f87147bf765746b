"""Scoring the answers that a model writes for the validation records, in the middle of its training."""

from jsparse.config.run import RunConfig
from jsparse.data.dataset import Dataset
from jsparse.inference.questions import questions_in
from jsparse.inference.scoring import Scorer, mean_score
from jsparse.runs.hooks.sample import check_on_one_device, local_model
from jsparse.runs.loop import Hook, Loop


class ScoreAnswers(Hook):
    """Adds the exact match to each evaluation, so it comes right after `Evaluate`."""

    def on_start(self, loop: Loop) -> None:
        self.on_step(loop)

    def on_step(self, loop: Loop) -> None:
        scorer = loop.job.scorer
        if scorer is None or "val_loss" not in loop.measurements:
            return
        with loop.untimed():
            predictions = scorer.predict(local_model(loop.trainer.evaluation_model, loop.state.weights))
        loop.measurements["val_exact_match"] = mean_score(predictions)
        if loop.finished:
            for note in scorer.notes(predictions):
                loop.log(f"note: {note}")


def validation_scorer(config: RunConfig, data: Dataset) -> Scorer | None:
    """Return the scorer of a run with `eval_generate`, and refuse such a run if it cannot be scored."""
    reporting = config.reporting
    if not reporting.eval_generate:
        return None
    check_on_one_device(config, "eval_generate")
    if data.validation is None:
        raise ValueError(
            "`eval_generate` scores the validation records, and this run has none; give `val_data` or `val_fraction`"
        )
    return Scorer(
        questions_in(data.validation_parts, data.tokenizer),
        data.tokenizer,
        config.model.block_size,
        max_new_tokens=reporting.max_new_tokens,
        answer_pattern=reporting.answer_pattern,
    )
