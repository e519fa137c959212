name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  upstream:
    name: ${{ matrix.task }} ${{ matrix.kubernetes }} on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        # The supported minor versions. Each stands for its newest patch.
        kubernetes: ["1.35", "1.36", "1.37"]
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        task: [test --all --upstream, conformance --kubernetes]
        include:
          - {kubernetes: "1.37", runner: ubuntu-24.04, task: conformance --upgrade-from 1.35 --kubernetes}
    # As in ci.yml: the lab needs root, the machine's cgroups, loop devices, and a directory that is on no overlay.
    container:
      image: rust:1.95-bookworm
      options: --privileged --cgroupns=host --init
      volumes:
        - /dev:/dev
        - /var/lib/evenkeel-lab:/var/lib/evenkeel-lab
    env:
      CARGO_INCREMENTAL: "0"
    steps:
      - uses: actions/checkout@v4
        with:
          # The released evenkeel is built from the history.
          fetch-depth: 0
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: cargo xtask ${{ matrix.task }} ${{ matrix.kubernetes }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: reports-of-job-${{ strategy.job-index }}
          path: |
            target/tmp/failures
            target/tmp/conformance/reports
          if-no-files-found: ignore
