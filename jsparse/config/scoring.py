"""The settings for scoring the answers that a model writes."""

import numbers
import re


def check_scoring(switch: str, is_on: bool, **settings: object) -> None:
    """Refuse bad `settings`, and any that is given while the setting named `switch` is off."""
    given = {name: value for name, value in settings.items() if value is not None}
    if given and not is_on:
        raise ValueError(f"`{next(iter(given))}` has no effect without `{switch}`; add that, or drop it")
    limit = given.get("max_new_tokens", 1)
    if not (isinstance(limit, numbers.Integral) and 1 <= int(limit) < 2**31):
        raise ValueError(f"`max_new_tokens` must be a whole number of at least 1 and under 2^31, not {limit!r}")
    if "answer_pattern" in given:
        _check_pattern(given["answer_pattern"])
    if "metric" in given and not callable(given["metric"]):
        raise ValueError("`metric` must be a function that takes a prediction and its record, and returns a number")
    if "metric" in given and "answer_pattern" in given:
        raise ValueError("`metric` gets the whole prediction, so `answer_pattern` has no effect; give one of them")


def _check_pattern(pattern: object) -> None:
    example = r"such as '#### (\S+)'"
    if not isinstance(pattern, str | re.Pattern) or not pattern:
        raise ValueError(f"`answer_pattern` is {pattern!r:.80}; give a regular expression, {example}")
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"`answer_pattern` is not a regular expression ({error}); give one {example}") from None
