//! Tells the binary where to find libtorch.

#[path = "../build/rpath.rs"]
mod rpath;

/// scripts/package sets this, for a binary that names no folder of the machine that built it.
const RELOCATABLE: &str = "GUARDSMITH_RELOCATABLE";

fn main() {
    println!("cargo:rerun-if-env-changed={RELOCATABLE}");
    match std::env::var_os(RELOCATABLE) {
        Some(_) => println!("cargo:rustc-link-arg=-Wl,-rpath,$ORIGIN/libtorch/lib"),
        None => rpath::main(),
    }
}
