PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal
INSTALLED := $(VENV)/.installed-$(EXTRAS)

.PHONY: demo test test-slow test-all test-optimized test-torch test-tpu test-gpu lint docs bench

demo: $(VENV)/.installed
	$(BIN)/static-dist demo

test: $(INSTALLED)
	$(PYTEST) -m "not slow and not torch" $(TESTS)

test-slow: $(INSTALLED)
	$(PYTEST) -m "slow and not torch" $(TESTS)

test-all: test test-slow

# The other targets compile without optimization, which is quicker. Users get the optimized programs.
test-optimized: $(INSTALLED)
	OPTIMIZED=1 $(PYTEST) -m "exact and not torch" $(TESTS)

test-torch: $(VENV)/.installed-dev-torch
	$(PYTEST) -m torch $(TESTS)

# libtpu gets an environment of its own: any JAX process that can import it tries to start it.
test-tpu:
	$(MAKE) .venv-tpu/.installed-test,models,tpu VENV=.venv-tpu
	.venv-tpu/bin/pytest tests/sharding/test_tpu_compile.py

# So does the CUDA plugin, which would look for a GPU. These tests compile for one, and need none.
test-gpu:
	$(MAKE) .venv-cuda-compiler/.installed-test,models,cuda-compiler VENV=.venv-cuda-compiler
	.venv-cuda-compiler/bin/pytest tests/sharding/test_gpu_compile.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-docs
	$(BIN)/mkdocs build --strict

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(FLAGS)

# The core alone, and then with the extras that the target's name ends in.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(INSTALL_FLAGS) --editable ".[$*]"
	touch $@
