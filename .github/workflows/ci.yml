name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        # Python 3.11 gets the oldest JAX that is allowed, and 3.12 the newest.
        python: ["3.11", "3.12"]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - uses: actions/cache@v4
        with:
          # Compiled programs are keyed by their content, so those of any earlier run are safe. A new pyproject.toml
          # starts afresh, which keeps the cache from growing for ever.
          path: |
            .test_cache
            .mypy_cache
          key: checks-${{ matrix.python }}-${{ hashFiles('pyproject.toml') }}-${{ github.run_id }}
          restore-keys: checks-${{ matrix.python }}-${{ hashFiles('pyproject.toml') }}-
      - run: .ci/run
