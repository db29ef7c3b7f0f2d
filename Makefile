PYTHON ?= python3
BIN := .venv/bin
# Modules are compiled when first imported. Unless that is kept, every process that a test starts compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

# The linters run beside the tests, and the browser is installed beside the packages.
MAKEFLAGS += --jobs=2

.PHONY: demo test quick-tests test-gpu lint chromium ops sweeps kills test-models benchmarks

demo: .venv/.demo
	$(BIN)/onemesh demo

PYTEST := -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder
HAS_GPU := $(BIN)/python -c 'import torch; exit(not torch.cuda.is_available())'
CAN_EMULATE := $(BIN)/python -c 'from tests.emulated_gpu.build import is_possible; exit(not is_possible())'
EMULATED := $(BIN)/python -m tests.emulated_gpu
# The `gpu` tests that `make test` runs on emulated cards: what is particular to a GPU, and a little of each subject.
GPU_CORE := tests/one_gpu tests/devices tests/emulated_gpu tests/parallel/test_host_waits.py \
  tests/comm/transports/test_nccl.py tests/runtime/worker/test_checks.py \
  tests/tensors/test_settings.py tests/tensors/test_pitfalls.py tests/cli/test_demo.py \
  tests/compiler/scan/test_scan.py::test_a_failure_on_one_worker_in_a_late_step_leaves_none_waiting \
  tests/science/stencil/worker/test_cuda_engine.py::test_the_kernels_give_torchs_bits \
  tests/science/irregular/test_irregular_examples.py::test_poissons_equation_has_the_exact_solution

test: lint quick-tests

quick-tests: .venv/.dev chromium
	$(BIN)/python $(PYTEST) -m "not hub and not gpu and not sweep"
	@if $(HAS_GPU); then $(BIN)/python $(PYTEST) -m gpu $(GPU_CORE); \
	  elif $(CAN_EMULATE); then $(EMULATED) $(PYTEST) -m gpu $(GPU_CORE); \
	  else echo "The gpu tests were left out: they need a GPU, or the CPU build of torch to emulate one."; fi

test-gpu: .venv/.dev
	@if $(HAS_GPU); then $(BIN)/python $(PYTEST) -m gpu -rs; else $(EMULATED) $(PYTEST) -m gpu -rs; fi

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

sweeps: .venv/.dev
	$(BIN)/python $(PYTEST) -m "sweep and not gpu"

kills: .venv/.dev
	$(BIN)/python -m tests.kills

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
