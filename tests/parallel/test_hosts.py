"""When and how a process joins a job. Nothing connects here; tests/runs starts real processes."""

import os
import socket
import sys
from unittest import mock

import jax
import pytest

from jsparse.parallel import hosts

MPIRUN = "4096.0;tcp://127.0.0.1:5000"


@pytest.fixture(autouse=True)
def initialize(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM", "OMPI", "TPU", "CUDA_VISIBLE"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(jax.distributed, "initialize", mock.create_autospec(jax.distributed.initialize))
    return jax.distributed.initialize


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"SLURM_NTASKS": "8"},
        {"SLURM_STEP_NUM_TASKS": "1"},
        {"OMPI_COMM_WORLD_SIZE": "1", "SLURM_STEP_NUM_TASKS": "2"},
        {"OMPI_COMM_WORLD_SIZE": "1", "TPU_WORKER_HOSTNAMES": "a"},
    ],
)
def test_a_process_that_runs_alone_looks_for_no_cluster(initialize, environment):
    with mock.patch.dict(os.environ, environment):
        hosts.join(None, None, None)
    initialize.assert_not_called()


@pytest.mark.parametrize(
    ("variable", "value", "method"),
    [
        ("SLURM_STEP_NUM_TASKS", "4", "slurm"),
        ("OMPI_COMM_WORLD_SIZE", "2", "ompi"),
        ("TPU_WORKER_HOSTNAMES", "a,b", "gketpu"),
    ],
)
def test_a_launcher_of_several_processes_is_joined_unless_one_is_asked_for(
    initialize, monkeypatch, variable, value, method
):
    monkeypatch.setenv(variable, value)
    monkeypatch.setenv("OMPI_MCA_orte_hnp_uri", MPIRUN)
    hosts.join(None, 1, None)
    initialize.assert_not_called()
    hosts.join(None, None, None)
    assert initialize.call_args.kwargs["cluster_detection_method"] == method
    assert method in {cluster.name for cluster in jax._src.clusters.ClusterEnv._cluster_types}


@pytest.mark.parametrize(
    ("address", "bound"), [("127.0.0.1:99", "127.0.0.1:99"), ("[::1]:99", "[::1]:99"), ("node0:99", None)]
)
def test_flags_turn_detection_off_and_a_loopback_coordinator_stays_on_loopback(initialize, address, bound):
    hosts.join(address, 2, 1)
    arguments, options = initialize.call_args
    assert arguments == (address, 2, 1)
    assert (options["cluster_detection_method"], options["coordinator_bind_address"]) == ("deactivate", bound)


def test_a_port_that_is_taken_is_named(initialize):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ValueError, match="give a free port"):
        hosts.join(f"127.0.0.1:{taken.getsockname()[1]}", 2, 0)
    initialize.assert_not_called()


@pytest.mark.parametrize(
    ("flags", "named"),
    [(("localhost", 2, 0), "HOST:PORT"), (("localhost:9", 2, 2), "`process_id`"), ((None, 2, 0), "need `coordinator`")],
)
def test_flags_that_describe_no_job_are_refused(initialize, flags, named):
    with pytest.raises(ValueError, match=named):
        hosts.join(*flags)
    initialize.assert_not_called()


def srun(rank, local_rank, tasks, per_node, cards=None, on_node=None):
    """The variables of Slurm 22.05, on two nodes."""
    step = {"JOB_ID": 7, "STEP_NODELIST": "node[1-2]", "NTASKS": tasks, "STEP_NUM_TASKS": tasks, "PROCID": rank}
    step |= {"LOCALID": local_rank, "STEP_TASKS_PER_NODE": per_node, "GPUS_ON_NODE": on_node}
    return {f"SLURM_{name}": value for name, value in step.items()} | {"CUDA_VISIBLE_DEVICES": cards}


def mpirun(rank, local_rank, size, local_size, cards=None, version=4):
    world = {"RANK": rank, "LOCAL_RANK": local_rank, "SIZE": size, "LOCAL_SIZE": local_size}
    own = {"OMPI_MCA_orte_hnp_uri": MPIRUN} if version == 4 else {"OMPI_VERSION": "5.0.11"}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in world.items()} | own | {"CUDA_VISIBLE_DEVICES": cards}


@pytest.fixture
def joined(initialize, monkeypatch):
    """The address, count, rank and cards that JAX's own code arrives at, with its service and client left out."""
    distributed = jax._src.distributed
    state, settings = distributed.State(), {}
    initialize.side_effect = state.initialize
    monkeypatch.setattr(distributed, "_jax", mock.Mock())
    monkeypatch.setattr(distributed.config, "update", settings.__setitem__)
    monkeypatch.setitem(sys.modules, "mpi4py", None)

    def joined(environment, *flags):
        with mock.patch.dict(os.environ, {name: str(v) for name, v in environment.items() if v is not None}):
            hosts.join(*flags or [None] * 3)
        cards = settings.get("jax_cuda_visible_devices", "all")
        return state.coordinator_address, state.num_processes, state.process_id, cards

    return joined


