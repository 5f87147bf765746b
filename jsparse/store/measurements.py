"""The words, the order and the format in which logs, comparisons and model cards show what evaluations measure."""

from collections.abc import Iterable

from jsparse.store.metrics import format_loss, format_share

_WORDS = {
    "val_loss": "validation loss",
    "val_token_accuracy": "token accuracy",
    "val_ranking_accuracy": "ranking accuracy",
    "val_margin": "margin",
    "val_chosen_log_prob": "chosen log-probability",
    "val_rejected_log_prob": "rejected log-probability",
    "val_kl": "KL estimate",
    "val_exact_match": "exact match",
    "other_loss": "loss on other text",
}


def measurement_name(name: str) -> str:
    source = name.removeprefix("val_loss_")
    return f"validation loss of source {source}" if source.isdecimal() else _WORDS.get(name, name)


def measurements_among(fields: Iterable[str]) -> list[str]:
    """Return the measurements among the `fields` of rows, `in_order`."""
    return in_order({name for name in fields if name.startswith("val_") or name in _WORDS})


def in_order(names: Iterable[str]) -> list[str]:
    """Sort the names of measurements as they are shown. A source's loss follows the validation loss."""
    places = {name: place for place, name in enumerate(_WORDS)}
    return sorted(names, key=lambda name: (places.get(name.rstrip("_0123456789"), len(places)), len(name), name))


def format_measurement(name: str, value: float) -> str:
    return format_share(value) if name.endswith(("_accuracy", "_match")) else format_loss(value)
