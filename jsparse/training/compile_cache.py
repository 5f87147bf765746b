"""Keeping compiled steps between runs."""

import os

import jax

from jsparse.data.downloads import cache_folder


def keep_compiled_steps() -> None:
    """Use JAX's persistent cache, in our cache folder unless the user chose one. For commands: it is a global setting.

    CPU programs are left out, since they are tied to the processor that compiled them and the folder may be shared.
    """
    if jax.default_backend() != "cpu" and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
