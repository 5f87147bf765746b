"""`jsparse tune` under a real `mpirun`, on loopback and without the flags that describe a cluster."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

VERSION = subprocess.check_output(["mpirun", "--version"], text=True) if shutil.which("mpirun") else ""
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("Open MPI" not in VERSION, reason="needs Open MPI's mpirun (Debian's openmpi-bin)"),
]

SETTINGS = "--block_size 16 --batch_size 4 --steps 12 --log_interval 1 --save_interval 5 --reselect_interval 2"
RANK_1_DIES_AFTER_A_SAVE = """
import os, signal, sys, time
from jsparse.cli.main import main
from jsparse.training.trainer import Trainer

def take_steps(self, state, batches, indices, original=Trainer.take_steps):
    if 7 in indices and os.environ["OMPI_COMM_WORLD_RANK"] == "1":
        while not os.path.exists(os.path.join(sys.argv[-1], "checkpoints", "step_00000005")):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    return original(self, state, batches, indices)

Trainer.take_steps = take_steps
main(sys.argv[1:])
"""


def mpirun(*words):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "OMPI"))}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    if "(Open MPI) 4." in VERSION:  # It says where it runs, and later ones do not.
        environment |= {"OMPI_MCA_oob_tcp_if_include": "127.0.0.0/8", "JAX_COORDINATOR_PORT": str(port)}
    else:
        environment |= {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{port}"}
    launcher = ["mpirun", "-n", "2", "--oversubscribe", "--bind-to", "none", "--timeout", "600"]
    command = [*launcher, *["--allow-run-as-root"] * (os.geteuid() == 0), sys.executable, *map(str, words)]
    return subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def test_a_tune_that_loses_a_process_resumes_and_ends_bit_for_bit_like_an_unbroken_one(bases, text, tmp_path, run_at):
    tune = "tune", bases / "gpt2", "--data", text, *SETTINGS.split(), "--resume", "--out"
    unbroken, broken = run_at(tmp_path / "unbroken"), run_at(tmp_path / "broken")
    whole = mpirun("-m", "jsparse", *tune, unbroken.path)
    assert whole.returncode == 0, whole.stderr
    assert whole.stdout.count("2 x 1 cpu") == 1
    assert unbroken.rows[-1]["val_loss"] < unbroken.rows[0]["val_loss"]

    killed = mpirun("-c", RANK_1_DIES_AFTER_A_SAVE, *tune, broken.path)
    assert killed.returncode != 0
    assert broken.checkpoint(5).exists() and not broken.checkpoint(10).exists(), killed.stderr

    resumed = mpirun("-m", "jsparse", *tune, broken.path)
    assert resumed.returncode == 0, resumed.stderr
    assert "Resuming after step" in resumed.stdout
    broken.assert_same_as(unbroken, 12)
