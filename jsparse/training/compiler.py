"""Compiles functions of one device for a mesh, in threads, and calls them."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from jsparse.config.training import Execution
from jsparse.kernels import dispatch
from jsparse.ops.precision import in_full_precision
from jsparse.parallel.mesh import DATA, AnyMesh, on_each_device, platform_of, shardings_on


class Compiler:
    """With `mapped`, functions run under `shard_map`. `autotuned` lets XLA time its kernels.

    `strict` makes XLA round wherever the function does. It otherwise skips a cast that it can fuse away.
    `loops` says that each block has loops over tiles of a long row.
    """

    def __init__(
        self, mesh: AnyMesh, execution: Execution, *, mapped: bool, autotuned: bool, strict: bool, loops: bool
    ) -> None:
        self.strict, self.loops = strict, loops
        self.mesh, self.execution, self.mapped, self.autotuned = mesh, execution, mapped, autotuned
        self.executables: dict[Hashable, Future[Any]] = {}
        self.loaded: set[Hashable] = set()
        """The keys of the executables that have run."""

    def jit(self, function: Callable[..., Any], in_specs: Any, out_specs: Any, **options: Any) -> Any:
        """`options` are those of `jax.jit`."""
        platform = platform_of(self.mesh)
        if self.execution.dtype == "float32":
            function = in_full_precision(function)
        if self.mapped:
            # The Pallas interpreter cannot run under the check; `Axis` keeps the gradients right without it.
            checked = self.execution.implementation != "triton" or platform == "gpu"
            function = on_each_device(
                function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=checked
            )
        flags = dispatch.compiler_options(platform, tuned=self.autotuned)
        gathers = self.execution.shard_weights and self.mesh.shape[DATA] > 1
        if platform == "gpu" and (gathers or self.execution.offloads):  # The weights then arrive during matmuls.
            flags = flags | {"xla_gpu_enable_latency_hiding_scheduler": True}
        if platform == "gpu" and self.execution.offloads:  # A CUDA graph would run copies and matmuls in turn.
            flags = flags | {"xla_gpu_enable_command_buffer": ""}
        if platform == "gpu" and self.loops:  # That pass would make the results of all blocks' loops at the start.
            flags = flags | {"xla_disable_hlo_passes": "copy_fusion"}
        if self.strict:
            flags = flags | {"xla_allow_excess_precision": False}
        inputs, outputs = shardings_on(self.mesh, (in_specs, out_specs))
        return jax.jit(function, in_shardings=inputs, out_shardings=outputs, compiler_options=flags, **options)

    def start(self, key: Hashable, lower: Callable[[], jax.stages.Lowered]) -> Future[Any]:
        """Unless `key` is known, call `lower` now and compile its result in a thread."""
        if key not in self.executables:
            thread = ThreadPoolExecutor(1, "jsparse-compile")
            self.executables[key] = thread.submit(lower().compile)
            thread.shutdown(wait=False)
        return self.executables[key]

    def run(self, key: Hashable, *arguments: Any) -> Any:
        executable = self.executables[key].result()
        if key in self.loaded:
            return executable(*arguments)
        self.loaded.add(key)
        return call_alone(executable, *arguments)


def call_alone(program: Callable[..., Any], *arguments: Any) -> Any:
    """Call `program` with no transfer to the device under way, as its first call needs. No argument may be on the host.

    cuDNN loads its graphs by capturing XLA's compute stream. A transfer that waits for that stream is drawn into the
    capture, which then fails with "capturing stream has unjoined work".
    """
    return jax.block_until_ready(program(*jax.block_until_ready(arguments)))
