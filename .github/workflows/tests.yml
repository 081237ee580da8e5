# The default suite on three systems. Only Linux has been run so far: see docs/testing.md.
name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    env:
      PYTHONUTF8: "1" # the tests' own text files are UTF-8, which is not Windows' default
      CI: "" # or else the tests that need llama.cpp would fail without it, rather than skip
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v6
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: "3.11"
          activate-environment: true
      - name: Install, with a torch for the CPU
        run: uv pip install --compile-bytecode --torch-backend cpu --editable ".[test,lint]"
      - name: Lint
        if: runner.os == 'Linux'
        run: |
          ruff check .
          ruff format --check .
          mypy
          lint-imports
      - name: Default suite
        run: pytest --numprocesses auto --dist worksteal
      - name: Slow tests and sweeps
        if: runner.os == 'Linux'
        run: pytest --numprocesses auto --dist worksteal -m "slow or sweep"
