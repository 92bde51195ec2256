# The version in .python-version if it is installed, otherwise the default python3. Both are resolved
# from the root directory, because pyenv refuses to run in a directory that pins a missing version.
PRINT_EXECUTABLE := -c 'import sys; print(sys.executable)'
PINNED_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(shell $(PINNED_PYTHON) $(PRINT_EXECUTABLE) 2>/dev/null || (cd / && python3 $(PRINT_EXECUTABLE)))
BIN := .venv/bin
# With worksteal, neighbouring tests run in one process and share compiled programs and fitted models.
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-all lint docs outputs frameworks benchmark gpu

demo: .venv/installed
	$(BIN)/jaxnn demo

test: .venv/installed-dev
	$(PYTEST) -m "not slow"

test-all: .venv/installed-dev
	$(PYTEST) $(PYTEST_OPTIONS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/zensical build --clean --strict

# Reruns the code in the manual and the notebooks, and rewrites the outputs and figures that they show.
outputs: frameworks
	JAXNN_UPDATE_DOCS=1 $(PYTEST) tests/test_docs.py

# Tests that use PyTorch, Equinox or Flax skip until this has run.
frameworks: .venv/installed-dev
	$(BIN)/pip install --quiet --group frameworks

# The peers are large and have a separate environment. ONLY selects benchmarks by name.
benchmark: .venv-peers/installed
	.venv-peers/bin/python -m benchmarks $(ONLY)

# On a machine with an NVIDIA GPU: the tests, whose workers share the GPU, and the GPU benchmarks.
gpu: .venv-gpu/installed
	XLA_PYTHON_CLIENT_PREALLOCATE=false .venv-gpu/bin/pytest -n auto --maxprocesses 12 -m "not slow"
	.venv-gpu/bin/python -m benchmarks.gpu

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[all]" --group dev
	touch $@ .venv/installed

.venv-peers/installed: pyproject.toml
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --editable ".[all]" --group benchmark
	touch $@

.venv-gpu/installed: pyproject.toml
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --quiet --editable ".[all,cuda]" --group test --group frameworks
	touch $@
