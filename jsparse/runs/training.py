"""Setting a run up for its loop, and concluding it afterwards."""

import contextlib
import signal
import time
from collections.abc import Callable
from pathlib import Path

from jsparse.config.methods import LoRA
from jsparse.config.settings import updated
from jsparse.io.delta import Base
from jsparse.parallel import hosts
from jsparse.printable import Log
from jsparse.runs import overwrite, summary
from jsparse.runs.costs import recording_costs
from jsparse.runs.hooks import export, hooks_for
from jsparse.runs.hooks.divergence import check_finite, check_recovered
from jsparse.runs.hooks.trackers import check_installed
from jsparse.runs.jobs import Job, OwnModel
from jsparse.runs.learning_rate import find_rate
from jsparse.runs.loop import Loop
from jsparse.runs.objective import find_reference, keep_reference
from jsparse.runs.plan import plan
from jsparse.runs.progress import waiting
from jsparse.runs.result import Interrupted, Run
from jsparse.runs.settings import Request
from jsparse.store import folder as run_folder
from jsparse.store.bases import read_base, remember, write_base
from jsparse.store.checkpoints import Checkpoints
from jsparse.store.folder import RunRecord, own_folder_check
from jsparse.store.metrics import Row, read_rows
from jsparse.store.retention import disk_plan
from jsparse.store.saver import Saver, checkpoint_bytes
from jsparse.store.sources import RunSource, finding_base
from jsparse.training.memory import check_memory
from jsparse.training.trial_step import TrialStep


def train(request: Request, own: OwnModel | None, log: Log | None, callback: Callable[[Row], object] | None) -> Run:
    """Train into the request's folder. With several processes all call this, and only the first writes logs."""
    config, out, began = request.config, request.out, time.perf_counter()
    objects = (*request.objects, "model") if own is not None else tuple(request.objects)
    quiet = log is None or not hosts.is_first()
    show: Log = (lambda text: None) if log is None or quiet else log
    check_installed(config.reporting)
    export_to = request.export if hosts.is_first() else None
    if export_to is not None:
        export.check_path(export_to, out, config.init.init_from)
    with contextlib.ExitStack() as stack:
        if hosts.is_first():
            stack.enter_context(run_folder.claimed(out, resume=request.resume or request.overwrite))
        check_folder = own_folder_check(out) if hosts.is_first() else lambda: None
        if request.overwrite:
            request = request._replace(out=stack.enter_context(overwrite.staging(out, config)))
        saved = run_folder.read_record(out) if request.resume and run_folder.is_run(out) else None
        if saved is not None:
            run_folder.check_settings(out, config, objects, saved)
        job, trainer = plan(request, saved, own, show, quiet=quiet)
        job = job._replace(record=job.record._replace(objects=objects))
        check_folder()
        newest = Checkpoints(out).newest(show) if request.resume and hosts.is_first() else None
        # An optax optimizer that is no function of the schedule has a learning rate of its own.
        scheduled = "optimizer" not in request.objects or callable(request.objects["optimizer"])
        start = hosts.gather(newest or 0)[0]
        if start and saved is not None and own is None and isinstance(config.method, LoRA):
            job = _with_base_of_checkpoint(job, out, start, saved)
        loop = Loop(job, trainer, out, check_folder, show, quiet=quiet, start=start, knows_learning_rate=scheduled)
        stack.enter_context(recording_costs(loop, began))
        _prepare(loop, export_to, replaces_a_run=request.overwrite)
        run_loop(loop, callback, export_to)
    hosts.gather(0)
    return Run(out, read_rows(out))


def run_loop(loop: Loop, callback: Callable[[Row], object] | None, export_to: Path | None = None) -> None:
    """Take a prepared run to its end, and then raise what stopped it, or say how it went."""
    with loop.resources:
        loop.resources.callback(loop.saver.close)
        loop.resources.enter_context(loop.signals.listening())
        hooks = hooks_for(loop, callback, export_to)
        hosts.gather(0)  # No process may save before the first has cleared the folder.
        try:
            loop.run(hooks)
        except KeyboardInterrupt:  # A second Ctrl-C does not wait for a checkpoint.
            raise Interrupted(signal.SIGINT, None) from None
        except BaseException:
            if not hosts.is_distributed():  # Else the save may be waiting for a process that has died.
                loop.saver.wait()
            raise
        check_finite(loop)
        best = _hand_back_best(loop)
        check_recovered(loop)
    if loop.error is not None:
        raise loop.error
    if not loop.finished:
        raise Interrupted(loop.signals.signal or signal.SIGTERM, loop.step)
    if hosts.is_first():
        for line in summary.ending(read_rows(loop.out), loop.trainer.steps, loop.step, best):
            loop.log(line)


