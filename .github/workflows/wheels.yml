# Cross-builds the wheels once, then installs and tests each on its own platform.
name: wheels

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    env:
      ZIG_GLOBAL_CACHE_DIR: ${{ github.workspace }}/build/zig
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # zig takes minutes over the C runtime for Windows.
      - uses: actions/cache@v4
        with:
          path: build/zig
          key: zig-${{ hashFiles('pyproject.toml', 'tools/wheels/*.py') }}
      - run: python -m pip install --editable ".[wheels]"
      - run: python -m tools.wheels
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist/*.whl
          if-no-files-found: error

  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2025]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    env:
      PUZZLE_TEST_WHEELS: dist
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: wheels
          path: dist
      - run: python -m pip install --editable . pytest hypothesis
      - run: python -m pytest -m slow -rs tests/builds/test_wheels.py
