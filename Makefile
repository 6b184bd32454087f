PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin
# pip would compile every module, which takes minutes. Python compiles those that are imported, and must keep them.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadgroup

.PHONY: train test test-all lint

train: $(VENV)/.installed
	$(BIN)/oddfleet train $(ARGS)

test: $(VENV)/.compiled
	$(PYTEST) -m "not thorough" $(ARGS)

test-all: $(VENV)/.compiled
	$(PYTEST) $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "oddfleet needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev,hf,quantize,ray,tensorboard]'
	@touch $(VENV)/.installed $@

# Once, or each worker would compile the same modules.
$(VENV)/.compiled: $(VENV)/.installed-dev
	$(BIN)/python -m tests.preload
	@touch $@
