# Each target builds the virtual environment it needs, so a fresh machine needs only Python 3.11 and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The cuda extra is installed where the NVIDIA driver sees a GPU. `make demo GPU=` leaves it out.
GPU ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo cuda)
CUDA := $(if $(GPU),$(VENV)/.has-cuda)

.PHONY: demo test lint notebooks

demo: $(VENV)/.has-base $(CUDA)
	$(BIN)/python -m graphconv.demo

test: $(VENV)/.has-test $(VENV)/.has-notebooks $(CUDA)
	$(BIN)/python -m pytest

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Runs the notebooks and stores their outputs in them.
notebooks: $(VENV)/.has-notebooks $(CUDA)
	$(BIN)/python -m nbconvert --to notebook --execute --inplace \
		--ExecutePreprocessor.record_timing=False notebooks/*.ipynb

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.$(if $(filter base,$*),,[$*])'
	touch $@
