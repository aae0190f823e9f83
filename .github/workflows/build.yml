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
        # The oldest Ubuntu, so that the binaries run with older C libraries.
        os: [ubuntu-22.04, ubuntu-22.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install stable --profile minimal --no-self-update && rustup default stable
      - uses: Swatinem/rust-cache@v2
      - run: cargo test --workspace --locked
      - run: cargo build --release --locked
      - name: Pack the binary
        run: |
          name=surefoot-$(rustc --print host-tuple)
          mkdir "$name" dist
          cp README.md LICENSE* "$name"
          if [ "$RUNNER_OS" = Windows ]; then
            cp target/release/surefoot.exe "$name"
            7z a "dist/$name.zip" "$name"
          else
            cp target/release/surefoot "$name"
            tar -czf "dist/$name.tar.gz" "$name"
          fi
          "$name/surefoot" --version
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
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - name: Attach the binaries and the wheels to the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          TAG: ${{ github.event.release.tag_name }}
        run: |
          sha256sum surefoot-* >SHA256SUMS
          gh release upload "$TAG" surefoot-* SHA256SUMS --clobber
