import threading

import jax
import pytest


@pytest.fixture
def quick_mosaic_interpreter(monkeypatch):
    """JAX's interpreter compiles a kernel anew for each warpgroup of each program in each call. Once is enough."""
    lock, programs = threading.Lock(), {}

    def run(jaxpr, consts, *args):
        def kernel(consts, *args):
            jax.core.eval_jaxpr(jaxpr, consts, *args)

        with lock:
            if jaxpr not in programs:
                programs[jaxpr] = jax.jit(kernel).lower(consts, *args).compile()
        programs[jaxpr](consts, *args)

    monkeypatch.setattr("jax._src.pallas.mosaic.interpret.thread_map._run_jaxpr", run)
