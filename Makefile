PYTHON ?= python3
BIN := .venv/bin

.PHONY: gpu-test gpu-bench demo test lint

demo: .venv/installed
	$(BIN)/python examples/matmul.py --time

test: lint
	$(BIN)/pytest -q -n 2

gpu-test: .venv/installed
	$(BIN)/pytest -q -n 8 -k cuda

gpu-bench: .venv/installed
	$(BIN)/python benchmarks/gpu.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
