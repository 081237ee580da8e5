PYTHON ?= python3
# What pip installs as torch, with any options: make test TORCH="torch==2.13.0"
TORCH ?= torch

.PHONY: demo test sweep lint

demo: .venv-demo/ready
	.venv-demo/bin/python examples/tiny_model.py build/demo
	.venv-demo/bin/lorafold merge build/demo/base build/demo/adapter -o build/demo/merged --force

test: .venv/ready
	.venv/bin/pytest

sweep: .venv/ready
	.venv/bin/pytest -m sweep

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
