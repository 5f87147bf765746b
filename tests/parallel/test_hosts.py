"""When and how a process joins a job. `jax.distributed` is a mock here; tests/runs starts real processes."""

import os
import socket
from unittest import mock

import jax
import pytest

from jsparse.parallel import hosts


@pytest.fixture(autouse=True)
def initialize(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM", "OMPI", "TPU"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(jax.distributed, "initialize", mock.create_autospec(jax.distributed.initialize))
    return jax.distributed.initialize


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"SLURM_NTASKS": "8"},
        {"SLURM_STEP_NUM_TASKS": "1"},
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


def test_a_launcher_that_does_not_name_the_coordinator_asks_for_the_flag(initialize, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    initialize.side_effect = KeyError("OMPI_MCA_orte_hnp_uri")
    with pytest.raises(ValueError, match=r"OMPI_MCA_orte_hnp_uri.*`coordinator`"):
        hosts.join(None, None, None)


@pytest.mark.parametrize(
    ("flags", "named"),
    [(("localhost", 2, 0), "HOST:PORT"), (("localhost:9", 2, 2), "`process_id`"), ((None, 2, 0), "need `coordinator`")],
)
def test_flags_that_describe_no_job_are_refused(initialize, flags, named):
    with pytest.raises(ValueError, match=named):
        hosts.join(*flags)
    initialize.assert_not_called()
