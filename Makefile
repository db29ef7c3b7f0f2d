PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-models benchmarks

demo: .venv/.demo
	$(BIN)/onemesh demo

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not hub"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-models: .venv/.dev
	$(BIN)/pytest -q -m hub

benchmarks: .venv/.dev
	$(BIN)/python benchmarks/run.py

BUILD_INPUTS := pyproject.toml setup.py $(wildcard src/onemesh/native/*.[ch])

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install -q torch==2.13.0 -e .
	touch $@

.venv/.dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install -q torch==2.13.0 -e ".[dev]"
	touch $@ .venv/.demo
