PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN := $(VENV)/bin

.PHONY: demo test test-tpu test-torch lint bench

demo: $(VENV)/.installed
	$(BIN)/static-dist demo

test: $(VENV)/.installed
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal $(TESTS)

# libtpu gets an environment of its own: any JAX process that can import it tries to start it.
test-tpu:
	$(MAKE) test VENV=.venv-tpu EXTRAS=dev,tpu TESTS=tests/test_tpu_compile.py

test-torch:
	$(MAKE) test VENV=.venv-torch EXTRAS=dev-torch TESTS=tests/test_torch.py

# mypy does not follow the package-dir mapping, so it checks the installed layout.
lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --target build/staged .
	cd build/staged && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache static_dist

bench: $(VENV)/.installed
	$(BIN)/python -m benchmarks $(FLAGS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
