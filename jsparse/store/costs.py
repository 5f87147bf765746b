"""What a run has cost in time and memory. It is apart from the metrics, which a resumed run repeats bit for bit."""

import contextlib
import json
import math
from pathlib import Path
from typing import NamedTuple

from jsparse import migrations
from jsparse.atomic import write_json
from jsparse.config.settings import typed
from jsparse.store.folder import COSTS


class Costs(NamedTuple):
    """The costs of a run up to `step`, over all its resumes."""

    step: int
    seconds: float | None
    """The time from the call to the last checkpoint. It is `None` once a process of the run has been killed."""
    peak_bytes: int | None
    """The most memory in use on one device, or on a CPU by the process."""
    peak_is_bound: bool
    """Whether the process had reached that peak before the run loaded its model, so that the run may need less."""
    devices: str


def write_costs(run: Path, costs: Costs) -> None:
    write_json(run / COSTS, {"version": migrations.COSTS.version, **costs._asdict()})


def read_costs(run: Path) -> Costs | None:
    """Return `None` for a run that has none on record. Nothing depends on them, so a damaged file counts as none."""
    with contextlib.suppress(OSError, ValueError), migrations.reporting_damage(run / COSTS, "delete it"):
        content = migrations.COSTS.upgraded(json.loads((run / COSTS).read_bytes()), run / COSTS)
        costs = Costs(**typed(content, Costs.__annotations__))
        if math.isfinite((costs.seconds or 0) + (costs.peak_bytes or 0)):
            return costs
    return None
