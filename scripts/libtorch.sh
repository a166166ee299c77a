# Sourced by setup.sh, and by the tarball's installer. Sets $cache, and can provide libtorch.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/guardsmith

fail() {
  echo "error: $1" >&2
  exit 2
}

need() {
  command -v "$1" >/dev/null || fail "$1 was not found. $2"
}

# Prints the folder of libtorch: $LIBTORCH if it is set, or else a copy in the cache.
find_libtorch() {
  if [ -n "${LIBTORCH:-}" ]; then
    [ -f "$LIBTORCH/lib/libtorch_cpu.so" ] ||
      fail "LIBTORCH is $LIBTORCH, which has no lib/libtorch_cpu.so. Point it at the \`torch\` folder of PyTorch 2.11.0, or unset it."
    grep -qs '"2\.11\.' "$LIBTORCH/include/torch/headeronly/version.h" ||
      fail "LIBTORCH is $LIBTORCH, which is not version 2.11 with its headers. Point it at that version, or unset it."
    realpath "$LIBTORCH"
  else
    need python3 "Install Python 3 with pip, or set LIBTORCH to the \`torch\` folder of PyTorch 2.11.0."
    python3 "$(dirname "${BASH_SOURCE[0]}")/fetch_libtorch.py" "$cache"
  fi
}
