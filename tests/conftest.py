"""Devices, the cache of compiled programs, fixtures and the `gpu` marker for all tests."""

import gc
import hashlib
import os
import platform
import re
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from jsparse.runs.hooks import plot
from jsparse.runs.hooks.plot import save_figure

pytest_plugins = ["tests.commands"]


def _main_checkout() -> Path:
    """Return the repository's first working tree, which a linked one names in its `.git` file."""
    root = Path(__file__).parents[1]
    if (root / ".git").is_file():
        git_folder = (root / (root / ".git").read_text().removeprefix("gitdir:").strip()).resolve()
        if git_folder.match(".git/worktrees/*"):
            return git_folder.parents[2]
    return root


def _processor() -> str:
    """Return a name for this processor's instruction set."""
    details = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else platform.processor()
    features = sorted(set(re.findall(r"^(?:model name|flags|Features)\s*:.*", details, re.MULTILINE))) or details
    return f"{platform.machine()}-{hashlib.sha256(str(features).encode()).hexdigest()[:12]}"


def _share_compiled_programs() -> None:
    """Give all tests and their child processes one cache, which lasts from run to run.

    JAX keys an entry by the program, the flags and its own version, and the folder's name adds the processor. An entry
    that another worker is still writing fails its checksum, and is compiled again with a warning that can be ignored.
    """
    root = Path(os.environ.get("JSPARSE_TEST_CACHE") or _main_checkout() / ".test_cache").absolute()
    settings = {
        "jax_compilation_cache_dir": str(root / f"{jax.__version__}-{_processor()}"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    os.environ.setdefault("PYTHONWARNINGS", "ignore:Error reading persistent compilation cache entry")


# The tests' programs are tiny, so nearly all their time would go to LLVM's optimiser. Subprocesses inherit this.
if not shutil.which("nvidia-smi"):
    flags = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    if jax.__version_info__ < (0, 11):  # These compile sooner still, but XLA aborts on a flag that it lacks.
        flags += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", flags)
    _share_compiled_programs()
    # Each operation would carry its Python stack through lowering, compiling and the cache.
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
    jax.config.update("jax_traceback_in_locations_limit", int(os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"]))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")


def pytest_addoption(parser):
    parser.addoption("--one-slow-case", action="store_true", help="leave out a slow case if its test has another")


def _further_slow_cases(items):
    """Yield the slow cases of each test that has a quick one, and all but the first of a test that has none."""
    running = [item for item in items if not item.get_closest_marker("gpu")]
    covered = {item.function for item in running if not item.get_closest_marker("slow")}
    for item in running:
        if item.get_closest_marker("slow") and not item.get_closest_marker("every_case") and item.function in covered:
            yield item
        covered.add(item.function)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--one-slow-case"):
        for item in _further_slow_cases(items):
            item.add_marker(pytest.mark.skip(reason="a further case of a slow test"))
    if jax.default_backend() != "gpu":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Hide the objects of imports and earlier tests from the collector, which every run and most traces call."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(1_000_000)


@pytest.fixture(scope="session", autouse=True)
def _empty_plots():
    """A run in this process builds its figures, but leaves their files empty, since rendering them is slow."""
    with mock.patch.object(plot, "save_figure", lambda figure, path: path.touch()):
        yield


@pytest.fixture
def plots(monkeypatch):
    """Render the plots after all."""
    monkeypatch.setattr(plot, "save_figure", save_figure)


@pytest.fixture(scope="session")
def _caches(tmp_path_factory):
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(autouse=True)
def _private_cache_and_no_downloads(monkeypatch, _caches):
    monkeypatch.setenv("JSPARSE_CACHE_DIR", tempfile.mkdtemp(dir=_caches))  # `mktemp` would list all the earlier ones.
    monkeypatch.delenv("JSPARSE_DATA_DIR", raising=False)
    monkeypatch.setenv("JSPARSE_OFFLINE", "1")
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")


_OFFLINE = [name for name in ("JSPARSE_OFFLINE", "HF_HUB_OFFLINE") if os.environ.get(name, "0") not in ("", "0")]


@pytest.fixture
def online(monkeypatch):
    """Let a test download from the hub. It is skipped only on request, so a download that breaks fails it."""
    if _OFFLINE:
        pytest.skip(f"{_OFFLINE[0]} is set")
    monkeypatch.delenv("JSPARSE_OFFLINE")


@pytest.fixture(scope="session")
def golden():
    """`golden("csr_linear")` gives the arrays of `golden/csr_linear.npz` by key."""

    def load(name):
        with np.load(Path(__file__).parent / "golden" / f"{name}.npz") as arrays:
            return dict(arrays)

    return load


@pytest.fixture(params=["xla", "triton", pytest.param(None, id="gpu", marks=pytest.mark.gpu)])
def implementation(request):
    """Every back end: Triton is interpreted without a GPU. `-m gpu` runs the same tests on the card's own choice."""
    return request.param


@pytest.fixture
def lower_for_cuda():
    """`lower_for_cuda(f, *args)` gives the program that an H100 would get, as text. It needs no GPU."""

    def lower(function, *args):
        card = jax.sharding.AbstractDevice("NVIDIA H100", None, "gpu")
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card)):
            return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()

    return lower
