"""What Slurm, Open MPI or a TPU pod tells a process through its environment. JAX's own search may query the network."""

import importlib
import os
import re
from typing import NamedTuple


class Launch(NamedTuple):
    """One process's place in a job. What is `None` is left to JAX."""

    launcher: str
    """JAX's name for it."""
    num_processes: int | None = None
    process_id: int | None = None
    cards: list[int] | None = None
    """Indices among the visible cards. An empty list is all of them, where for `None` JAX would take one."""


def find_launch() -> Launch | None:
    """Describe the job, if a launcher started several processes."""
    # Inside Slurm, mpirun starts its daemons with srun, and Slurm's variables describe those. SLURM_NTASKS will not do,
    # as it is also set in a batch script, where a command without srun runs alone.
    count = _number("OMPI_COMM_WORLD_SIZE")
    launch = _slurm(_number("SLURM_STEP_NUM_TASKS") or 1) if count is None else _open_mpi(count)
    if launch.num_processes != 1:
        return launch._replace(cards=None) if os.environ.get("JAX_LOCAL_DEVICE_IDS") else launch
    return Launch("gketpu") if "," in os.environ.get("TPU_WORKER_HOSTNAMES", "") else None


def coordinator_detection(launch: Launch) -> str:
    """Name the method by which JAX finds process 0 when it is not given the address."""
    if launch.launcher != "ompi" or "OMPI_MCA_orte_hnp_uri" in os.environ:
        return launch.launcher
    if os.environ.get("JAX_COORDINATOR_ADDRESS"):
        return "deactivate"
    try:
        importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError):  # The second if it finds no MPI library.
        raise ValueError(
            "Open MPI 5 and later do not say where process 0 is; give `coordinator` HOST:PORT, or install mpi4py"
        ) from None
    return "mpi4py"


def _open_mpi(count: int) -> Launch:
    here = _number("OMPI_COMM_WORLD_LOCAL_SIZE")
    # It does not say how many run on the other machines.
    cards = _cards(_number("OMPI_COMM_WORLD_LOCAL_RANK"), here if here in (1, count) else None, allotted=None)
    return Launch("ompi", count, _number("OMPI_COMM_WORLD_RANK"), cards)


def _slurm(count: int) -> Launch:
    even = re.fullmatch(r"(\d+)(\(x\d+\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))  # "4(x2)", not "4,3".
    cards = _cards(_number("SLURM_LOCALID"), int(even[1]) if even else None, allotted=_number("SLURM_GPUS_ON_NODE"))
    return Launch("slurm", count, _number("SLURM_PROCID"), cards)


def _cards(local_rank: int | None, per_node: int | None, *, allotted: int | None) -> list[int] | None:
    """Take an equal share of the cards that are `allotted` to the node's `per_node` processes.

    All processes need equally many, so each takes one unless all nodes are known to have `per_node`.
    """
    visible = len([card for card in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if card]) or allotted or 0
    if per_node == 1 or (per_node and allotted and visible * per_node <= allotted):  # No other process sees these.
        return list(range(visible))
    if local_rank is None:
        return None
    if not visible:
        return [local_rank]
    share = max(1, visible // per_node) if per_node else 1
    return [(local_rank * share + i) % visible for i in range(share)]


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None
