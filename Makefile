PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint chromium ops test-models benchmarks

demo: .venv/.demo
	$(BIN)/onemesh demo

test: lint chromium
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder -m "not hub"

# The report's tests drive a browser, and skip where there is none.
chromium:
	@command -v chromium >/dev/null \
	  || { [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && apt-get update -qq \
	    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium >/dev/null; } \
	  || echo "chromium could not be installed, so the report's browser tests will be skipped"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

ops: .venv/.dev
	$(BIN)/python -m tests.opdb --write

test-models: .venv/.dev
	$(BIN)/pytest -q -m hub

benchmarks: .venv/.dev
	$(BIN)/pip install -q torch==2.13.0 -e ".[bench]"
	$(BIN)/python benchmarks/run.py

BUILD_INPUTS := pyproject.toml setup.py $(wildcard src/onemesh/native/*.[ch])

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install -q torch==2.13.0 -e .
	touch $@

.venv/.dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install -q --no-compile torch==2.13.0 -e ".[dev]"
	touch $@ .venv/.demo
