"""Keeping Orbax from configuring the logging of the program that uses jsparse."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def logging_left_alone() -> Iterator[None]:
    """Orbax logs through absl, even on import, and absl gives the root logger a handler for good if it finds none.

    So one stands in meanwhile. Unless the program has its own, it prints warnings as Python does without any, but not
    Orbax's, which repeat the errors that it raises.
    """
    stand_in = logging.StreamHandler()
    stand_in.setLevel(logging.WARNING)
    stand_in.addFilter(lambda record: record.name != "absl" and logging.root.handlers[:1] == [stand_in])
    logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)
