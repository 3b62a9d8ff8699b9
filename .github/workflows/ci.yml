name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", resolution: lowest-direct }
          - { python: "3.14", resolution: highest }
    env:
      UV_PYTHON: ${{ matrix.python }}
      UV_RESOLUTION: ${{ matrix.resolution }}
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v5
      - run: .ci/run

  # The other tests depend on Linux: its packages, its /proc and fork.
  others:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: macos-latest, compiled: tests/tracing tests/learners }
          - { system: windows-latest, compiled: "" }
    env:
      UV_PYTHON: "3.12"
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v5
      - run: uv run recipes/sac_dmc.py --steps 4k --no-video --run-dir runs/first
      - run: uv run recipes/sac_dmc.py --resume runs/first --steps 5k
      - run: uv run tdrl eval runs/first --episodes 2
      - run: uv run pytest tests/functional tests/objectives ${{ matrix.compiled }}
