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

SETTINGS = """--block_size 16 --batch_size 4 --steps 12 --log_interval 1 --save_interval 7 --eval_interval 0
--reselect_interval 2"""
DIE_IN_THE_LAST_SAVE = """
import os, signal, sys
from jsparse.cli.main import main
from jsparse.store.checkpoints import Checkpoints

def complete(self, step, *files, original=Checkpoints._complete):
    if step == 12:
        os.kill(os.getpid(), signal.SIGKILL)
    original(self, step, *files)

Checkpoints._complete = complete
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
    if os.geteuid() == 0:
        launcher.append("--allow-run-as-root")
    command = [*launcher, sys.executable, *map(str, words)]
    return subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def test_a_tune_that_loses_a_process_resumes_and_ends_bit_for_bit_like_an_unbroken_one(bases, text, tmp_path, run_at):
    run = run_at(tmp_path / "run")
    tune = "tune", bases / "gpt2", "--data", text, *SETTINGS.split(), "--resume", "--out", run.path
    killed = mpirun("-c", DIE_IN_THE_LAST_SAVE, *tune)
    assert killed.returncode != 0
    assert run.checkpoints == ["12.partial", "7"], killed.stderr
    unbroken = run.as_if_finished(12)
    assert unbroken.rows[-1]["val_loss"] < unbroken.rows[0]["val_loss"]

    resumed = mpirun("-m", "jsparse", *tune)
    assert resumed.returncode == 0, resumed.stderr
    assert "Resuming after step 7" in resumed.stdout and resumed.stdout.count("2 x 1 cpu") == 1
    run.assert_same_as(unbroken, 12)
