"""What a run says of its settings before it starts."""

from collections.abc import Iterator

from jsparse.chunks.window import count_turns
from jsparse.config.recipes import TUNE_WINDOW
from jsparse.config.run import RunConfig
from jsparse.training.methods.choice import uses_chunks
from jsparse.training.methods.chunk_plan import warm_up_note
from jsparse.training.methods.dense import Method


def what_trains(config: RunConfig, method: Method) -> str:
    sparsity = config.sparsity
    frozen = "" if sparsity.train_embeddings else ", embeddings frozen"
    if sparsity.lora:
        return f"LoRA of rank {sparsity.lora}{frozen}"
    if sparsity.method == "window":
        moving = f" that moves every {method.interval} steps" if method.moves(method.interval) else ""
        return f"a window of {100 * sparsity.active_fraction:.3g}% of the columns{moving}{frozen}"
    if not uses_chunks(sparsity):
        return "dense"
    share = f"{sparsity.active_fraction:.0%} of the {sparsity.budget} active"
    return f"{share}, compact state{frozen}" if sparsity.optimizer_state == "compact" else share


def notes(config: RunConfig, steps: int) -> Iterator[str]:
    """On settings that were likely meant otherwise."""
    if note := warm_up_note(config.sparsity, steps):
        yield note
    if config.init.init_from is not None and uses_chunks(config.sparsity):
        yield "jsparse tune fine-tunes with a moving window of columns, which learns more than chunks do"
    if config.sparsity.method == "window" and (interval := config.sparsity.reselect_interval):
        places, turns = -(-steps // interval), count_turns(config.sparsity.active_fraction)
        if places < turns:
            yield (
                f"the window gets to only {places} of its {turns} places, so some columns never train; "
                "more `steps` or `epochs`, or a lower `reselect_interval`, would reach them"
            )
    usual = TUNE_WINDOW["learning_rate"]
    if config.sparsity.relative_rate and config.optimizer.learning_rate < usual / 10:
        yield (
            f"`learning_rate` {config.optimizer.learning_rate:g} is small, as it is a share of each matrix's root mean "
            f"square; the default is {usual:g}, and `relative_rate` can be turned off"
        )
