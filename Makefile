# `make train` and `make test` set up .venv by themselves. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The workers fill the cores, so NumPy's own threads would only wait for each other.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile \
	--no-loadscope-reorder --durations 10
# `make test MARKS=` runs the slow tests too.
MARKS ?= not slow

# CUDA 13 needs driver 580 and compute capability 7.5 on every card. Others get CUDA 12, and no card gets neither.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -oE '^[0-9]+' | head -n 1)
OLD_CARDS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | awk '$$1 + 0 < 7.5')
CUDA := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && [ -z "$(OLD_CARDS)" ] && echo ,cuda || echo ,cuda12))

.PHONY: train test test-slow lint wheel interface setup

train: setup
	$(BIN)/python scripts/train_shakespeare.py $(ARGS)

test: setup
	$(PYTEST) -m '$(MARKS)' $(ARGS)

test-slow: setup
	$(PYTEST) -m slow $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel: setup
	.ci/check_wheel $(BIN)/python

interface: setup
	$(BIN)/python scripts/write_reference.py
	$(BIN)/python -m tests.test_interface

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jsparse needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[test$(CUDA)]'
	@# As pip would, but on all cores and without the packages' own tests. It fails on a file for another Python.
	@$(BIN)/python -m compileall -qq -j 0 -x '/tests/|_test\.py' $(VENV)/lib jsparse || true
	touch $@
