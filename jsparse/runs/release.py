"""Giving a device's memory back when a run ends, also while its error is kept, as a notebook keeps the last one."""

import contextlib
import gc
import traceback
from collections.abc import Iterator
from types import FrameType

# Their frames may hold the training state. The caller's own keep their variables, for a debugger.
_PACKAGES = "jsparse", "jax", "orbax", "concurrent"


@contextlib.contextmanager
def releasing_arrays() -> Iterator[None]:
    """Free the arrays that the enclosed code leaves behind, even if it raises."""
    try:
        yield
    except BaseException as error:
        for frame in _frames(error):
            if frame.f_globals.get("__name__", "").partition(".")[0] in _PACKAGES:
                with contextlib.suppress(RuntimeError):  # It is still running.
                    frame.clear()
        raise
    finally:
        gc.collect()  # The trainer is in reference cycles, and Python does not know what they hold on a device.


def _frames(error: BaseException | None) -> set[FrameType]:
    """Return the frames of `error` and of the errors before it, with their callers, which a traceback may omit."""
    frames: set[FrameType] = set()
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame not in frames:
                frames.update(caller for caller, _ in traceback.walk_stack(frame))
        error = error.__context__
    return frames
