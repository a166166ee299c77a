# Sourced by the other scripts. Checks the tools, provides libtorch, and sets $root and $cache.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
. "$root/scripts/libtorch.sh"

# Prints the bin folder of a cached virtual environment that holds scripts/requirements/$1.txt.
python_environment() {
  local requirements=$root/scripts/requirements/$1.txt folder=$cache/python-$1
  if ! cmp -s "$requirements" "$folder/requirements.txt"; then
    echo "Installing the Python packages of $requirements into $folder" >&2
    python3 -m venv "$folder" >&2 ||
      fail "Python can't make a virtual environment. On Debian or Ubuntu, install python3-venv."
    "$folder/bin/pip" install --quiet --no-compile --requirement "$requirements" >&2 ||
      fail "pip could not install $requirements. Mend the fault above and run this again."
    cp "$requirements" "$folder/requirements.txt"
  fi
  echo "$folder/bin"
}

build_guardsmith() {
  (cd "$root" && cargo build --release --locked --workspace)
  guardsmith=$(cd "$root" && realpath "${CARGO_TARGET_DIR:-target}/release/guardsmith")
}

need cargo "Install Rust 1.95 or later from https://rustup.rs."
need "${CXX:-c++}" "Install a C++ compiler (on Debian or Ubuntu, g++)."

libtorch=$(find_libtorch)
# Cargo finds it by the link below, and builds tch once whether or not LIBTORCH is set.
unset LIBTORCH

# .cargo/config.toml names this link, so that plain cargo commands find the same copy.
if [ "$(readlink "$root/.libtorch" || true)" != "$libtorch" ]; then
  ln -sfn "$libtorch" "$root/.libtorch"
  # Cargo can't see that the link has moved, and binaries hold the folder that it led to.
  touch "$root/build/rpath.rs"
fi
