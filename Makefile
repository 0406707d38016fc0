# Every target sets up what it needs in .venv.

IS_RECENT = import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$name -c '$(IS_RECENT)' 2>/dev/null && echo $$name && break; done)
BIN = .venv/bin

.PHONY: demo test lint pytorch reference test-sanitizers test-huge test-builds test-cuda test-gpu gpu-wheels bench

demo: .venv/.base
	$(BIN)/puzzle demo

test: .venv/.extra-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4

lint: .venv/.extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests that compare with PyTorch are skipped until it is installed.
pytorch: .venv/.extra-bench

reference: .venv/.base
	$(BIN)/python docs/make_reference.py

test-sanitizers: .venv/.extra-test
	$(BIN)/python -m pytest -m sanitizers tests/builds

test-huge: .venv/.extra-test
	$(BIN)/python -m pytest -m huge tests/kernels

test-builds: .venv/.extra-dev .venv/.extra-zig
	$(BIN)/python -m pytest -m slow

# The CUDA back end over a stand-in for the GPU. Its wheels get an environment of their own, as they take 2 GB.
test-cuda: .venv-cuda/.ready
	PUZZLE_TEST_EXAMPLES=$${PUZZLE_TEST_EXAMPLES:-10} .venv-cuda/bin/python -m pytest -n auto -p tests.cuda.stand_in.plugin

# On a real GPU, offline. PYTHON must have CuPy and PyTorch; whatever else it lacks comes from `make gpu-wheels`.
# For a part of it, set GPU_TESTS and PRECISIONS; either may be empty.
GPU_TESTS ?= tests
PRECISIONS ?= float32 tf32 float16
test-gpu: export PUZZLE_DEVICE = cuda
test-gpu: export PYTHONPATH = $(CURDIR):$(CURDIR)/.wheels/unpacked
test-gpu:
	for wheel in $(wildcard .wheels/*.whl); do $(PYTHON) -m zipfile -e $$wheel .wheels/unpacked; done
	$(PYTHON) -m puzzle info
	status=0; $(if $(GPU_TESTS),PUZZLE_TEST_EXAMPLES=$${PUZZLE_TEST_EXAMPLES:-10} \
		$(PYTHON) -m pytest -q -n logical --maxprocesses 8 $(GPU_TESTS) || status=1;) \
	for precision in $(PRECISIONS); do \
		$(PYTHON) -m benchmarks vgg16 --rounds 3 --precision $$precision || status=1; done; exit $$status

# Run this where there is a network, with GPU_PYTHON the version of Python that the GPU's machine has.
GPU_PYTHON ?= 3.12
gpu-wheels: .venv/.base
	rm -rf .wheels
	$(BIN)/python -m pip download --quiet --dest .wheels --only-binary :all: --python-version $(GPU_PYTHON) \
		h5py platformdirs tqdm pytest pytest-xdist hypothesis nvidia-cudnn-frontend==1.27.0
	rm .wheels/numpy-*

bench: .venv/.extra-bench-all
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

.venv-cuda/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/python -m pip install --quiet --editable ".[test-cuda]"
	touch $@
