"""The train step, compiled for a mesh."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from jsparse.chunks.gradient import chunk_layout
from jsparse.chunks.selection import DENSE_FROM, check_policy
from jsparse.config.model import GPTConfig
from jsparse.config.training import Execution, Optimizer, Sparsity
from jsparse.data.batches import Batch, Examples, in_order
from jsparse.kernels import dispatch
from jsparse.models.gpt import GPT
from jsparse.optim.schedules import warmup_cosine
from jsparse.parallel.axis import SINGLE, Axis
from jsparse.parallel.layers import model_splits
from jsparse.parallel.mesh import DATA, MODEL, AnyMesh, find_devices, make_mesh, on_each_device
from jsparse.training.fit import check_fit
from jsparse.training.gradients import Objective
from jsparse.training.initial_state import InitialState
from jsparse.training.placement import Placement
from jsparse.training.plan import SparsePlan
from jsparse.training.state import TrainState, Weights, storage_of
from jsparse.training.step import Metrics, Step

# Floating-point operations under which an H100 ends a step about as soon as the host has passed it its arrays.
_SMALL_STEP = 2e12

RESELECT = "reselect"
Program = int | str | None
"""`RESELECT`, or a step by the capacity of its pool."""


class Trainer:
    """Checks the settings against each other, then makes states, takes steps and measures held-out loss.

    Without `mesh` it takes the devices that `execution` asks for, and uses `shard_map` only if there are several. A
    given mesh always goes through `shard_map`; an abstract one can be lowered for, and not run.

    `length` is the tokens in a row, if fewer than the model's context. `adapt` adds parameters to the model, which
    train in place of its matrices.
    """

    def __init__(
        self,
        model: GPTConfig,
        sparsity: Sparsity,
        optimizer: Optimizer,
        execution: Execution,
        *,
        batch_size: int,
        steps: int,
        length: int | None = None,
        mesh: AnyMesh | None = None,
        adapt: Callable[[GPT, nnx.Rngs], None] | None = None,
    ) -> None:
        self.config, self.execution, self.batch_size = model, execution, batch_size
        self.length, self.optimizer = length or model.block_size, optimizer
        self.mesh = mesh or make_mesh(
            find_devices(execution.device),
            shards=execution.tensor_parallel,
            replicas=execution.data_parallel,
            batch_size=batch_size,
            micro_batches=execution.grad_accum,
        )
        sparse = sparsity.active_fraction < DENSE_FROM
        check_fit(model, sparsity.chunk_size if sparse else None, self.mesh.shape[MODEL])
        self._mapped = mesh is not None or self.mesh.size > 1
        data, shards = (Axis(name, self.mesh.shape[name]) if self._mapped else SINGLE for name in (DATA, MODEL))

        def build(config: GPTConfig, key: Any) -> GPT:
            rngs, dtype = nnx.Rngs(key), None if execution.dtype == "auto" else execution.dtype
            built = GPT(config, dtype=dtype, axis=shards, implementation=execution.backend, rngs=rngs)
            if adapt is not None:
                adapt(built, rngs)
            return built

        with self.target():
            abstract = nnx.eval_shape(lambda: build(model, 0))
        splits = model_splits(abstract)
        check_policy(sparsity.policy)
        self.plan = (
            SparsePlan(chunk_layout(abstract, sparsity.chunk_size), sparsity, splits, shards) if sparse else None
        )
        compact = self.plan is not None and self.plan.compact
        storage = storage_of(abstract, compact=compact, adapted=bool(adapt), train_embeddings=sparsity.train_embeddings)
        self.objective = Objective(abstract, data, execution, sparsity.sparse_dx, storage.frozen)
        self.rule = Step(self.objective, self.plan, splits, optimizer)
        self.placement = Placement(abstract, storage, splits, self.plan, self.mesh)
        work = 6 * sum(leaf.size for leaf in self.placement.shapes.values()) * batch_size * self.length
        small = self.platform != "cpu" and work < _SMALL_STEP * self.mesh.size
        self.steps_per_call = execution.steps_per_call or (10 if small else 1)

        self.reschedule(optimizer.learning_rate, steps)
        self._compiled: dict[Program, Any] = {}
        self._loaded: set[Program] = set()
        self._counts: dict[int, jax.Array] = {}
        self._first = InitialState(model, build, self.rule, self.placement)
        self._total_loss = self.jit(self.objective.total_loss, (self.placement.specs().params, P(DATA)), P())

    def reschedule(self, peak: float, steps: int, *, warmup_ratio: float | None = None) -> None:
        """Set the learning rate and the run's length. This compiles nothing."""
        rise = self.optimizer.warmup_ratio if warmup_ratio is None else warmup_ratio
        shape = {"warmup_ratio": rise, "min_ratio": self.optimizer.lr_min_ratio}
        self.steps, self.schedule = steps, warmup_cosine(peak=peak, steps=steps, **shape)
        if isinstance(self.mesh, Mesh):
            self.schedule = jax.device_put(self.schedule, self.placement.shardings(P()))

    def init(self, seed: int, weights: Mapping[str, Any] | None = None) -> TrainState:
        """The state before the first step, created in place on the mesh. `weights` replace the random ones."""
        with self.target():
            return self._first.create(seed, weights or {})

    def place(self, weights: Mapping[str, Any]) -> Weights:
        """`weights` on the mesh in their own types, for `evaluate`. The host holds one at a time."""
        return self.placement.send(weights, None)

    def calls(self, start: int, stop: int) -> Iterator[range]:
        """These steps in groups of up to `steps_per_call` that share one executable and one held selection."""

        def kind(index: int) -> tuple[int | None, int]:
            return self.capacity(index), self.plan.selected_at(index) if self.plan and self.plan.holds else 0

        for _, alike in itertools.groupby(range(start, stop), kind):
            while group := list(itertools.islice(alike, self.steps_per_call)):
                yield range(group[0], group[-1] + 1)

    def stack(self, batches: Sequence[Batch]) -> Batch:
        """Send this process's `rows` of one call's batches to its devices."""
        padded = [*batches, *[batches[-1]] * (self.steps_per_call - len(batches))]
        return self._place(jax.tree.map(lambda *parts: np.stack(parts), *padded), P(None, DATA))

    def take_steps(self, state: TrainState, batches: Batch, indices: range) -> tuple[TrainState, Metrics]:
        """Take one of `calls`, which must begin at `state.step`, on its `stack`. `state` is donated."""
        if RESELECT in self.programs(indices.start):
            state = self._run(RESELECT, state, batches)
        return self._run(self.capacity(indices.start), state, batches, self._count(len(indices)), self.schedule)

    def programs(self, index: int) -> list[Program]:
        """What step number `index` runs."""
        return [RESELECT, self.capacity(index)] if self.plan and self.plan.reselects(index) else [self.capacity(index)]

    def compiled(self, index: int) -> Any:
        """The executable of step number `index`."""
        return self.compile([index])[self.capacity(index)]

    def compile(self, indices: Iterable[int], *, evaluation: bool = False) -> dict[Program, Any]:
        """The executables of these steps. Those that are missing are compiled side by side.

        With `evaluation`, so is what `evaluate` needs for a state's weights.
        """
        needed = dict.fromkeys(program for index in indices for program in self.programs(index))
        with ThreadPoolExecutor() as threads:
            jobs = {p: threads.submit(self.lower(p).compile) for p in needed if p not in self._compiled}
            if evaluation:
                self._lower_evaluation().compile()
        self._compiled |= {program: job.result() for program, job in jobs.items()}
        return {program: self._compiled[program] for program in needed}

    def lower(self, program: Program) -> jax.stages.Lowered:
        """`program`, lowered without allocating anything."""
        specs = self.placement.specs()
        tokens: Any = jax.ShapeDtypeStruct((self.steps_per_call, self.batch_size, self.length), jnp.int32)
        arguments: list[Any] = [self.abstract_state, Batch(tokens, tokens)]
        if isinstance(program, str):
            function = self.jit(self.rule.reselect, (specs, P(None, DATA)), specs, donate=(0,))
        else:
            several = functools.partial(self.rule.several, capacity=program)
            function = self.jit(several, (specs, P(None, DATA), P(), P()), (specs, P()), donate=(0,))
            arguments += [np.int32(1), self.schedule]
        with self.target():
            return function.trace(*arguments).lower(lowering_platforms=self._lowering_platforms())

    def capacity(self, index: int) -> int | None:
        return None if self.plan is None else self.plan.capacity(index)

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        return jax.eval_shape(self.placement.to_sharded, self.abstract_whole_state)

    @functools.cached_property
    def abstract_whole_state(self) -> TrainState:
        """The shapes of the form that is the same on every mesh."""
        return jax.eval_shape(self._first.whole)

    @functools.cached_property
    def rows(self) -> slice:
        """The rows of a batch that this process's devices take."""
        mine = self.placement.shardings(P(DATA)).addressable_devices_indices_map((self.batch_size,)).values()
        bounds = [index.indices(self.batch_size) for (index,) in mine]
        return slice(min(start for start, *_ in bounds), max(stop for _, stop, _ in bounds))

    def evaluate(self, weights: Weights, examples: Examples) -> float:
        """The mean loss over every target of `examples`, without dropout. `weights` are a state's, or from `place`."""
        batches = (self._place(batch, P(DATA)) for batch in in_order(examples, self.batch_size, self.rows))
        with self.target():
            sums = [_alone(self._total_loss, weights, first) for first in itertools.islice(batches, 1)]
            sums += [self._total_loss(weights, batch) for batch in batches]
        loss, targets = np.array(jax.device_get(sums), np.float64).reshape(-1, 2).sum(axis=0)
        if not targets:
            raise ValueError("the held-out data has no target to score; give it at least two tokens")
        return float(loss / targets)

    def jit(self, function: Callable, in_specs: tuple, out_specs: Any, *, donate: tuple[int, ...] = ()) -> Any:
        """Compile `function`, which is written for one device of the mesh."""
        if self._mapped:
            # The Pallas interpreter cannot run under the check; `Axis` keeps the gradients right without it.
            checked = self.execution.implementation != "triton" or self.platform == "gpu"
            function = on_each_device(
                function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=checked
            )
        return jax.jit(
            function,
            in_shardings=self.placement.shardings(in_specs),
            out_shardings=self.placement.shardings(out_specs),
            donate_argnums=donate,
            compiler_options=dispatch.compiler_options(self.platform),
        )

    @property
    def platform(self) -> str:
        return self.mesh.abstract_mesh.abstract_device.platform  # type: ignore[union-attr]

    @property
    def device_kind(self) -> str:
        return self.mesh.abstract_mesh.abstract_device.device_kind  # type: ignore[union-attr]

    def _run(self, program: Program, *arguments: Any) -> Any:
        if program in self._loaded:
            return self._compiled[program](*arguments)
        if program not in self._compiled:
            self._compiled[program] = self.lower(program).compile()
        self._loaded.add(program)
        return _alone(self._compiled[program], *arguments)

    def _lower_evaluation(self) -> jax.stages.Lowered:
        weights = self.placement.placed(self.abstract_state, self.placement.specs()).weights
        shape, sharding = (self.batch_size, self.length), self.placement.shardings(P(DATA))
        tokens: Any = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=sharding)
        with self.target():
            return self._total_loss.lower(weights, Batch(tokens, tokens))

    def _count(self, steps: int) -> jax.Array:
        if steps not in self._counts:
            sharding = self.placement.shardings(P())
            self._counts[steps] = jax.make_array_from_callback((), sharding, lambda _: np.int32(steps))
        return self._counts[steps]

    def _place(self, batch: Batch, spec: P) -> Batch:
        shape = (*batch.inputs.shape[:-2], self.batch_size, batch.inputs.shape[-1])
        sharding = self.placement.shardings(spec)
        return jax.tree.map(lambda part: jax.make_array_from_process_local_data(sharding, part, shape), batch)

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


def _alone(program: Callable, *arguments: Any) -> Any:
    """Call `program` with no transfer to the device under way, as its first call needs. No argument may be on the host.

    cuDNN loads its graphs by capturing XLA's compute stream. A transfer that waits for that stream is drawn into the
    capture, which then fails with "capturing stream has unjoined work".
    """
    return jax.block_until_ready(program(*jax.block_until_ready(arguments)))
