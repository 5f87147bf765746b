"""The package as a whole: its imports, its public names and its set-up."""

import ast
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import jsparse
from jsparse.cli.main import VERBS

PACKAGE = Path(jsparse.__file__).parent
PROJECT = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
LAYERS = """__main__ cli bench api runs inference store training tasks io data models layers parallel optim chunks
sparse ops kernels config""".split()  # noqa: SIM905
"""Each may import those after it. The package's other modules come last, and import none of these."""


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down_the_layers():
    def level(part):
        return LAYERS.index(part) if part in LAYERS else len(LAYERS)

    modules = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"]
    assert {module.parts[0] for module in modules if len(module.parts) > 1} == set(LAYERS) - {"__main__", "api"}
    upward = [
        f"{module} imports {name}"
        for module in modules
        for name in imports_of(PACKAGE / module)
        if name.startswith("jsparse.") and level(name.split(".")[1]) < level(module.parts[0].removesuffix(".py"))
    ]
    assert upward == []


def test_every_library_that_the_package_imports_is_a_declared_dependency():
    extras = [each for name, extra in PROJECT["optional-dependencies"].items() if name != "test" for each in extra]
    declared = {canonicalize_name(Requirement(each).name) for each in PROJECT["dependencies"] + extras}
    imported = {name.partition(".")[0] for path in PACKAGE.rglob("*.py") for name in imports_of(path)}
    providers = importlib.metadata.packages_distributions()
    libraries = imported - sys.stdlib_module_names - {"jsparse"}
    assert [name for name in libraries if declared.isdisjoint(map(canonicalize_name, providers[name]))] == []


def test_every_public_name_loads_and_type_checkers_see_the_same_ones():
    loaded = {f"{getattr(jsparse, name).__module__}.{name}" for name in jsparse.__all__}
    assert loaded == {name for name in imports_of(PACKAGE / "__init__.py") if name.startswith("jsparse.")}


def test_only_one_small_file_uses_what_is_private_in_a_library():
    private = re.compile(r"(jax|flax|nnx|optax|orbax|ocp)(\.\w+)*\._[a-z]|jaxlib\b|jax\.(lib|interpreters)\b")
    users = set()
    for folder in ("jsparse", "kernels", "scripts", "examples"):
        for path in (PACKAGE.parent / folder).rglob("*.py"):
            dotted = [ast.unparse(n) for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.Attribute)]
            if any(map(private.match, (*imports_of(path), *dotted))):
                users.add(path)
    assert users <= {PACKAGE / "kernels" / "jax_private.py"}
    assert all(len(path.read_text().splitlines()) < 120 for path in users)


def run_python(code, **variables):
    environment = os.environ | variables
    return subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, env=environment, text=True)


def test_no_help_needs_jax():
    code = """
import contextlib, sys
from jsparse.cli.main import VERBS
from jsparse.cli.main import main
main(["--help"])
for verb in VERBS:
    with contextlib.suppress(SystemExit):
        main([*verb.split(), "--help"])
    assert "jax" not in sys.modules, verb
"""
    shown = run_python(code)
    assert [verb for verb in VERBS if f"usage: jsparse {verb} " not in shown] == []


def test_importing_the_public_names_touches_no_device_and_changes_no_global_setting():
    code = """
import logging, os, signal, sys, threading
import flax.nnx, jax, numpy, optax, scipy.io, scipy.sparse

def settings():
    hooks = sys.excepthook, sys.unraisablehook, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    logs = logging.root.level, list(logging.root.handlers), logging.getLogger("absl").level
    ours = {"environ": dict(os.environ), "hooks": hooks, "logs": logs, "threads": threading.active_count()}
    return jax.config.values | ours | {"numpy": (numpy.geterr(), numpy.get_printoptions())}

before = settings()
from jsparse import *
after = settings()
print([name for name in before if before[name] != after[name]])
"""
    # Asking for a device of this platform is an error.
    assert run_python(code, JAX_PLATFORMS="absent") == "[]\n"


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("driver", "cards", "extra"),
    [("580.65", "7.5 10.0", ",cuda"), ("580.65", "9.0 7.0", ",cuda12"), ("570.1", "9.0", ",cuda12"), ("", "", "")],
)
def test_setup_installs_the_cuda_that_the_driver_and_every_card_support(tmp_path, driver, cards, extra):
    answers = f'case "$1" in *driver*) echo {driver};; *) printf "%s\\n" {cards};; esac'
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{answers}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(PACKAGE.parent / name, tmp_path)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert f"'.[test{extra}]'" in subprocess.check_output(["make", "-n", "setup"], cwd=tmp_path, env=path, text=True)


@pytest.mark.slow
def test_no_parser_fails_on_damaged_input_with_more_than_a_refusal():
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), "--cases", "100"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.stdout.startswith("0 findings"), ended.stdout + ended.stderr
