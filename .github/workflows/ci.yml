name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        # macos-15 is Apple silicon.
        os: [macos-15, ubuntu-24.04]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install PyTorch without its CUDA libraries
        if: runner.os == 'Linux'
        run: |
          python -m venv .venv
          .venv/bin/pip install --no-deps --constraint constraints.txt --index-url https://download.pytorch.org/whl/cpu torch
      - name: Test, with a Mac's limit on open files
        run: ulimit -Sn 256 && make test
      - name: Convert, verify and run a real model
        if: ${{ !cancelled() }}
        run: make demo

  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install build cibuildwheel==4.4.0 uv
      # Building from the sdist shows that it is whole.
      - run: python -m build --sdist
      - run: python -m cibuildwheel --output-dir dist dist/*.tar.gz
      # cibuildwheel cannot test it: MLX needs a newer glibc than the image that builds it has.
      - name: Install the wheel, and convert a real model outside the checkout
        run: |
          uv tool install --python python --torch-backend cpu dist/*.whl
          cd "$RUNNER_TEMP"
          "$(uv tool dir --bin)/mlx-assay" convert HuggingFaceTB/SmolLM2-135M-Instruct --bits 4 -o out
      - uses: actions/upload-artifact@v5
        with:
          name: dist-${{ matrix.os }}
          path: dist/
          if-no-files-found: error
