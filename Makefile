PYTHON ?= python3
GPU_RESULTS ?= build/gpu
BIN := .venv/bin
NATIVE_SOURCES := $(wildcard csrc/*.* csrc/*/*.*)
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(NATIVE_SOURCES)
STUB := src/foredraft/_native.pyi
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# Container images often set this. Every process that a test starts would then compile its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-gpu test-install test-arm test-emulated test-sanitized check format
.DELETE_ON_ERROR:

demo: .venv/installed
	$(BIN)/foredraft generate HuggingFaceTB/SmolLM2-1.7B-Instruct "Why is the sky blue?" --quantize int8

test: .venv/installed-dev
	$(PYTEST) -m "not long and not packaging"

test-long: .venv/installed-dev
	$(PYTEST) -m long

# It installs nothing, so that it can run on a machine with no network.
test-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu.py --results "$(GPU_RESULTS)" $(GPU_FLAGS)

test-install: .venv/installed-dev
	$(BIN)/pytest tests/test_install.py

test-arm: build/families/written
	tests/builds/arm

test-emulated: build/families/written
	tests/builds/emulated

test-sanitized: build/families/written
	tests/builds/sanitized

check: build/_native.pyi
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	@diff -u $(STUB) $< || { echo "$(STUB) is stale: run make format"; exit 1; }
	$(BIN)/mypy
	$(BIN)/lint-imports

format: build/_native.pyi
	cp $< $(STUB)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

build/_native.pyi: .venv/installed-dev
	mkdir -p $(@D)
	$(BIN)/python -m nanobind.stubgen --quiet --module foredraft._native --output-file $@
	$(BIN)/ruff check --quiet --fix-only $@
	$(BIN)/ruff format --quiet $@

# Tiny models with transformers' logits, for the builds whose tests run without transformers.
build/families/written: .venv/installed-dev $(wildcard tests/support/*.py)
	rm -rf $(@D)
	PYTHONPATH=tests $(BIN)/python -m support.families $(@D)
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# pip would byte-compile on one core, and the packages' own tests too. Some packages ship a module
# for a later Python, so errors are ignored, as pip ignores them.
.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	$(BIN)/python -m compileall -qq -j0 -x '/(tests?|examples)/' .venv/lib || true
	touch $@ .venv/installed
