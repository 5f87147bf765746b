"""Measuring a run's time and its peak memory, for `jsparse compare`."""

import contextlib
import sys
import time
from collections.abc import Iterator

from jsparse.parallel import hosts
from jsparse.runs.loop import Loop
from jsparse.store.costs import Costs, read_costs, write_costs
from jsparse.training.trainer import Trainer


@contextlib.contextmanager
def recording_costs(loop: Loop, began: float) -> Iterator[None]:
    """When the block ends, store what the run has cost. `began` is the `perf_counter` when this call of it began."""
    peak_before = peak_bytes(loop.trainer)
    try:
        yield
    finally:
        if loop.step > loop.start and hosts.is_first():
            peak, devices = peak_bytes(loop.trainer), f"{loop.trainer.mesh.size} x {loop.trainer.device_kind}"
            costs = Costs(loop.step, round(time.perf_counter() - began, 2), peak, peak == peak_before, devices)
            with contextlib.suppress(OSError, ValueError):  # A full disk or a moved folder has been reported already.
                loop.check_folder()
                write_costs(loop.out, added(read_costs(loop.out), costs, loop.start) if loop.start else costs)


def added(earlier: Costs | None, later: Costs, resumed_at: int) -> Costs:
    """Return the costs of a whole run. Its time is known only if the `earlier` ones reach to where it was resumed."""
    if earlier is None:
        return later._replace(seconds=None)
    highest = max(later, earlier, key=lambda costs: costs.peak_bytes or 0)
    seconds = None
    if earlier.step == resumed_at and earlier.seconds is not None and later.seconds is not None:
        seconds = round(earlier.seconds + later.seconds, 2)
    devices = earlier.devices
    if not devices.endswith(later.devices):
        devices += f", then {later.devices}"
    return highest._replace(step=later.step, seconds=seconds, devices=devices)


def peak_bytes(trainer: Trainer) -> int | None:
    """Return the most memory that this process has ever held on one of the trainer's devices."""
    if trainer.platform != "cpu":
        stats = [device.memory_stats() or {} for device in trainer.mesh.local_devices]
        return max(of_device.get("peak_bytes_in_use", 0) for of_device in stats) or None
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
