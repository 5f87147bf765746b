"""The work that goes on beside the precision check. That check rarely fails, so nothing waits for its verdict."""

import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np

from jsparse.parallel import hosts
from jsparse.runs.jobs import Job
from jsparse.runs.precision_check import measure
from jsparse.training.memory import check_memory, fits_with_margin, plan_memory
from jsparse.training.rounding_error import RoundingError
from jsparse.training.state import TrainState
from jsparse.training.trainer import Trainer


def check_while_starting(job: Job, trainer: Trainer) -> tuple[RoundingError, TrainState | None]:
    """Return the first process's rounding errors, and the first state if there was room to load it meanwhile.

    The step is traced here. Its compilation and the hash of the base go on afterwards.
    """
    assert job.source_weights is not None and job.origin is not None
    check_memory(trainer)
    config, weights, stopped = job.record.config, job.source_weights(), threading.Event()
    has_room = fits_with_margin(trainer, {}, plan_memory(trainer).weights)  # The check holds the embeddings again.
    loads = has_room and not hosts.is_distributed() and not config.pruning.prunes

    def go_on(share: float) -> None:
        if stopped.is_set():
            raise CancelledError

    if hosts.is_first() and job.origin.kind == "hub":
        hashing = ThreadPoolExecutor(1, "jsparse-base")
        hashing.submit(job.origin.as_base)  # It keeps its result. An error comes again when the run asks.
        hashing.shutdown(wait=False)
    with ThreadPoolExecutor(2, "jsparse-start") as threads:
        try:
            check = threads.submit(measure, config, trainer, weights, job.source) if hosts.is_first() else None
            state = threads.submit(trainer.init, config.init.seed, job.first_weights(), go_on) if loads else None
            trainer.begin_compiling(trainer.first_steps(0), evaluation=job.evaluates)
            error = RoundingError(0, 0, 0) if check is None else check.result()
            return _of_first_process(error), None if state is None else state.result()
        finally:
            stopped.set()


def _of_first_process(error: RoundingError) -> RoundingError:
    firsts = [hosts.gather(bits)[0] for bits in np.array(error, np.float32).view(np.int32).tolist()]
    return RoundingError(*np.array(firsts, np.int32).view(np.float32).tolist())
