PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# PyAV 19 needs Python 3.12 or later.
PYTHON_FOR_AV19 ?= python3.12

.PHONY: demo test test-fast test-slow test-av19 lint bench figures gpu-pack gpu-check

demo: $(VENV)/.base
	$(BIN)/sureframe sample fixtures/videos -n 8 --size 256 --crop 224 --out out/frames --quarantine out/quarantine

test: $(VENV)/.dev
	tests/standin/install
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder -m 'not slow'

# The quickest tests of most packages, in about a minute.
FAST := tests/api/test_decoder_state.py tests/api/test_windows.py tests/datasets/test_loader.py tests/ledger \
	tests/audit/test_prepare.py tests/audit/test_report.py tests/audit/test_scan.py tests/manifests \
	tests/media/test_pictures.py tests/media/test_pruning.py tests/reading/test_paths_agree.py tests/routing \
	tests/sampling tests/storage/test_keys.py tests/worker
test-fast: $(VENV)/.dev
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile -m 'not slow' $(FAST)

# The real trainers on two ranks, which take too long for CI.
test-slow: $(VENV)/.dev
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -q -m slow

# The GPU path again, on the stand-in driver with PyAV 19.
test-av19: .venv-av19/.ready
	tests/standin/install
	env -u PYTHONDONTWRITEBYTECODE .venv-av19/bin/python tests/standin .venv-av19/bin/pytest -q tests/on_standin

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# make bench CLIPS=folder times your own videos.
bench: $(VENV)/.bench .venv-ffmpeg
	$(BIN)/python benchmarks/sampling.py $(CLIPS)

# Every figure in docs/performance.md. It takes about half an hour, and wants a quiet machine.
figures: $(VENV)/.bench .venv-ffmpeg
	$(BIN)/python benchmarks/figures.py

# torchcodec is fastest on a current FFmpeg.
.venv-ffmpeg:
	micromamba create -y -q -p $(CURDIR)/$@ -c conda-forge ffmpeg

gpu-pack: $(VENV)/.bench
	$(BIN)/python benchmarks/gpu_pack.py

# This installs nothing. It uses gpu-pack/ if that is there, and otherwise the packages that $(PYTHON) has.
gpu-check:
	PYTHON=$(PYTHON) sh benchmarks/gpu_check.sh

.venv-av19/.ready: pyproject.toml
	$(PYTHON_FOR_AV19) -m venv .venv-av19
	.venv-av19/bin/python -m pip install -q --no-compile -e . 'av>=19' hypothesis psutil pytest pytest-timeout
	touch $@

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