def test_mpirun_inside_slurm_is_not_taken_for_the_srun_of_its_daemons(joined):
    cards = "0,1,2,3,4,5"
    daemon = srun(1, 0, 2, "1(x2)", cards, 6)
    assert joined(daemon | mpirun(10, 4, 12, 6, cards)) == ("127.0.0.1:61441", 12, 10, "4")


def test_srun_joins_at_the_steps_first_node(joined):
    assert joined(srun(5, 1, 8, "4(x2)")) == ("node1:61447", 8, 5, "1")


@pytest.mark.parametrize(
    ("environment", "cards"),
    [
        pytest.param(srun(1, 1, 8, "4(x2)", "0,1,2,3", 4), "1", id="a task for each card"),
        pytest.param(srun(1, 1, 8, "4(x2)", "0", 4), "0", id="gpus-per-task=1"),
        pytest.param(srun(1, 1, 8, "4(x2)", "GPU-8f6a"), "0", id="one card by its name"),
        pytest.param(srun(1, 1, 4, "2(x2)", "2,3", 4), "0,1", id="gpus-per-task=2"),
        pytest.param(srun(1, 1, 4, "2(x2)", "4,5,6,7", 4), "2,3", id="two tasks see four cards"),
        pytest.param(srun(1, 1, 2, "2", None, 4), "2,3", id="gpu-bind=none"),
        pytest.param(srun(3, 3, 8, "4(x2)", "2,3", 4), "1", id="two tasks are bound to two cards"),
        pytest.param(srun(1, 0, 2, "1(x2)", "0,1,2,3", 4), "0,1,2,3", id="a task for each node"),
        pytest.param(srun(1, 0, 2, "1(x2)"), "all", id="a task for each node, of uncounted cards"),
        pytest.param(srun(1, 1, 3, "2,1", "0,1,2,3", 4), "1", id="the fuller of unequal nodes"),
        pytest.param(srun(2, 0, 3, "2,1", "0,1,2,3", 4), "0", id="the emptier of unequal nodes"),
        pytest.param(srun(1, 0, 2, "1(x2)", "0,1,2,3", 4) | {"JAX_LOCAL_DEVICE_IDS": "1,3"}, "1,3", id="chosen"),
        pytest.param(mpirun(1, 1, 2, 2), "1", id="mpirun, uncounted cards"),
        pytest.param(mpirun(1, 1, 2, 2, "5"), "0", id="mpirun, a card from a wrapper"),
        pytest.param(mpirun(1, 1, 2, 2, "0,1,2,3"), "2,3", id="mpirun on one machine"),
        pytest.param(mpirun(1, 1, 2, 2, "0,1") | {"SLURM_GPUS_ON_NODE": 4}, "1", id="mpirun on part of an allocation"),
        pytest.param(mpirun(1, 0, 2, 1), "all", id="mpirun, a rank for each machine"),
        pytest.param(mpirun(5, 1, 6, 2, "0,1,2,3"), "1", id="mpirun on unequal machines"),
    ],
)
@pytest.mark.parametrize("coordinator", [None, "node1:99"])
def test_a_process_takes_its_share_of_the_cards_that_it_sees(joined, environment, cards, coordinator):
    assert joined(environment, coordinator, None, None)[3] == cards


def test_open_mpi_5_asks_for_the_coordinator_alone_in_one_line(joined, caplog):
    with pytest.raises(ValueError, match=r"Open MPI 5.*give `coordinator` HOST:PORT, or"):
        joined(mpirun(1, 1, 2, 2, version=5))
    assert not caplog.records


@pytest.mark.parametrize(
    ("flags", "variable"), [(("node1:99", None, None), None), (("node1:99", 2, 1), None), ((), "node1:99")]
)
def test_open_mpi_5_needs_no_mpi4py_once_it_has_the_coordinator(joined, flags, variable):
    environment = mpirun(1, 1, 2, 2, version=5) | {"JAX_COORDINATOR_ADDRESS": variable}
    assert joined(environment, *flags) == ("node1:99", 2, 1, "1")


def test_open_mpi_5_learns_the_coordinator_through_mpi4py(joined, monkeypatch):
    mpi4py = mock.Mock(__spec__=mock.Mock())
    mpi4py.MPI.COMM_WORLD.bcast.return_value = "node1:98"
    monkeypatch.setitem(sys.modules, "mpi4py", mpi4py)
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", mpi4py.MPI)
    assert joined(mpirun(1, 1, 2, 2, version=5)) == ("node1:98", 2, 1, "1")


def test_flags_win_over_the_launcher(joined):
    assert joined(srun(5, 1, 8, "4(x2)"), "node2:99", 16, 13)[:3] == ("node2:99", 16, 13)


def test_a_variable_that_the_launcher_left_out_is_named(joined):
    with pytest.raises(ValueError, match=r"SLURM_STEP_NODELIST.*give `coordinator`$"):
        joined(srun(1, 1, 2, "2") | {"SLURM_STEP_NODELIST": None})


def test_the_launchers_first_process_names_a_port_that_is_taken(joined):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ValueError, match="give a free port"):
        joined(mpirun(0, 0, 2, 2, version=5), f"127.0.0.1:{taken.getsockname()[1]}", None, None)
