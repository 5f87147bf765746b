"""Where the commands keep compiled programs."""

import jax
import pytest

from jsparse.cli.compile_cache import keep_compiled_steps
from jsparse.parallel import hosts


@pytest.fixture
def changes(monkeypatch, tmp_path):
    """The settings of JAX that a command would change."""

    def changes(backend, *, several=False, own_folder=False):
        changed = {}
        with monkeypatch.context() as patch:
            patch.setenv("JSPARSE_CACHE_DIR", str(tmp_path))
            patch.setenv("JAX_COMPILATION_CACHE_DIR", "theirs")
            if not own_folder:
                patch.delenv("JAX_COMPILATION_CACHE_DIR")
            patch.setattr(jax, "default_backend", lambda: backend)
            patch.setattr(hosts, "is_distributed", lambda: several)
            patch.setattr(jax.config, "update", changed.__setitem__)
            keep_compiled_steps()
        return changed

    return changes


def test_one_process_keeps_a_cards_programs_but_not_a_cpus(changes, tmp_path):
    assert changes("gpu") == {"jax_compilation_cache_dir": str(tmp_path / "compiled")}
    assert changes("cpu") == {}


def test_the_users_own_folder_is_respected(changes):
    assert changes("gpu", own_folder=True) == changes("gpu", several=True, own_folder=True) == {}


def test_no_process_of_a_job_loads_a_program_that_the_others_must_compile(changes):
    assert changes("gpu", several=True) == {}
    assert changes("cpu", several=True, own_folder=True) == {"jax_enable_compilation_cache": False}
