PYTHON ?= python3
BIN := .venv/bin
# Two marks in .venv: training's packages are installed, and so are all the others.
CAN_TRAIN := .venv/.can-train
READY := .venv/.ready

.PHONY: install smoke smoke-fsdp demo test test-slow test-oldest test-gpu lint bench quality gpu-check

install: $(READY)

$(CAN_TRAIN): requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11 or later is needed: make PYTHON=python3.11 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

$(READY): $(CAN_TRAIN) requirements-prepare.txt requirements-dev.txt
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@

smoke: $(CAN_TRAIN)
	$(BIN)/python -m tools.smoke

smoke-fsdp: $(CAN_TRAIN)
	$(BIN)/python -m tools.smoke --fsdp

demo: $(READY)
	$(BIN)/python -m tools.demo

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile

test-slow: $(READY)
	$(BIN)/python -m pytest -q -m slow

# The same tests with every lower bound of the requirements as an exact version, in an environment of their own.
test-oldest:
	test -x .venv-oldest/bin/pip || $(PYTHON) -m venv .venv-oldest
	sed -n 's/>=/==/p' requirements.txt requirements-prepare.txt > .venv-oldest/bounds.txt
	.venv-oldest/bin/python -m pip install -r requirements-dev.txt -c .venv-oldest/bounds.txt
	OMP_NUM_THREADS=1 .venv-oldest/bin/python -m pytest -q -n 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python benchmark.py --matmuls int8

quality: $(READY)
	$(BIN)/python -m tools.quality $(if $(FOOTAGE),--footage "$(FOOTAGE)")

test-gpu: $(READY)
	@$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "test-gpu needs a CUDA device")'
	COGTUNE_TEST_GPU=1 $(BIN)/python -m pytest -q -m gpu

# A rented machine often has the packages and no network, so this installs only if it must.
gpu-check:
	@if [ ! -e $(READY) ] && $(PYTHON) -c 'import tools.gpu_check, diffusers, peft' 2>/dev/null; then python=$(PYTHON); \
	else [ -e $(READY) ] || $(MAKE) install || exit; python=$(BIN)/python; fi; \
	$$python -m tools.gpu_check $(FLAGS)
