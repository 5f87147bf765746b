"""Keeping compiled steps between runs."""

import os

import jax

from jsparse.data.downloads import cache_folder
from jsparse.parallel import hosts


def keep_compiled_steps() -> None:
    """Use JAX's persistent cache, in our cache folder unless the user chose one. For commands: it is a global setting.

    CPU programs are left out, since they are tied to the processor that compiled them and the folder may be shared.
    So are jobs of several processes: only the first writes, and it must not load what the others compile.
    """
    on_cpu = jax.default_backend() == "cpu"
    if on_cpu and hosts.is_distributed():
        # Even in a shared folder only the first finds its programs, and JAX 0.12 hangs.
        jax.config.update("jax_enable_compilation_cache", False)
    elif not (on_cpu or hosts.is_distributed() or "JAX_COMPILATION_CACHE_DIR" in os.environ):
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # A start has many short ones.
