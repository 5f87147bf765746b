import ast
import subprocess
import sys
from pathlib import Path

import jsparse

PACKAGE = Path(jsparse.__file__).parent
LAYERS = [
    "cli",
    "bench",
    "training",
    "data",
    "formats",
    "models",
    "layers",
    "parallel",
    "optim",
    "ops",
    "kernels",
    "layouts",
]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down_the_layers():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for level, layer in enumerate(LAYERS)
        for path in (PACKAGE / layer).rglob("*.py")
        for name in imports_of(path)
        if name.startswith(tuple(f"jsparse.{above}." for above in LAYERS[:level]))
    ]
    assert upward == []


def test_every_public_name_loads_and_type_checkers_see_the_same_ones():
    loaded = {f"{getattr(jsparse, name).__module__}.{name}" for name in jsparse.__all__}
    assert loaded == {name for name in imports_of(PACKAGE / "__init__.py") if name.startswith("jsparse.")}


def test_help_needs_no_jax():
    code = "import sys, jsparse.cli.main as cli; cli.main(['--help']); sys.exit('jax' in sys.modules)"
    assert "bench train" in subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True)
