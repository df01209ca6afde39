# Each target sets up what it needs in .venv. ARGS is passed on: make demo ARGS="--steps 10"
PYTHON ?= python3

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements-dev.txt
TORCH := .venv/torch.stamp
PACKAGE := .venv/package.stamp
TOOLS := .venv/tools.stamp
# The folders are listed too, because only their times change when a file is removed.
NATIVE := $(shell find csrc)

# What touches torch's private parts, and needs no other framework.
CORE_TESTS := tests/tensors tests/exactness tests/activations tests/paging tests/gpu tests/compiling tests/checkpoint/test_round_trip.py \
	tests/checkpoint/test_sharing.py tests/checkpoint/test_dcp.py tests/integrations/test_ddp.py \
	tests/integrations/test_fsdp2.py $(addprefix tests/test_,$(addsuffix .py,\
	optimizer parity shared_memory engine_seams loss_scaling fused_sgd unfinished_step))
# Idle OpenMP threads would spin on the core that the other test process needs.
# Without bytecode files, each of the tests' many child processes would compile offloadctl again.
PYTEST = OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(1)/python -m pytest --numprocesses 2 --dist loadfile

.PHONY: help demo test test-oldest test-newest lint sanitize bench gpu-wheels gpu-check clean

help:
	@echo "make demo        fine-tune GPT-2 in less memory than plain AdamW needs"
	@echo "make test        run the tests"
	@echo "make test-oldest, make test-newest  run the core tests on the ends of the accepted range of torch"
	@echo "make lint        check style and types"
	@echo "make sanitize    run the native code under AddressSanitizer and ThreadSanitizer"
	@echo "make bench       compare with DeepSpeed and fio, and measure the memory saved"
	@echo "make gpu-check   test and benchmark on a real GPU, offline, with this machine's own torch"
	@echo "make gpu-wheels  download what gpu-check may need, to carry to that machine"
	@echo "make clean       remove build outputs and caches, but keep .venv"

demo: $(PACKAGE)
	$(BIN)/python examples/finetune.py $(ARGS)

test: $(PACKAGE) $(TOOLS)
	$(call PYTEST,$(BIN)) $(ARGS)

test-oldest test-newest: test-%: build/torch-%/stamp
	$(call PYTEST,build/torch-$*/bin) $(CORE_TESTS) $(ARGS)

lint: $(PACKAGE) $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m mypy

sanitize:
	bash tests/native/sanitize.sh $(ARGS)

bench: $(PACKAGE) $(TOOLS)
	$(BIN)/python benchmarks/peers.py
	$(BIN)/python -m offloadctl bench --model openai-community/gpt2 --cpu-limit 2GiB --sweep --steps 11
	$(BIN)/python benchmarks/fixed_placements.py
	$(BIN)/python benchmarks/activations.py time
	$(BIN)/python benchmarks/activations.py tokens
	$(BIN)/python benchmarks/checkpoint.py
	$(BIN)/python benchmarks/large_stack.py
	$(BIN)/python benchmarks/experts.py
	$(BIN)/python benchmarks/sleep.py
	$(BIN)/python benchmarks/paging.py

# These two use $(PYTHON) itself and not .venv, because a GPU machine has the torch that suits its driver.
# For another Python than this one: make gpu-wheels ARGS="--python-version 3.12"
gpu-wheels:
	$(PYTHON) .ci/gpu_wheels.py $(ARGS)

gpu-check:
	$(PYTHON) .ci/gpu_check.py $(ARGS)

clean:
	rm -rf build dist *.egg-info offloadctl/*.so $(PACKAGE)
	rm -rf .hypothesis .mypy_cache .pytest_cache .ruff_cache
	find . -name .venv -prune -o -name __pycache__ -prune -exec rm -rf {} +

# pip is the last thing that venv creates, so a half-made environment is made again.
$(BIN)/pip:
	$(PYTHON) -m venv .venv

# First and alone, so that no other package chooses which torch is installed.
$(TORCH): requirements-dev.txt | $(BIN)/pip
	@echo "Installing torch"
	@$(INSTALL) torch
	@touch $@

$(PACKAGE): $(TORCH) pyproject.toml setup.py offloadctl.pth $(NATIVE)
	@echo "Installing offloadctl and compiling its extension"
	@$(INSTALL) --editable ".[transformers]"
	@touch $@

build/torch-%/stamp: requirements-%-torch.txt pyproject.toml setup.py $(NATIVE)
	@echo "Installing the $* torch, which takes several gigabytes"
	@$(PYTHON) -m venv $(@D)
	@$(@D)/bin/python -m pip install --quiet --requirement $< --editable . \
		expecttest hypothesis numpy pytest pytest-xdist safetensors
	@touch $@

$(TOOLS): $(TORCH) | $(PACKAGE)
	@echo "Installing the test and lint tools"
	@$(INSTALL) --requirement requirements-dev.txt
	@# ColossalAI pins releases of torch and transformers that are long past, and works without them.
	@$(INSTALL) --no-deps colossalai==0.5.0
	@touch $@
