PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench gpu-check

demo: $(VENV)/.base
	$(BIN)/sureframe sample fixtures/videos -n 8 --size 256 --crop 224 --out out/frames --quarantine out/quarantine

test: $(VENV)/.dev
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# make bench CLIPS=folder times your own videos.
bench: $(VENV)/.bench
	$(BIN)/python benchmarks/sampling.py $(CLIPS)

gpu-check: $(VENV)/.dev $(VENV)/.bench
	$(BIN)/python benchmarks/gpu_check.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev,dali,ray]'
	touch $@

$(VENV)/.bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[bench]'
	touch $@
