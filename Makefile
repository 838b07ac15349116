PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

TORCH_VERSIONS := 2.11 2.16
PYTEST := -m pytest -q --numprocesses 2 --dist worksteal
# Workers share the cores, so one's idle OpenMP threads must not spin while the other has work.
test fuzz test-versions: export OMP_WAIT_POLICY := passive
SHARDS ?= $(shell nproc | awk '{ print ($$1 < 16 ? $$1 : 16) }')

.PHONY: bench test test-slow test-versions fuzz lint gpu

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

bench: $(READY)
	$(BIN)/python bench/run.py $(ARGS)

test: $(READY)
	$(BIN)/python $(PYTEST) $(ARGS)

test-slow: $(READY)
	$(BIN)/python -m pytest -q -m slow $(ARGS)

fuzz: $(READY)
	$(BIN)/python $(PYTEST) -m slow tests/reliability/test_fuzz.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The whole suite on the oldest and the newest supported torch, each with the Triton that it pins.
test-versions: $(TORCH_VERSIONS:%=test-torch-%)

test-torch-%: $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(VENV)-$*
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(VENV)-$*/bin/python "torch==$*.*" --editable ".[test]"
	$(VENV)-$*/bin/python $(PYTEST) $(ARGS)

# Uses the Python at hand and installs nothing. Most of the tests' time is compilation, so they run in shards.
gpu:
	@$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'make gpu: torch finds no GPU')"
	seq $(SHARDS) | OMP_NUM_THREADS=1 xargs -P $(SHARDS) -I{} \
		$(PYTHON) -m pytest -q -m "gpu and not slow" --shard {}/$(SHARDS) -p no:cacheprovider
	FANOUT_CACHE_DIR=$$(mktemp -d) $(PYTHON) -m autotune warm tests/autotune/short.jsonl
	FANOUT_TUNE=cached $(PYTHON) bench/run.py --quick $(ARGS)
