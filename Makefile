PYTHON ?= python3
BIN := .venv/bin
NATIVE_SOURCES := $(wildcard csrc/*.* csrc/*/*.*)
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(NATIVE_SOURCES)

.PHONY: demo test test-gpu test-install test-arm test-sanitized check format

demo: .venv/installed
	$(BIN)/foredraft generate HuggingFaceTB/SmolLM2-1.7B-Instruct "Why is the sky blue?" --quantize int8

test: .venv/installed-dev
	$(BIN)/pytest -m "not packaging" --numprocesses auto --maxprocesses 4 --dist loadfile

test-gpu: .venv/installed-dev
	$(BIN)/pytest --gpu -m gpu tests/backends tests/distill tests/engine/test_distribution.py
	$(BIN)/python benchmarks/gpu.py

test-install: .venv/installed-dev
	$(BIN)/pytest -m packaging

test-arm: .venv/installed-dev
	tests/builds/arm

test-sanitized: .venv/installed-dev
	tests/builds/sanitized

check: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/installed
