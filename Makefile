PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

TORCH_VERSIONS := 2.11 2.16
PYTEST := -m pytest -q --numprocesses 2 --dist worksteal
# Workers share the cores, so one's idle OpenMP threads must not spin while the other has work.
test test-quick fuzz test-versions: export OMP_WAIT_POLICY := passive
GPU_STAGES := gpu-first gpu-suite gpu-bench gpu-tune gpu-sanitize gpu-slow

.PHONY: bench results test test-quick test-slow test-versions fuzz lint gpu gpu-smoke $(GPU_STAGES)

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

bench: $(READY)
	$(BIN)/python bench/run.py $(ARGS)

# Measures all of a machine's files in bench/results, or those of the STAGES, and rewrites the manual's tables.
results: $(READY)
	$(BIN)/python -m bench.record $(MACHINE) $(STAGES)

test: $(READY)
	$(BIN)/python $(PYTEST) $(ARGS)

# Every op's values and gradients on the CPU: what runs no tracer, no Triton and no other library.
QUICK := $(addprefix tests/ops/,segments compat graphs quantized attention experts routing branching/test_switch.py test_cpu_toolkit.py)
NOT_QUICK := not (triton or compil or export or inductor or tracing or opcheck)

test-quick: $(READY)
	$(BIN)/python $(PYTEST) $(QUICK) -k "$(NOT_QUICK)" $(ARGS)

test-slow: $(READY)
	$(BIN)/python -m pytest -q -m slow $(ARGS)

fuzz: $(READY)
	$(BIN)/python $(PYTEST) -m slow tests/reliability/test_fuzz.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=. $(BIN)/lint-imports --no-cache

# The whole suite on the oldest and the newest supported torch, each with the Triton that it pins.
test-versions: $(TORCH_VERSIONS:%=test-torch-%)

test-torch-%: $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(VENV)-$*
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(VENV)-$*/bin/python "torch==$*.*" --editable ".[test]"
	$(VENV)-$*/bin/python $(PYTEST) $(ARGS)

# These use the Python at hand and install nothing. Each stage takes under ten minutes, and none needs another.
# They stand in the order of their worth, and the first three take 25 minutes at most.
gpu:
	@$(MAKE) --no-print-directory --keep-going --jobs=1 $(GPU_STAGES)

gpu-smoke $(GPU_STAGES): gpu-%:
	$(PYTHON) -m bench.gpu $* $(if $(OUT),--out $(OUT)) $(if $(SHARDS),--shards $(SHARDS)) $(ARGS)
