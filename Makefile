# Each target builds the virtual environment it needs, so a fresh machine needs only Python 3.11 and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Where the NVIDIA driver sees a GPU, an extra is installed for it: with PyCUDA if there is an nvcc to build that.
# `make demo GPU=cuda12` names another, and `make demo GPU=` leaves it out.
GPU ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && (command -v nvcc >/dev/null && echo cuda || echo cuda13))
CUDA := $(if $(GPU),$(VENV)/.has-$(GPU))

# Files of tests run side by side, unless they would compete for a GPU's memory. `make test WORKERS=0` runs one at a time.
WORKERS ?= $(if $(GPU),0,auto)

.PHONY: demo environment test test-slow test-models test-onnx-files lint notebooks

demo: $(VENV)/.has-base $(CUDA)
	$(BIN)/python -m graphconv.demo

# All that `test` and `lint` install. After it, the two can run side by side.
environment: $(CUDA) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[test,notebooks,lint]'
	touch $(VENV)/.has-test $(VENV)/.has-notebooks $(VENV)/.has-lint

test: $(VENV)/.has-test $(VENV)/.has-notebooks $(CUDA)
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --maxprocesses 4 --dist loadfile -m "not pretrained and not slow"

# More seeds and cases of the tests that take longest.
test-slow: $(VENV)/.has-test $(CUDA)
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --maxprocesses 4 -m slow

# Other people's models: PyTorch's at small sizes against eager mode, and pretrained ResNets on photographs.
test-models: $(VENV)/.has-test $(VENV)/.has-notebooks $(VENV)/.has-models $(CUDA)
	$(BIN)/python -m pytest tests/torch/published.py tests/torch/more_training.py
	$(BIN)/python -m pytest -m pretrained

# Downloads other people's ONNX files, and compares with ONNX Runtime.
test-onnx-files: $(VENV)/.has-test $(CUDA)
	$(BIN)/python -m pytest tests/onnx_import/ready_made.py

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Runs the notebooks and stores their outputs in them.
notebooks: $(VENV)/.has-notebooks $(VENV)/.has-models $(CUDA)
	$(BIN)/python -m nbconvert --to notebook --execute --inplace \
		--ExecutePreprocessor.record_timing=False notebooks/*.ipynb

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.$(if $(filter base,$*),,[$*])'
	touch $@
