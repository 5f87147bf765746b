"""How much of a GPU a command takes. JAX alone would take three quarters, whether more or less than that is free."""

import contextlib
import ctypes
import math
import os
from collections.abc import Sequence

import jax

from jsparse.cli.spelling import note
from jsparse.config.training import GIB
from jsparse.parallel import hosts
from jsparse.parallel.mesh import is_memory_share_chosen
from jsparse.printable import format_size

_JAX_SHARE = 0.75
_SPARE_SHARE, _LEAST_SPARE = 0.08, GIB
"""What stays free for CUDA's libraries, which allocate outside JAX's pool, and for a display."""


def take_free_memory() -> None:
    """Start JAX with the memory that is free, unless the user chose a share. For commands: it is a global setting.

    A job of several processes has started JAX when it joined.
    """
    if is_memory_share_chosen() or hosts.is_distributed() or os.environ.get("JAX_PLATFORMS") == "cpu":
        return
    with contextlib.ExitStack() as contexts:
        # There may be no NVIDIA GPU. If its driver is too old or fails, JAX says so.
        with contextlib.suppress(OSError, AttributeError):
            cards = _free_and_total(contexts)
            os.environ["XLA_CLIENT_MEM_FRACTION"] = str(_share_of(cards))
            free, total = min(cards, key=lambda card: card[0] / card[1])
            if free < _JAX_SHARE * total:
                note(f"other programs leave only {format_size(free)} of a GPU's {format_size(total)} free")
        jax.devices()  # It takes over the contexts, which are slow to make.


def _share_of(cards: Sequence[tuple[int, int]]) -> float:
    """Return the one share that JAX takes of every card, from each card's free and total bytes."""
    share = min((free - max(_SPARE_SHARE * free, _LEAST_SPARE)) / total for free, total in cards)
    least = _JAX_SHARE if len(cards) > 1 else 0.01  # A command may leave the busy one of several cards alone.
    return max(math.floor(100 * share) / 100, least)


def _open_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _free_and_total(contexts: contextlib.ExitStack) -> list[tuple[int, int]]:
    """Ask the driver, which knows the cards that are visible, and the parts of a divided one."""
    driver = _open_driver()

    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            raise OSError(f"{name} returned {status}")

    count, card, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    free, total, cards = ctypes.c_size_t(), ctypes.c_size_t(), []
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.pointer(count))
    for index in range(count.value):
        call("cuDeviceGet", ctypes.pointer(card), index)
        call("cuDevicePrimaryCtxRetain", ctypes.pointer(context), card)
        contexts.callback(driver.cuDevicePrimaryCtxRelease_v2, card.value)
        call("cuCtxPushCurrent_v2", context)
        call("cuMemGetInfo_v2", ctypes.pointer(free), ctypes.pointer(total))
        call("cuCtxPopCurrent_v2", ctypes.pointer(context))
        cards.append((free.value, total.value))
    return cards
