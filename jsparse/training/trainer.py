"""The train step, compiled for a mesh."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from jsparse.config.training import Execution, Optimizer, Sparsity
from jsparse.kernels import dispatch
from jsparse.layers.lora import add_adapters
from jsparse.ops.precision import in_full_precision
from jsparse.optim.factory import CustomOptimizer, OptimizerFactory
from jsparse.optim.schedules import warmup_cosine
from jsparse.parallel.axis import SINGLE, Axis
from jsparse.parallel.mesh import DATA, MODEL, AnyMesh, find_devices, make_mesh, on_each_device
from jsparse.tasks.task import Task
from jsparse.training.division import divide_layers, why_not_divided
from jsparse.training.initial_state import InitialState
from jsparse.training.methods.choice import make_method, uses_chunks
from jsparse.training.methods.chunk_plan import SparsePlan
from jsparse.training.model_info import ModelInfo
from jsparse.training.objective import Objective
from jsparse.training.placement import Placement
from jsparse.training.precision import add_scales, rests_in_fp8, takes_fp8, why_not_narrow
from jsparse.training.quantized import QuantizedWeights
from jsparse.training.state import TrainState, Weights
from jsparse.training.step import Metrics, Step

# Floating-point operations under which an H100 ends a step about as soon as the host has passed it its arrays.
_SMALL_STEP = 2e12
# Those of some minutes. Timing XLA's kernels takes seconds, and saves about 1% of a step.
_SHORT_RUN = 1e17

_OVERLAP = {"xla_gpu_enable_latency_hiding_scheduler": True}

MOVE = "move"
Program = int | str | None
"""`MOVE`, or a step by its variant."""


class Trainer:
    """Checks the settings against each other, then makes states, takes steps and measures held-out loss.

    Without `mesh` it takes the devices that `execution` asks for, and uses `shard_map` only if there are several. A
    given mesh always goes through `shard_map`; an abstract one can be lowered for, and not run.

    `rule` and `policy` take the place of those that the settings name. With `quick_start`, a run of few `steps` is
    compiled without XLA's autotuning.
    """

    def __init__(
        self,
        task: Task,
        sparsity: Sparsity,
        optimizer: Optimizer,
        execution: Execution,
        *,
        batch_size: int,
        steps: int,
        mesh: AnyMesh | None = None,
        rule: CustomOptimizer | None = None,
        policy: Any = None,
        quick_start: bool = False,
    ) -> None:
        self.task, self.execution, self.batch_size, self.optimizer = task, execution, batch_size, optimizer
        self.mesh = mesh or make_mesh(
            find_devices(execution.device),
            shards=execution.tensor_parallel,
            replicas=execution.data_parallel,
            batch_size=batch_size,
            micro_batches=execution.grad_accum,
        )
        task.check_fit(sparsity.chunk_size if uses_chunks(sparsity) else None, self.mesh.shape[MODEL])
        self._mapped = mesh is not None or self.mesh.size > 1 or execution.shard_weights
        data = Axis(DATA, self.mesh.shape[DATA]) if self._mapped else SINGLE
        sharded = task.shardable and (mesh is not None or self.mesh.shape[MODEL] > 1)
        shards = Axis(MODEL, self.mesh.shape[MODEL]) if sharded else SINGLE

        def build() -> nnx.Module:
            model = task.build(shards, execution)
            if sparsity.lora:
                add_adapters(model, sparsity.lora, shards)
            return model

        with self.target():
            model = nnx.eval_shape(build)
        roles = task.roles(model)
        has_choice = roles.frozen_dtype is not None and (sparsity.lora or sparsity.method == "window")
        if has_choice and execution.rests_in_float32:
            roles = roles._replace(frozen_dtype=np.dtype(np.float32))
        model_info = ModelInfo(model, roles, shards, data if execution.shard_weights else SINGLE)
        obstacle = why_not_divided(sparsity, optimizer, model_info, data.size, own_rule=rule is not None)
        if execution.shard_weights and obstacle:
            raise ValueError(f"`shard_weights` {obstacle}; leave it out")
        if execution.shard_weights:
            divide_layers(model_info)
        if execution.resting_precision == "fp8":
            obstacle = obstacle or why_not_narrow(sparsity, dataclasses.replace(model_info, replicas=data), self.mesh)
        self.may_shard = data.size > 1 and not (execution.shard_weights or obstacle)
        """Whether `shard_weights` would save memory."""
        with self.target():
            fp8 = takes_fp8(execution.precision, model_info)
        obstacle = why_not_narrow(sparsity, model_info, self.mesh)
        if narrow := rests_in_fp8(execution.resting_precision, obstacle, fp8_products=fp8):
            add_scales(model)
        self.may_quantize = not (narrow or obstacle)
        """Whether `resting_precision` fp8 would save memory."""
        self.model_info = model_info = dataclasses.replace(model_info)  # Without what it has cached.
        self.objective = Objective(task, model_info, data, execution, fp8)
        update_rule = OptimizerFactory(optimizer, rule, model_info.roles.compute_dtype, execution.backend)
        self.method = make_method(self.objective, update_rule, sparsity, policy)
        self.step, self.placement = Step(self.method, optimizer.grad_clip), Placement(self.method, self.mesh)
        work = 6 * sum(leaf.size for leaf in model_info.shapes.values()) * batch_size * task.tokens_in_row
        small = self.platform != "cpu" and work < _SMALL_STEP * self.mesh.size
        self.steps_per_call = execution.steps_per_call or (10 if small else 1)
        self.autotuned = not quick_start or steps * max(work / self.mesh.size, _SMALL_STEP) > _SHORT_RUN

        self.reschedule(optimizer.learning_rate, steps)
        self._compiled: dict[Program, Future[Any]] = {}
        self._evaluator: Future[Any] | None = None
        self._loaded: set[Program] = set()
        self._for_long_rows: dict[tuple[Program, Any], Any] = {}
        self._counts: dict[int, jax.Array] = {}
        self.quantized = QuantizedWeights(self.placement)
        self._initial = InitialState(self.placement, self.quantized)
        self._losses = self.jit(self.objective.losses, (self.placement.param_specs, P(DATA)), P())

    @property
    def plan(self) -> SparsePlan | None:
        """The method's, if it trains chunks."""
        return getattr(self.method, "plan", None)

    def reschedule(self, peak: float, steps: int, *, warmup_ratio: float | None = None) -> None:
        """Set the learning rate and the run's length. This compiles nothing."""
        rise = self.optimizer.warmup_ratio if warmup_ratio is None else warmup_ratio
        shape = {"warmup_ratio": rise, "min_ratio": self.optimizer.lr_min_ratio}
        self.steps, self.schedule = steps, warmup_cosine(peak=peak, steps=steps, **shape)
        self.method.reschedule(steps)
        if isinstance(self.mesh, Mesh):
            self.schedule = jax.device_put(self.schedule, self.placement.shardings(P()))

    def init(
        self, seed: int, weights: Mapping[str, Any] | None = None, placed: Callable[[int], None] = lambda count: None
    ) -> TrainState:
        """The state before the first step, created in place on the mesh. `weights` replace the random ones.

        `placed` hears how many parameters are there so far.
        """
        with self.target():
            return self.method.on_host(self._initial.create(seed, weights or {}, placed))

    def place(self, weights: Mapping[str, Any]) -> Weights:
        """`weights` on the mesh in their own types, for `evaluate`. The host holds one at a time."""
        return {name: self.placement.send(name, self.placement.read(weights, name)) for name in weights}

    def calls(self, start: int, stop: int) -> Iterator[range]:
        """These steps in groups of up to `steps_per_call` that share one executable, with no move among them."""
        first = start
        for index in range(start + 1, stop + 1):
            same = self.programs(index) == [self.method.variant(first)]
            if index == stop or index - first == self.steps_per_call or not same:
                yield range(first, first := index)

    def stack(self, batches: Sequence[Any]) -> Any:
        """Send this process's `rows` of one call's batches to its devices."""
        padded = [*batches, *[batches[-1]] * (self.steps_per_call - len(batches))]
        return self._place(jax.tree.map(lambda *parts: np.stack(parts), *padded), P(None, DATA))

    def take_steps(self, state: TrainState, batches: Any, indices: range) -> tuple[TrainState, Metrics]:
        """Take one of `calls`, which must begin at `state.step`, on its `stack`. `state` is donated."""
        if not self._loaded.issuperset(self.programs(indices.start)):
            self.compile(indices[:1])
        if MOVE in self.programs(indices.start):
            state = self.method.on_host(self.quantized.move(state, lambda moving: self._run(MOVE, moving, batches)))
        arguments = state._replace(host_copies=None), batches, self._count(len(indices)), self.schedule
        stepped, metrics = self._run(self.method.variant(indices.start), *arguments)
        return stepped._replace(host_copies=state.host_copies), metrics

    def programs(self, index: int) -> list[Program]:
        """What step number `index` runs."""
        return [MOVE, self.method.variant(index)] if self.method.moves(index) else [self.method.variant(index)]

    def compiled(self, index: int) -> Any:
        """The executable of step number `index`."""
        return self.compile([index])[self.method.variant(index)]

    def compile(self, indices: Iterable[int], *, evaluation: bool = False) -> dict[Program, Any]:
        """The executables of these steps. Those that are missing are compiled side by side.

        With `evaluation`, so is what `evaluate` needs for a state's weights.
        """
        needed = self.begin_compiling(indices, evaluation=evaluation)
        if self._evaluator is not None:
            self._evaluator.result()
        return {program: self._compiled[program].result() for program in needed}

    def begin_compiling(self, indices: Iterable[int], *, evaluation: bool = False) -> Collection[Program]:
        """Trace what `compile` would compile, and leave the rest to threads while the caller does something else."""
        needed = dict.fromkeys(program for index in indices for program in self.programs(index))
        threads = ThreadPoolExecutor(thread_name_prefix="jsparse-compile")
        self._compiled |= {p: threads.submit(self.lower(p).compile) for p in needed if p not in self._compiled}
        if evaluation and self._evaluator is None:
            self._evaluator = threads.submit(self._lower_evaluation().compile)
        threads.shutdown(wait=False)
        return needed

    def first_steps(self, start: int) -> range:
        """Steps from `start` on that run every program which the rest of the run needs."""
        return range(start, min(self.steps, max(start, self.method.steady_from) + self.method.interval))

    def lower(self, program: Program, batches: Any = None) -> jax.stages.Lowered:
        """`program`, lowered without allocating anything, for a `stack` of the task's usual shape or of `batches`'s."""
        with self.target():
            return self.trace(program, batches).lower(lowering_platforms=self._lowering_platforms())

    def trace(self, program: Program, batches: Any = None) -> jax.stages.Traced:
        state = self.quantized.moving(self.abstract_state) if program == MOVE else self.abstract_state
        specs = self.placement.specs(state)
        arguments: list[Any] = [state, self._usual_stack if batches is None else batches]
        if isinstance(program, str):
            unread = self.method.moves_reset_state  # JAX would leave it out, and so not reuse its memory.
            function = self.jit(self.step.move, (specs, P(None, DATA)), specs, donate=(0,), keep_unused=unread)
        else:
            scan = functools.partial(self.step.scan, variant=program)
            function = self.jit(scan, (specs, P(None, DATA), P(), P()), (specs, P()), donate=(0,))
            arguments += [np.int32(1), self.schedule]
        with self.target():
            return function.trace(*arguments)

    @functools.cached_property
    def _usual_stack(self) -> Any:
        shapes = self.task.batch_shapes(self.batch_size)
        return jax.tree.map(lambda x: x.update(shape=(self.steps_per_call, *x.shape)), shapes)

    @property
    def abstract_state(self) -> TrainState:
        return self._initial.shapes

    @functools.cached_property
    def placed_state(self) -> TrainState:
        """The state's shapes with their shardings."""
        return self.placement.placed(self.abstract_state, self.placement.specs(self.abstract_state))

    @property
    def abstract_unsharded_state(self) -> TrainState:
        """The shapes of the form that is the same on every mesh."""
        return self._initial.unsharded_shapes

    @functools.cached_property
    def rows(self) -> slice:
        """The rows of a batch that this process's devices take."""
        mine = self.placement.shardings(P(DATA)).addressable_devices_indices_map((self.batch_size,)).values()
        bounds = [index.indices(self.batch_size) for (index,) in mine]
        return slice(min(start for start, *_ in bounds), max(stop for _, stop, _ in bounds))

    def evaluate(self, weights: Weights, held_out: Any) -> float:
        """The mean loss over every target of `held_out`, without dropout. `weights` are a state's, or from `place`."""
        batches = self.task.batches(held_out, self.batch_size, self.rows)
        with self.target():  # Only the sums are kept, so the memory does not grow with the tokens.
            sums = [(total, count) for _, total, count in self._scored(weights, batches)]
        loss, targets = np.array(jax.device_get(sums), np.float64).reshape(-1, 2).sum(axis=0)
        if not targets:
            raise ValueError("the held-out data has no target to score; give it at least two tokens")
        return float(loss / targets)

    def losses(self, weights: Weights, batch: Any) -> np.ndarray:
        """The loss at every place of the whole batch, with zeros where there is no target. `batch` has our `rows`."""
        with self.target():
            ((losses, _, _),) = self._scored(weights, [batch])
        return np.asarray(losses)

    def _scored(self, weights: Weights, batches: Iterable[Any]) -> Iterator[tuple[jax.Array, ...]]:
        loaded = None
        for batch in (self._place(batch, P(DATA)) for batch in batches):
            is_new, loaded = _shapes(batch) != loaded, _shapes(batch)
            yield _alone(self._losses, weights, batch) if is_new else self._losses(weights, batch)

    def jit(
        self, function: Callable, in_specs: tuple, out_specs: Any, *, donate: tuple[int, ...] = (), **more: Any
    ) -> Any:
        """Compile `function`, which is written for one device of the mesh."""
        if self.execution.dtype == "float32":
            function = in_full_precision(function)
        if self._mapped:
            # The Pallas interpreter cannot run under the check; `Axis` keeps the gradients right without it.
            checked = self.execution.implementation != "triton" or self.platform == "gpu"
            function = on_each_device(
                function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=checked
            )
        gathers = self.platform == "gpu" and self.model_info.replicas.size > 1
        options = dispatch.compiler_options(self.platform, tuned=self.autotuned)
        return jax.jit(
            function,
            in_shardings=self.placement.shardings(in_specs),
            out_shardings=self.placement.shardings(out_specs),
            donate_argnums=donate,
            **more,
            compiler_options=options | (_OVERLAP if gathers else {}),
        )

    @property
    def platform(self) -> str:
        return self.mesh.abstract_mesh.abstract_device.platform  # type: ignore[union-attr]

    @property
    def device_kind(self) -> str:
        return self.mesh.abstract_mesh.abstract_device.device_kind  # type: ignore[union-attr]

    def _run(self, program: Program, *arguments: Any) -> Any:
        if (shapes := _shapes(batches := arguments[1])) != _shapes(self._usual_stack):
            if (program, shapes) not in self._for_long_rows:
                self._for_long_rows[program, shapes] = self.lower(program, batches).compile()
                return _alone(self._for_long_rows[program, shapes], *arguments)
            return self._for_long_rows[program, shapes](*arguments)
        if program in self._loaded:
            return self._compiled[program].result()(*arguments)
        self._loaded.add(program)
        return _alone(self._compiled[program].result(), *arguments)

    def _lower_evaluation(self) -> jax.stages.Lowered:
        batch = self.task.batch_shapes(self.batch_size)
        batch = self.placement.placed(batch, jax.tree.map(lambda _: P(DATA), batch))
        with self.target():
            return self._losses.lower(self.placed_state.weights, batch)

    def _count(self, steps: int) -> jax.Array:
        if steps not in self._counts:
            sharding = self.placement.shardings(P())
            self._counts[steps] = jax.make_array_from_callback((), sharding, lambda _: np.int32(steps))
        return self._counts[steps]

    def _place(self, batch: Any, spec: P) -> Any:
        """The rows are the last axis that `spec` names. Unused ones are dropped, as far as they can be."""
        sharding, axis = self.placement.shardings(spec), len(spec) - 1
        rows, parts = self.batch_size, self.mesh.shape[DATA] * self.execution.grad_accum
        if (share := self.task.used_share(batch)) < 1:
            rows = parts * math.ceil(rows * share / parts)
            batch = jax.tree.map(lambda part: part.take(range(rows), axis), batch)

        def place(part: np.ndarray) -> jax.Array:
            shape = (*part.shape[:axis], rows, *part.shape[axis + 1 :])
            return jax.make_array_from_process_local_data(sharding, part, shape)

        return jax.tree.map(place, batch)

    def _lowering_platforms(self) -> tuple[str, ...] | None:
        return None if isinstance(self.mesh, Mesh) else ({"gpu": "cuda"}.get(self.platform, self.platform),)

    @contextlib.contextmanager
    def target(self) -> Iterator[None]:
        """Makes the mesh's kind of device the one that kernels are chosen for."""
        if isinstance(self.mesh, AbstractMesh):
            with jax.sharding.use_abstract_mesh(self.mesh):
                yield
        else:
            with jax.default_device(self.mesh.local_devices[0]):
                yield


def _shapes(batch: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(part.shape for part in jax.tree.leaves(batch))


def _alone(program: Callable, *arguments: Any) -> Any:
    """Call `program` with no transfer to the device under way, as its first call needs. No argument may be on the host.

    cuDNN loads its graphs by capturing XLA's compute stream. A transfer that waits for that stream is drawn into the
    capture, which then fails with "capturing stream has unjoined work".
    """
    return jax.block_until_ready(program(*jax.block_until_ready(arguments)))
