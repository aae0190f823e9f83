name: Build

on:
  push:
    branches: [main]
  pull_request:
  release:
    types: [published]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  lint:
    strategy:
      fail-fast: false
      matrix:
        # Each system has code that the others do not compile.
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install stable --profile minimal --component clippy,rustfmt --no-self-update && rustup default stable
      - uses: Swatinem/rust-cache@v2
      - run: cargo fmt --all --check
      - run: cargo clippy --workspace --all-targets --locked -- -D warnings

  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install stable --profile minimal --no-self-update && rustup default stable
      - uses: Swatinem/rust-cache@v2
      - run: cargo test --workspace --locked
      - name: Build and pack the binary
        run: |
          if [ "$RUNNER_OS" = Linux ]; then
            python3 -m venv "$RUNNER_TEMP/zig"
            "$RUNNER_TEMP/zig/bin/pip" install --requirement packaging/requirements.txt
            binary=$(PATH=$RUNNER_TEMP/zig/bin:$PATH packaging/linux)
          else
            cargo build --release --locked
            binary=target/release/surefoot
            [ "$RUNNER_OS" != Windows ] || binary+=.exe
          fi
          "$binary" --version
          packaging/pack archive dist "$(rustc --print host-tuple)" "$binary"
      - uses: actions/upload-artifact@v4
        with:
          name: surefoot-${{ matrix.os }}
          path: dist/*
          if-no-files-found: error

  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --out dist
          manylinux: "2_28"
      - uses: actions/setup-python@v6
        with:
          python-version: "3.10"
      - run: pip install dist/*.whl && surefoot doctor --device cpu
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*
          if-no-files-found: error

  attach:
    if: github.event_name == 'release'
    needs: [test, wheel]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - name: Attach the binaries, their installers and the wheels to the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          TAG: ${{ github.event.release.tag_name }}
        run: |
          packaging/pack installers dist "$GITHUB_SERVER_URL/$GH_REPO/releases/download/$TAG"
          gh release upload "$TAG" dist/* --clobber
