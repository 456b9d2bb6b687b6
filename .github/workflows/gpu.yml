name: GPU

# No event of a pull request may start this: it would run a stranger's code on these hosts.
# docs/ci.md has the runner group's settings, which stop a pull request that edits this file.
on:
  push:
    branches: [main]
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  gpu:
    name: ${{ matrix.architecture }}, ${{ matrix.host }}
    # Without runners, as in a fork, the jobs would wait for a day and fail.
    if: vars.GPU_RUNNERS == 'true' && github.ref == 'refs/heads/main'
    strategy:
      fail-fast: false
      matrix:
        architecture: [ampere, ada, hopper]
        host: [one-gpu, several-gpus]
    runs-on:
      group: gpu
      labels: [self-hosted, "${{ matrix.architecture }}", "${{ matrix.host }}"]
    timeout-minutes: 180
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          # Keeps the build of Burn.
          clean: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: nvidia-smi

      - name: Tests
        run: cargo xtask test --locked
        env:
          DSV_REQUIRE_CUDA: "1"

      - name: Pipeline
        run: |
          cargo xtask pipeline --device cuda --model small --size 16x128x128 --steps 40 \
            --density 0.125 --out "$RUNNER_TEMP/run"

      - name: The same run on two GPUs
        if: matrix.host == 'several-gpus'
        run: cargo run --release -- train --out "$RUNNER_TEMP/run" --resume --steps 60 --ranks 2

      - name: Drop-in example
        if: matrix.host == 'one-gpu'
        run: cargo xtask drop-in --device cuda

      - name: Benchmark ratios
        if: matrix.host == 'one-gpu'
        run: |
          cargo xtask bench --suite headline --peers cudnn,flex --out "$RUNNER_TEMP/bench" |
            tee --append "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.architecture }}-${{ matrix.host }}
          if-no-files-found: ignore
          path: |
            ${{ runner.temp }}/run/metrics.jsonl
            ${{ runner.temp }}/run/*.gif
            ${{ runner.temp }}/bench/attention.*
