name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - {name: tests, command: .ci/run}
          - {name: packages, command: cargo xtask dist --prove}
    # The tests run Debian's etcd and containerd. The lab needs root, the machine's cgroups, loop devices, and a folder
    # that is on no overlay.
    container:
      image: rust:1.95-bookworm
      options: --privileged --cgroupns=host --init
      volumes:
        - /dev:/dev
        - /var/lib/evenkeel-lab:/var/lib/evenkeel-lab
    steps:
      - uses: actions/checkout@v4
        with:
          # `cargo install --git` cannot read a shallow clone.
          fetch-depth: 0
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: ${{ matrix.command }}
      - if: matrix.name == 'packages'
        uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/dist
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: logs-of-${{ matrix.name }}
          path: target/tmp/failures
          if-no-files-found: ignore
