"""The train step, compiled for a mesh."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jsparse.config.methods import MethodConfig
from jsparse.config.training import Execution, Optimizer
from jsparse.layers.spec import LayerSpec
from jsparse.optim.factory import CustomOptimizer, OptimizerFactory
from jsparse.optim.schedules import warmup_cosine
from jsparse.parallel.axis import SINGLE, Axis
from jsparse.parallel.mesh import DATA, MODEL, AnyMesh, find_devices, make_mesh, platform_of, targeting
from jsparse.tasks.task import Task
from jsparse.training.compiler import Compiler, call_alone
from jsparse.training.host_memory import plan_host
from jsparse.training.initial_state import InitialState
from jsparse.training.layer_choice import choose_format, why_not_fsdp, why_not_offloaded, why_not_quantized
from jsparse.training.methods.choice import method_class, with_policy
from jsparse.training.model_info import ModelInfo
from jsparse.training.objective import Objective
from jsparse.training.placement import Placement
from jsparse.training.state import TrainState, Weights
from jsparse.training.step import Metrics, Step

# Under this many floating-point operations, an H100 ends a step about as soon as the host has passed it its arrays.
_SMALL_STEP = 2e12
# This many take some minutes. Autotuning takes seconds, and saves about 1% of a step.
_SHORT_RUN = 1e17
# A scan saves a block a third of a second at the start. On an H200 it costs it a quarter of a millisecond in a step of
# these few tokens or fewer, and more in proportion in a larger one.
_FEW_TOKENS, _SCANNED_TOKENS = 2**13, 2**23
_LEAST_FOLDED = 7

_EVALUATION = "evaluation"
MOVE = "move"
Program = int | str | None
"""`MOVE`, or a step by its variant."""


class Trainer:
    """Builds a task's model for a method and a mesh. It then makes states, takes steps and measures held-out loss.

    Without `mesh` it takes the devices that `execution` asks for, and uses `shard_map` only if there are several. A
    given mesh always goes through `shard_map`; an abstract one can be lowered for, and not run.

    `custom_optimizer` and `policy` take the place of those that the settings name. With `quick_start`, a run of few
    `steps` is compiled without XLA's autotuning, and holds the blocks of a deep model in `Stacks` if it can.
    """

    def __init__(
        self,
        task: Task,
        config: MethodConfig,
        optimizer: Optimizer,
        execution: Execution,
        *,
        batch_size: int,
        steps: int,
        mesh: AnyMesh | None = None,
        custom_optimizer: CustomOptimizer | None = None,
        policy: Any = None,
        quick_start: bool = False,
    ) -> None:
        self.task, self.execution, self.batch_size, self.optimizer = task, execution, batch_size, optimizer
        self.mesh = mesh or make_mesh(
            find_devices(execution.device),
            shards=execution.tensor_parallel,
            replicas=execution.replicas,
            batch_size=batch_size,
            micro_batches=execution.grad_accum,
        )
        task.check_shards(self.mesh.shape[MODEL])
        if custom_optimizer is not None and self.mesh.shape[MODEL] > 1:
            raise ValueError("an optax `optimizer` would see only a shard's piece; leave out `tensor_parallel`")
        config = config if policy is None else with_policy(config, policy)
        self._why_not_offloaded = why_not_offloaded(task, config, execution, self.mesh, custom_optimizer is not None)
        if execution.offloads and self._why_not_offloaded:
            raise ValueError(f"`offload` {self._why_not_offloaded}")
        mapped = (mesh is not None or self.mesh.size > 1 or execution.shard_weights) and not execution.offloads
        data = Axis(DATA, self.mesh.shape[DATA]) if mapped else SINGLE
        sharded = task.shardable and mapped and (isinstance(mesh, Mesh) or self.mesh.shape[MODEL] > 1)
        shards = Axis(MODEL, self.mesh.shape[MODEL]) if sharded else SINGLE

        method = method_class(config, task)
        with self.target():
            weight_format = choose_format(task, config, execution, self.mesh)
        layers = LayerSpec(weight_format, shards=shards, replicas=data if execution.shard_weights else SINGLE)
        whole = shards is SINGLE and not execution.shard_weights and custom_optimizer is None
        tokens = batch_size * task.tokens_in_row / self.mesh.size
        short = quick_start and steps * max(tokens, _FEW_TOKENS) <= _SCANNED_TOKENS
        if execution.offloads or (short and whole and method.takes_stacks and task.stacks.folded >= _LEAST_FOLDED):
            layers = dataclasses.replace(layers, stacks=task.stacks)
        self.layers = method.adapt_layers(config, layers)
        model = self._build(self.layers)
        roles = task.roles(model)
        if config.freezes_matrices and execution.rests_in_float32 and not task.user_built:
            roles = roles._replace(frozen_dtype=np.dtype(np.float32))
        self.model_info = ModelInfo(model, roles, self.layers)
        self.objective = Objective(task, self.model_info, data, execution)
        factory = OptimizerFactory(
            optimizer, custom_optimizer, roles.compute_dtype, execution.backend, layers.stacks.holds
        )
        self.method = method(config, self.objective, factory)
        obstacle = why_not_fsdp(self.method, data.size) if execution.shard_weights else None
        if obstacle:
            raise ValueError(f"`shard_weights` {obstacle}; leave it out")

        self.step = Step(self.method, optimizer.grad_clip)
        storage, offload = self.method.storage, self.method.offload
        self.placement = Placement(self.mesh, self.model_info, storage, self.method.state_splits, offload)
        self.quantized = self.method.quantized_weights(self.placement)
        self._initial = InitialState(self.method, self.placement, self.quantized)
        self.reschedule(optimizer.learning_rate, steps)

        work = 6 * sum(map(self.model_info.size, self.model_info.shapes)) * tokens
        self.steps_per_call = execution.steps_per_call or (10 if self.platform != "cpu" and work < _SMALL_STEP else 1)
        # Unless it is timed, cuBLAS takes an int8 kernel that is less than half as fast as its best.
        autotuned = not quick_start or steps * max(work, _SMALL_STEP) > _SHORT_RUN or weight_format.precision == "int8"
        with self.target():
            needs = {"strict": task.strict_rounding, "loops": task.loops_over_long_rows(model, execution)}
        self.compiler = Compiler(self.mesh, execution, mapped=mapped, autotuned=autotuned, **needs)
        if execution.offloads:
            with self.target():
                waiting = task.activation_bytes(model, batch_size // execution.grad_accum, execution, 1)[1]
            self.quantized.mapped = plan_host(self, waiting, 1).mapped > 0
        self._counts: dict[int, jax.Array] = {}

    @property
    def may_shard(self) -> bool:
        """Whether `shard_weights` would save memory."""
        replicas = self.mesh.shape[DATA]
        if replicas == 1 or self.execution.shard_weights or why_not_fsdp(self.method, replicas):
            return False
        must_quantize = self.execution.resting_precision == "fp8" or self.execution.precision == "int8"
        return not (must_quantize and why_not_quantized(self.task, self.method.config, self.mesh, fsdp=True))

    @property
    def may_quantize(self) -> bool:
        """Whether `resting_precision` fp8 would save memory."""
        obstacle = why_not_quantized(self.task, self.method.config, self.mesh, fsdp=self.execution.shard_weights)
        return not (self.layers.format.quantized or obstacle)

    @property
    def may_offload(self) -> bool:
        """Whether `offload` would save memory. A CPU has none but the host's."""
        return not (self.execution.offloads or self._why_not_offloaded or self.platform == "cpu")

    @property
    def may_offload_optimizer(self) -> bool:
        """Whether an offloaded run would save more with `offload_optimizer`."""
        return self.execution.offload and not self.execution.offload_optimizer and not self.layers.lora

    @functools.cached_property
    def evaluation_model(self) -> nnx.Module:
        """The abstract model without 8-bit matmuls, which is how an export of it would run."""
        if self.layers.format.precision == "bf16":
            return self.model_info.model
        return self._build(dataclasses.replace(self.layers, format=self.layers.format.widened()))

    def reschedule(self, peak: float, steps: int, *, warmup_ratio: float | None = None) -> None:
        """Set the learning rate and the run's length. This compiles nothing."""
        rise = self.optimizer.warmup_ratio if warmup_ratio is None else warmup_ratio
        shape = {"warmup_ratio": rise, "min_ratio": self.optimizer.lr_min_ratio}
        self.steps, self.schedule = steps, warmup_cosine(peak=peak, steps=steps, **shape)
        self.method.reschedule(steps)
        if isinstance(self.mesh, Mesh):
            self.schedule = jax.device_put(self.schedule, self.placement.shardings(P()))

    def init(
        self, seed: int, weights: Mapping[str, Any] | None = None, placed: Callable[[float], None] = lambda share: None
    ) -> TrainState:
        """Create the state before the first step, in place on the mesh. `weights` replace the random ones.

        `placed` hears which share of the parameters is there so far.
        """
        with self.target():
            return self.method.on_host(self._initial.create(seed, weights or {}, placed))

    def place(self, weights: Mapping[str, Any]) -> Weights:
        """Put `weights` on the mesh in their own types, for `evaluate`. The host holds one at a time."""
        placed: Weights = {}
        for name in weights:
            self.placement.put(placed, name, self.placement.send(name, self.placement.read(weights, name)))
        return placed

    def calls(self, start: int, stop: int) -> Iterator[range]:
        """Cut these steps into groups of up to `steps_per_call` that share one executable, with no move among them."""
        first = start
        for index in range(start + 1, stop + 1):
            same = self.programs(index) == [self.method.variant(first)]
            if index == stop or index - first == self.steps_per_call or not same:
                yield range(first, index)
                first = index

    def stack(self, batches: Sequence[Any]) -> Any:
        """Send this process's `rows` of one call's batches to its devices."""
        padded = [*batches, *[batches[-1]] * (self.steps_per_call - len(batches))]
        return self._place(jax.tree.map(lambda *parts: np.stack(parts), *padded), P(None, DATA))

    def take_steps(self, state: TrainState, batches: Any, indices: range) -> tuple[TrainState, Metrics]:
        """Take one of `calls`, which must begin at `state.step`, on its `stack`. `state` is donated."""
        if not self.compiler.loaded.issuperset(self.programs(indices.start)):
            self.compile(indices[:1])
        if MOVE in self.programs(indices.start):
            state = self.method.on_host(self.quantized.move(state, lambda moving: self._run(MOVE, moving, batches)))
        arguments = state._replace(host_copies=None), batches, self._count(len(indices)), self.schedule
        stepped, metrics = self._run(self.method.variant(indices.start), *arguments)
        return stepped._replace(host_copies=state.host_copies), metrics

    def programs(self, index: int) -> list[Program]:
        """List what step number `index` runs."""
        return [MOVE, self.method.variant(index)] if self.method.moves(index) else [self.method.variant(index)]

    def compiled(self, index: int) -> Any:
        """Return the executable of step number `index`."""
        return self.compile([index])[self.method.variant(index)]

    def compile(self, indices: Iterable[int], *, evaluation: bool = False) -> dict[Program, Any]:
        """Return the executables of these steps. Those that are missing are compiled side by side.

        With `evaluation`, so is what `evaluate` needs for a state's weights.
        """
        needed = self.begin_compiling(indices, evaluation=evaluation)
        if _EVALUATION in self.compiler.executables:
            self.compiler.executables[_EVALUATION].result()
        return {program: self.compiler.executables[program].result() for program in needed}

    def begin_compiling(self, indices: Iterable[int], *, evaluation: bool = False) -> Collection[Program]:
        """Trace what `compile` would compile, and leave the rest to threads while the caller does something else."""
        needed = dict.fromkeys(program for index in indices for program in self.programs(index))
        for program in needed:
            self.compiler.start(program, functools.partial(self.lower, program))
        if evaluation:
            self.compiler.start(_EVALUATION, self._lower_evaluation)
        return needed

    def first_steps(self, start: int) -> range:
        """Return steps from `start` on that run every program which the rest of the run needs."""
        return range(start, min(self.steps, max(start, self.method.steady_from) + self.method.interval))

    def lower(self, program: Program, batches: Any = None) -> jax.stages.Lowered:
        """Lower `program` for a `stack` shaped like `batches`, by default the usual one. This allocates nothing."""
        platforms = None if isinstance(self.mesh, Mesh) else ("cuda" if self.platform == "gpu" else self.platform,)
        with self.target():
            return self.trace(program, batches).lower(lowering_platforms=platforms)

    def trace(self, program: Program, batches: Any = None) -> jax.stages.Traced:
        state = self.quantized.moving(self.abstract_state) if program == MOVE else self.abstract_state
        specs = self.placement.specs(state)
        if self.execution.offloads:  # An array's type says in which memory it lies.
            state = self.placement.placed(state, specs)
        arguments: list[Any] = [state, self._usual_stack if batches is None else batches]
        if isinstance(program, str):
            unread = self.method.moves_reset_state  # JAX would leave it out, and so not reuse its memory.
            function = self.compiler.jit(
                self.step.move, (specs, P(None, DATA)), specs, donate_argnums=0, keep_unused=unread
            )
        else:
            scan = functools.partial(self.step.scan, variant=program)
            function = self.compiler.jit(scan, (specs, P(None, DATA), P(), P()), (specs, P()), donate_argnums=0)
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
        """Return the mean loss of the targets of `held_out`, without dropout, for a state's or `place`d weights."""
        return self.measure(weights, held_out)["loss"]

    def measure(self, weights: Weights, held_out: Any) -> dict[str, float]:
        """Return what `evaluate` does as "loss", and the means of the task's metrics under their names."""
        batches = self.task.batches(held_out, self.batch_size, self.rows)
        with self.target():  # Only the sums are kept, so the memory does not grow with the tokens.
            parts = jax.device_get([(sums, count) for _, sums, count in self.scored(weights, batches)])
        targets = sum(int(count) for _, count in parts)
        if not targets:
            raise ValueError("the held-out data has no target to score; give it at least two tokens")
        return self.task.reported({name: sum(float(sums[name]) for sums, _ in parts) / targets for name in parts[0][0]})

    def losses(self, weights: Weights, batch: Any) -> np.ndarray:
        """Return each token's loss in the whole batch, with zeros where there is no target. `batch` has our `rows`."""
        with self.target():
            ((losses, _, _),) = self.scored(weights, [batch])
        return np.asarray(losses)

    def scored(
        self, weights: Weights, batches: Iterable[Any], *, as_trained: bool = False
    ) -> Iterator[tuple[Any, ...]]:
        """Yield `Objective.losses` of each batch, under `target`. `as_trained` keeps the step's 8-bit matmuls."""
        in_eight_bits = as_trained and self.layers.format.precision != "bf16"
        loaded, losses = None, self._trained_losses if in_eight_bits else self._losses
        for batch in (self._place(batch, P(DATA)) for batch in batches):
            is_new, loaded = _shapes(batch) != loaded, _shapes(batch)
            yield call_alone(losses, weights, batch) if is_new else losses(weights, batch)

    @functools.cached_property
    def _trained_losses(self) -> Any:
        return self.compiler.jit(self.objective.losses, (self.placement.weight_specs, P(DATA)), P())

    @functools.cached_property
    def _losses(self) -> Any:
        model_info = dataclasses.replace(self.model_info, model=self.evaluation_model)
        objective = dataclasses.replace(self.objective, model_info=model_info)
        return self.compiler.jit(objective.losses, (self.placement.weight_specs, P(DATA)), P())

    @property
    def platform(self) -> str:
        return platform_of(self.mesh)

    @property
    def device_kind(self) -> str:
        return self.mesh.abstract_mesh.abstract_device.device_kind  # type: ignore[union-attr]

    def target(self) -> AbstractContextManager[Any]:
        return targeting(self.mesh)

    def _build(self, layers: LayerSpec) -> nnx.Module:
        with self.target():
            return nnx.eval_shape(lambda: self.task.build(layers, self.execution))

    def _run(self, program: Program, *arguments: Any) -> Any:
        """Batches of unusually long rows get programs of their own, which are compiled when they first come."""
        batches = arguments[1]
        key = program if _shapes(batches) == _shapes(self._usual_stack) else (program, _shapes(batches))
        self.compiler.start(key, lambda: self.lower(program, batches))
        return self.compiler.run(key, *arguments)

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
        share = self.task.used_share(batch)
        if share < 1:
            rows = parts * math.ceil(rows * share / parts)
            batch = jax.tree.map(lambda part: part.take(range(rows), axis), batch)

        def place(part: np.ndarray) -> jax.Array:
            shape = (*part.shape[:axis], rows, *part.shape[axis + 1 :])
            return jax.make_array_from_process_local_data(sharding, part, shape)

        return jax.tree.map(place, batch)


def _shapes(batch: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(part.shape for part in jax.tree.leaves(batch))
