# Runs the tests, and builds the wheels as artifacts of the run. Nothing is published.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # GitHub's runners have no nvcc, so this job leaves out the CUDA module and its tests.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run

  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - run: scripts/wheels
      - name: Check each wheel from outside the checkout
        working-directory: ${{ runner.temp }}
        run: |
          for wheel in "$GITHUB_WORKSPACE"/dist/*.whl; do
            pip install --no-cache-dir "$wheel"
            fastmc info
            fastmc check
          done
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-python-${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error
