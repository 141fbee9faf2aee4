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

# A rented machine often has the packages and no network, so the GPU targets install only if they must. This sets the
# shell's $python to .venv's if it has the mark $(1), or else to the machine's if that can import $(2).
find_python = if [ ! -e $(1) ] && $(PYTHON) -c 'import $(2), trainer, diffusers, peft' 2>/dev/null; then python=$(PYTHON); \
	else [ -e $(1) ] || $(MAKE) $(1) || exit; python=$(BIN)/python; fi

# Only this file has GPU tests, and others import packages that such a machine may lack.
test-gpu:
	@$(call find_python,$(READY),pytest); \
	$$python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "test-gpu needs a CUDA device")' && \
	COGTUNE_TEST_GPU=1 $$python -m pytest -q -m gpu tests/engine/test_gpu.py

gpu-check:
	@$(call find_python,$(CAN_TRAIN),tools.gpu_check); \
	$$python -m tools.gpu_check $(FLAGS)
