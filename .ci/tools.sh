# shellcheck shell=bash
# Sourced by the scripts beside it: goes to the repository's root, installs tools, and runs stages.
#
# Tools and builds live outside the clone, so that a fresh clone finds them warm.
#   SUREFOOT_CI_TOOLS   default ~/.cache/surefoot-ci/tools
#   CARGO_TARGET_DIR    default ~/.cache/surefoot-ci/target
#   SUREFOOT_CI_CROSS   builds by the oldest supported Rust, default ~/.cache/surefoot-ci/cross

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

cache=${XDG_CACHE_HOME:-$HOME/.cache}/surefoot-ci
TOOLS=${SUREFOOT_CI_TOOLS:-$cache/tools}
CROSS=${SUREFOOT_CI_CROSS:-$cache/cross}
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target}
export PYTHONDONTWRITEBYTECODE=1
mkdir -p "$TOOLS"

# apt_install PACKAGE...
apt_install() {
  local states sudo=()
  states=$(dpkg-query --show --showformat '${db:Status-Status}\n' "$@" 2>&1 | sort -u) || true
  [[ $states != installed ]] || return 0
  [[ $EUID == 0 ]] || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

# conda_install NAME SPEC...: packages of conda-forge, in $TOOLS/NAME.
conda_install() {
  local prefix=$TOOLS/$1 verb=create
  shift
  ! grep -qsxF -- "$*" "$prefix/.installed" || return 0
  if ! command -v micromamba >/dev/null; then
    echo "micromamba is needed to install $*: see https://mamba.readthedocs.io" >&2
    return 1
  fi
  [[ ! -d $prefix/conda-meta ]] || verb=install
  micromamba "$verb" --quiet --yes --prefix "$prefix" --channel conda-forge "$@"
  echo "$*" >>"$prefix/.installed"
}

# pip_install NAME SPEC...: packages of PyPI, in the virtual environment $TOOLS/NAME.
pip_install() {
  local prefix=$TOOLS/$1
  shift
  if [[ ! -x $prefix/bin/pip ]]; then
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
    python3 -m venv "$prefix"
  fi
  "$prefix/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
}

# build_binary: sets SUREFOOT_BINARY to the command that the tests' build makes, unless it names one already.
build_binary() {
  [[ -z ${SUREFOOT_BINARY:-} ]] || return 0
  cargo test --workspace --no-run --quiet
  export SUREFOOT_BINARY=$CARGO_TARGET_DIR/debug/surefoot
}

# cross_cargo ARGUMENT...: cargo of the oldest supported Rust, which has the other targets' libraries.
cross_cargo() {
  conda_install rust194 rust=1.94.0 rust-src=1.94.0 \
    rust-std-{wasm32-unknown-unknown,aarch64-unknown-linux-gnu,aarch64-apple-darwin,x86_64-pc-windows-msvc}=1.94.0
  PATH=$TOOLS/rust194/bin:$PATH CARGO_TARGET_DIR=$CROSS \
    CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=cc cargo "$@"
}

# cross_clippy TARGET ARGUMENT...: lints for a target that there is no C compiler for. The build scripts of
# ring and zstd only compile C, which a check does not need, so they are overridden by their `links` names.
cross_clippy() {
  local target=$1 ring
  shift
  ring=$(grep -A 1 -xF 'name = "ring"' Cargo.lock | tail -n 1 | cut -d '"' -f 2 | tr . _)
  cross_cargo clippy --locked --keep-going --target "$target" \
    --config "target.$target.ring_core_${ring}_.rustc-link-lib=[]" \
    --config "target.$target.zstd.rustc-link-lib=[]" "$@" -- -D warnings
}

# named_tests TARGET... -- FILTER...: the workspace's tests whose names contain a FILTER. One that matches none is an
# error, where cargo would pass, so that a test cannot drop out by being renamed or moved.
named_tests() {
  local command=(cargo test --quiet --workspace) names filter
  while [[ $1 != -- ]]; do command+=("$1") && shift; done
  shift
  names=$("${command[@]}" -- --list)
  for filter in "$@"; do
    grep -qF -- "$filter" <<<"$names" || { echo "No test has $filter in its name." >&2 && return 1; }
  done
  "${command[@]}" -- "$@"
}

# run_stages STAGE...: runs the function stage_STAGE for each, even after a failure, then lists their times.
run_stages() {
  local stage start verdict lines=() status=0
  for stage in "$@"; do
    declare -F "stage_$stage" >/dev/null || { echo "There is no stage $stage." >&2 && return 2; }
  done
  for stage in "$@"; do
    echo "==== $stage"
    start=$SECONDS verdict=ok
    set +e
    (set -e && "stage_$stage") </dev/null
    # shellcheck disable=SC2181 # As a condition itself, the stage would go on after a failing command.
    [[ $? == 0 ]] || verdict=FAILED status=1
    set -e
    lines+=("$(printf '%-12s %5d s  %s' "$stage" $((SECONDS - start)) $verdict)")
    echo "==== ${lines[-1]}"
  done
  printf '%s\n' "" "${lines[@]}" "$(printf '%-12s %5d s' total $SECONDS)"
  return $status
}
