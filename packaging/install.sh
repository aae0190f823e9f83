#!/bin/sh
# Installs Surefoot for this user, on Linux or macOS. It needs no root, and changes no file but the binary.
#
#   SUREFOOT_INSTALL_DIR    where the binary goes; ~/.local/bin by default
#   SUREFOOT_DOWNLOAD_URL   a mirror of the release's files
set -eu

# packaging/pack fills these in.
release='@URL@'
checksums='@CHECKSUMS@'

fail() {
  echo "error: cannot install Surefoot: $1" >&2
  exit 1
}

has() {
  command -v "$1" >/dev/null 2>&1
}

target() {
  case "$(uname -s) $(uname -m)" in
  "Linux x86_64") echo x86_64-unknown-linux-gnu ;;
  "Linux aarch64" | "Linux arm64") echo aarch64-unknown-linux-gnu ;;
  "Darwin arm64") echo aarch64-apple-darwin ;;
  # A shell under Rosetta takes Apple's processor for Intel's.
  "Darwin x86_64") [ "$(sysctl -n hw.optional.arm64 2>/dev/null)" != 1 ] || echo aarch64-apple-darwin ;;
  esac
}

download() {
  if has curl; then
    curl --fail --silent --show-error --location --retry 3 --output "$2" "$1"
  elif has wget; then
    wget --quiet --output-document "$2" "$1"
  else
    fail "there is neither curl nor wget. Install one."
  fi
}

sha256() {
  if has sha256sum; then
    sha256sum <"$1"
  elif has shasum; then
    shasum -a 256 <"$1"
  else
    fail "there is neither sha256sum nor shasum to check the download with. Install one."
  fi
}

# All is in a function, so that a script which arrives cut short does nothing.
main() {
  name=surefoot-$(target) folder=${SUREFOOT_INSTALL_DIR:-$HOME/.local/bin}
  address=${SUREFOOT_DOWNLOAD_URL:-$release}/$name.tar.gz
  expected=$(echo "$checksums" | awk -v file="$name.tar.gz" '$2 == file { print $1 }')
  [ -n "$expected" ] || fail "this release has no binary for $(uname -s) on $(uname -m). Build it with cargo."

  mkdir -p "$folder" || fail "$folder cannot be made. Set SUREFOOT_INSTALL_DIR to another folder."
  # There, so that the binary takes its place in one step, and since /tmp may forbid running it.
  work=$(mktemp -d "$folder/.surefoot-XXXXXX") || fail "$folder cannot be written. Set SUREFOOT_INSTALL_DIR to another folder."
  trap 'rm -rf "$work"' EXIT
  trap 'exit 130' HUP INT TERM
  download "$address" "$work/archive" || fail "$address cannot be downloaded. Check the network."
  found=$(sha256 "$work/archive")
  [ "${found%% *}" = "$expected" ] || fail "$address has the wrong checksum, and was thrown away. Try again, or without a mirror."

  tar -xzf "$work/archive" -C "$work"
  version=$("$work/$name/surefoot" --version) || fail "the binary does not run here. On Linux it needs glibc 2.28 or later."
  mv -f "$work/$name/surefoot" "$folder/surefoot"
  echo "Installed $version as $folder/surefoot."
  case ":$PATH:" in
  *":$folder:"*) echo "Run surefoot to see the models that fit this machine." ;;
  *) echo "That folder is not on your PATH. Add this line to your shell's profile: export PATH=\"$folder:\$PATH\"" ;;
  esac
}

main