def _prepare(loop: Loop, export_to: Path | None, *, replaces_a_run: bool) -> None:
    """Make the loop and its folder ready. The folder changes last, so a run that cannot start loses nothing."""
    if export_to is not None:
        export.check_model(loop, export_to)
    _announce(loop)
    with finding_base(None if loop.start else loop.job.origin) as base:
        _load_and_compile(loop)
    if not hosts.is_first():
        return
    if export_to is not None and not loop.finished:
        export.check_bases(export_to, _stored_base(loop) if loop.start else base.result())
    if replaces_a_run:
        loop.check_folder()
        overwrite.remove_run(loop.out, base.result())
    loop.checkpoints.clear_after(loop.start)
    run_folder.write_record(loop.out, loop.job.record, loop.job.tokenizer)
    if not loop.start:
        write_base(loop.out, base.result())
        keep_reference(loop)
    if loop.saver.in_base:
        _keep_base(loop)


def _with_base_of_checkpoint(job: Job, out: Path, step: int, saved: RunRecord) -> Job:
    """Return the job of a LoRA run that resumes, with the weights that its checkpoint of `step` leaves to its base."""
    given = run_folder.with_absolute_paths(job.record.config).init.base
    run = RunSource(str(out.resolve()), step, None if given == saved.config.init.base else given)
    return job._replace(in_base=run.in_base(), origin=run)


def _keep_base(loop: Loop) -> None:
    """Note where the base that the checkpoints need is now, so that it is found and no export replaces it."""
    resumed = loop.job.origin if loop.start else None
    base = read_base(loop.out) if resumed is None else resumed.tuned_from()
    assert base is not None
    write_base(loop.out, base)
    remember(base)


def _stored_base(loop: Loop) -> Base | None:
    """Return a resumed run's base, where it is now. One that holds all its weights does without a damaged record."""
    with contextlib.suppress(ValueError):
        return read_base(loop.out) if loop.job.origin is None else loop.job.origin.tuned_from()
    return None


def _announce(loop: Loop) -> None:
    """Say what the run will do and take, and refuse it if the devices or the disk are too small."""
    steps = loop.trainer.steps
    loop.log(summary.headline(loop.job, loop.trainer))
    for note in loop.trainer.method.notes(steps):
        loop.log(f"note: {note}")
    if loop.start and not loop.curve.covers(loop.start):
        lost = f"{run_folder.METRICS} has lost its rows up to step {loop.start:,}"
        loop.log(f"warning: {lost}, so those checkpoints all stay")
    loop.log(check_memory(loop.trainer))
    if hosts.is_first() and not loop.finished:
        size, validates = checkpoint_bytes(loop.trainer, loop.job.in_base), loop.job.validation is not None
        for line in disk_plan(loop.out, size, loop.config.reporting, range(loop.start, steps + 1), validates=validates):
            loop.log(line)


def _load_and_compile(loop: Loop) -> None:
    """Give the loop its first state, which loads while the step compiles."""
    job, trainer, start = loop.job, loop.trainer, loop.start
    weights = None if start or job.loaded else job.first_weights()
    if loop.finished:
        loop.log(f"{loop.out} has finished all its steps" if start == trainer.steps else f"{loop.out} has finished")
    else:
        loop.log(f"Resuming after step {start:,}; compiling" if start else "Compiling")
    steps = range(0) if loop.finished else trainer.first_steps(start)
    with waiting("Tracing", quiet=loop.quiet) as show:
        trainer.begin_compiling(steps, evaluation=job.evaluates and not loop.finished)
        show("Loading")
        loop.saver = Saver(trainer, loop.checkpoints, job.in_base)
        if start:
            restore(loop, start)
        elif job.loaded:
            loop.state = job.loaded.pop()
        else:
            seed = loop.config.init.seed
            loop.state = trainer.init(seed, weights, lambda share: show("Loading", completed=99 * share, total=100))
        find_reference(loop, show)
        trial = None if job.rate_search is None else TrialStep(trainer, loop.state)
        show("Compiling")
        trainer.compile(steps)
    if trial is not None and job.rate_search is not None:
        loop.state, found = find_rate(trainer, trial, loop.state, job.rate_search)
        loop.log(f"`learning_rate` is {found:g} of each matrix's size, as found from a trial step on this model")
        loop.job = job.with_config(updated(loop.config, {"learning_rate": found}))


def restore(loop: Loop, step: int) -> None:
    """Give the loop the state and the history of the checkpoint of `step`."""
    arrays = loop.history.arrays()
    try:
        loop.state, stored = loop.saver.restore(step, arrays)
    except ValueError:
        if not loop.config.dataset.allow_changed_data:
            raise
        # Other data makes another number of steps, and the plot of active chunks then begins anew.
        others = {name: array for name, array in arrays.items() if name != "history.activity"}
        loop.state, stored = loop.saver.restore(step, others)
    loop.history.restore(arrays | stored)


def _hand_back_best(loop: Loop) -> int:
    """Return the step that the run stands for, and give its weights to the caller's own model, if there is one."""
    best = loop.curve.best_of(loop.checkpoints.steps()) if loop.finished else None
    best = hosts.gather(best or loop.step)[0]
    if loop.job.receive is not None:
        if best != loop.step:
            del loop.state  # The device need not hold two states.
            restore(loop, best)
        loop.job.receive(loop.state.params)
    return best
