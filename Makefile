# `make demo`, `make test` and `make lint` each set up what they need, in .venv, .rocm and build.
# They use the torch of $(PYTHON), if it has one. ARGS goes to the demo or to pytest.

PYTHON ?= python3
JOBS ?= $(shell nproc)

BIN := .venv/bin
# pip does not install a linter again if it came along with the user's torch.
LINTER := PATH="$(BIN):.venv/borrowed-bin:$$PATH"
SET_UP := scripts/set_up.py
# Folders are included so that a deleted file causes a build too. Python files need none.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find cmake codegen csrc)
CPP_FILES = $(shell find $(wildcard codegen csrc tests benchmarks) -name '*.cpp' -o -name '*.h')

.PHONY: set-up demo test lint lint-python lint-format lint-tidy clean
.NOTPARALLEL:

demo: .venv/demo.installed
	@$(BIN)/python $(SET_UP) run $(BIN)/python examples/demo.py $(ARGS)

test: .venv/test.installed
	@$(BIN)/python $(SET_UP) test $(ARGS)

lint: lint-python lint-format lint-tidy

lint-python: .venv/lint.installed
	@$(LINTER) ruff check
	@$(LINTER) ruff format --check
	@$(BIN)/python -m mypy

lint-format: .venv/lint.installed
	@echo clang-format
	@$(LINTER) clang-format --dry-run --Werror $(CPP_FILES)

lint-tidy: .venv/lint.installed
	@echo clang-tidy
	@$(LINTER) run-clang-tidy.py -quiet -hide-progress -j $(JOBS) -p build '^(?!.*/(fmt|empty)\.cpp$$)'

# For `make test` and `make lint` at once, which is quicker than for one after the other.
set-up: | $(BIN)/python
	@$(BIN)/python $(SET_UP) install test lint
	@touch .venv/test.installed .venv/lint.installed

clean:
	rm -rf .venv .rocm build

$(BIN)/python:
	@$(PYTHON) $(SET_UP) create

.venv/%.installed: $(BUILD_INPUTS) | $(BIN)/python
	@$(BIN)/python $(SET_UP) install $*
	@touch $@
