"""Keeping compiled steps between runs."""

import contextlib
import os
from pathlib import Path

import jax

from jsparse.data.downloads import cache_folder
from jsparse.parallel import hosts

MAX_BYTES = 5 * 2**30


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
        folder = cache_folder() / "compiled"
        _trim(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # A start has many short ones.


def _trim(folder: Path) -> None:
    """Remove the programs that were used longest ago. JAX's own limit would list the whole folder for each program."""
    with contextlib.suppress(OSError):  # Another command may be trimming it too.
        files = {path: path.stat() for path in folder.glob("*-cache")}
        excess = sum(status.st_size for status in files.values()) - MAX_BYTES
        for path in sorted(files, key=lambda path: max(files[path].st_atime, files[path].st_mtime)):
            if excess > 0:
                path.unlink()
                excess -= files[path].st_size
