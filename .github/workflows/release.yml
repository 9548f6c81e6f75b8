# Builds the wheels of a tagged release, and attaches them to the workflow's run. It publishes nothing.
# This workflow has never been run, and rollbook has never been built on macOS.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: PyO3/maturin-action@v1
        with:
          args: --locked --release --out dist
          manylinux: "2_28"
          rust-toolchain: "1.95"
      - name: Install it in a new environment, and use it
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install dist/*.whl
          "$RUNNER_TEMP/venv/bin/python" -c "
          import rollbook
          store = rollbook.open('$RUNNER_TEMP/store')
          store.import_logs('data/trl-run/completions', run='trl')
          assert store.sql('select rollout_id from rollouts').num_rows == 1152"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: dist
