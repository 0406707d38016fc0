# Every target sets up what it needs in .venv.

IS_RECENT = import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$name -c '$(IS_RECENT)' 2>/dev/null && echo $$name && break; done)
BIN = .venv/bin

.PHONY: demo test lint pytorch reference test-builds bench

demo: .venv/.base
	$(BIN)/puzzle demo

test: .venv/.extra-test
	$(BIN)/python -m pytest

lint: .venv/.extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests that compare with PyTorch are skipped until it is installed.
pytorch: .venv/.extra-bench

reference: .venv/.base
	$(BIN)/python docs/make_reference.py

test-builds: .venv/.extra-dev .venv/.extra-zig
	$(BIN)/python -m pytest -m slow

bench: pytorch
	$(BIN)/python -m benchmarks $(NETS)

# A machine with no C compiler gets one from PyPI.
.venv/.base: pyproject.toml
	$(if $(PYTHON),,$(error Python 3.11 or later is needed; name it with PYTHON=/path/to/python))
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".$(if $(shell command -v cc),,[zig])"
	touch $@

.venv/.extra-%: .venv/.base
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
