# Each target sets up what it needs in .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint test-cases test-pytorch-cases bench

demo: $(VENV)/.demo-installed
	$(BIN)/python -m keyfold demo

test: lint
	$(BIN)/pytest -n 2

lint: $(VENV)/.test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Every case in the file that CANN_CASES names, where `make test` runs a subset.
test-cases: $(VENV)/.test-installed
	$(BIN)/pytest -n 2 tests/test_cann.py --all-cases

# Every case of the PyTorch tests, where `make test` runs a subset of those that compile.
test-pytorch-cases: $(VENV)/.test-installed
	$(BIN)/pytest -n 2 tests/pytorch --all-cases

bench: $(VENV)/.test-installed
	$(BIN)/python -m keyfold bench $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo-installed: pyproject.toml | $(BIN)/python
	$(PIP) -e . rich
	touch $@

# PyTorch goes first, so that the open range in pyproject.toml does not pull in another release.
$(VENV)/.test-installed: pyproject.toml | $(BIN)/python
	$(PIP) torch==2.13.0
	$(PIP) -e '.[test]'
	touch $@

include $(wildcard *.mk)
