PYTHON ?= python3
# What pip installs as torch, with any options: make test TORCH="torch==2.13.0"
TORCH ?= torch
# How many processes run the tests. Each of them imports torch and transformers.
JOBS ?= auto
PYTEST = .venv/bin/pytest --numprocesses $(JOBS) --maxprocesses 8 --dist worksteal

# Without cached bytecode, every process that a test starts would compile lorafold again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-all sweep lint

demo: .venv-demo/ready
	.venv-demo/bin/python examples/tiny_model.py build/demo
	.venv-demo/bin/lorafold merge build/demo/base build/demo/adapter -o build/demo/merged --force

test: .venv/ready
	$(PYTEST)

test-slow: .venv/ready
	$(PYTEST) -m 'slow or sweep'

test-all: .venv/ready
	$(PYTEST) -m ''

sweep: .venv/ready
	$(PYTEST) -m sweep

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv/ready: PACKAGE = .[test,lint]
.venv-demo/ready: PACKAGE = . safetensors
%/ready: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet $(TORCH)
	set -f; $*/bin/pip install --quiet --editable $(PACKAGE)
	touch $@
