"""Several processes that train one model, through `jax.distributed`."""

import collections
import contextlib
import ipaddress
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from jsparse.parallel.launchers import coordinator_detection, find_launch

HEARTBEAT_SECONDS = 60
"""A process that is silent for this long is taken for dead, and the others end."""

_LOST_PEER = ("gloo", "nccl", "coordination", "unavailable", "barrier")


def join(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Join the job that the flags or the environment describe, if any. Call it before JAX touches a device."""
    launch = find_launch()
    if num_processes == 1 and not process_id:
        return
    if launch is not None:
        num_processes = launch.num_processes if num_processes is None else num_processes
        process_id = launch.process_id if process_id is None else process_id
    flags = {"`coordinator`": coordinator, "`num_processes`": num_processes, "`process_id`": process_id}
    missing = [flag for flag, value in flags.items() if value is None]
    if num_processes is not None and not 0 <= (process_id or 0) < num_processes:
        raise ValueError(f"`process_id` must be at least 0 and under `num_processes` {num_processes}")
    if launch is None and len(missing) == len(flags):
        return
    if launch is None and missing:
        raise ValueError(f"outside Slurm, Open MPI and TPU pods, several processes also need {' and '.join(missing)}")
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            local_device_ids=launch.cards if launch else None,
            cluster_detection_method=coordinator_detection(launch) if launch and missing else "deactivate",
            coordinator_bind_address=coordinator and _bind_address(coordinator, serving=process_id == 0),
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    except KeyError as error:  # A container, for one, may get only some of the launcher's variables.
        raise ValueError(f"the launcher does not set {error}; give {' and '.join(missing)}") from None
    if is_distributed():
        _check_equal_devices()


def is_distributed() -> bool:
    return jax.distributed.is_initialized()


def is_first() -> bool:
    return not is_distributed() or jax.process_index() == 0


def gather(number: int) -> list[int]:
    """Return every process's `number`, in order. It waits for all of them, and only the main thread may call it."""
    return np.ravel(multihost_utils.process_allgather(np.int32(number))).tolist() if is_distributed() else [number]


@contextlib.contextmanager
def naming_lost_peers() -> Iterator[None]:
    """Turn the error of a failed exchange into one that says what happened."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        status, _, detail = str(error).partition(": ")
        lost = status != "RESOURCE_EXHAUSTED" and any(word in str(error).lower() for word in _LOST_PEER)
        if not (is_distributed() and status.isupper() and lost):
            raise
        raise ConnectionError(
            f"process {jax.process_index()} lost another process of the run, which has died or cannot be reached; "
            f"start all of them again with `resume` ({detail.splitlines()[0][:200]})"
        ) from error


class StopRequest:
    """Hears SIGINT and SIGTERM. A signal to any process stops all of them after the same step."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.agreed, self._polls = False, 0

    def poll(self) -> bool:
        """Whether to stop now. Every process must call it after the same steps; it does not wait for a device."""
        self._polls += 1
        self.agreed |= (
            multihost_utils.reached_preemption_sync_point(self._polls) if is_distributed() else bool(self.signal)
        )
        return self.agreed

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        # With several processes SIGTERM belongs to JAX's preemption service, which finds the common step.
        numbers = [signal.SIGINT] if is_distributed() else [signal.SIGINT, signal.SIGTERM]
        if threading.current_thread() is not threading.main_thread():  # Python gives signals to that one alone.
            numbers = []
        before: dict[int, Callable | int | None] = {number: signal.signal(number, self._hear) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _hear(self, number: int, frame: object) -> None:
        if self.signal == number == signal.SIGINT:  # A second Ctrl-C does not wait for the checkpoint.
            raise KeyboardInterrupt
        self.signal = number
        if is_distributed():
            signal.raise_signal(signal.SIGTERM)


def _check_equal_devices() -> None:
    counts = sorted(set(collections.Counter(device.process_index for device in jax.devices()).values()))
    if len(counts) > 1:
        raise ValueError(
            f"some processes have {counts[0]} devices and some {counts[-1]}; start equally many on every machine, "
            "or give each as many cards in JAX_LOCAL_DEVICE_IDS"
        )


def _bind_address(coordinator: str, *, serving: bool) -> str | None:
    """Say where process 0 listens: on a loopback address only there, else everywhere (`None`)."""
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"`coordinator` {coordinator} is not HOST:PORT; give process 0's address and a free port")
    host = host.strip("[]")
    try:
        loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        loopback = host == "localhost"
    if serving:  # JAX crashes if the port is taken.
        family = socket.AF_INET6 if loopback and ":" in host else socket.AF_INET
        try:
            socket.create_server((host if loopback else "", int(port)), family=family).close()
        except OSError as error:
            raise ValueError(
                f"`coordinator` {coordinator}: {os.strerror(error.errno or 0)}; give a free port"
            ) from None
    return coordinator if loopback else None
