PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: install smoke smoke-fsdp demo test test-slow lint bench gpu-check

install: $(READY)

$(READY): requirements.txt requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11 or later is needed: make PYTHON=python3.11 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@

smoke: $(READY)
	$(BIN)/python -m tools.smoke

smoke-fsdp: $(READY)
	$(BIN)/python -m tools.smoke --fsdp

demo: $(READY)
	$(BIN)/python -m tools.demo

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile

test-slow: $(READY)
	$(BIN)/python -m pytest -q -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python benchmark.py

gpu-check: $(READY)
	@$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "gpu-check needs a CUDA device")'
	$(BIN)/python -m tools.smoke
	COGTUNE_TEST_GPU=1 $(BIN)/python -m pytest -q -m gpu
	$(BIN)/python benchmark.py --model 5b
