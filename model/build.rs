//! Compiles the C++ in `src/native`: a static library, and a shared one for what needs CUDA.

#[path = "../build/rpath.rs"]
mod rpath;

use std::env;
use std::path::{Path, PathBuf};

const SOURCES: &str = "src/native";
const CPU_SOURCES: [&str; 5] = [
    "operators.cpp",
    "gradient.cpp",
    "c10d.cpp",
    "kernels.cpp",
    "int8.cpp",
];
const AVX2_SOURCES: [&str; 4] = ["attend.cpp", "bytes.cpp", "pointwise.cpp", "product.cpp"];

fn main() {
    rpath::main();
    let others = ["cuda.cpp", "shim.h", "kernels.h", "avx2", "include"];
    for name in CPU_SOURCES.iter().chain(&others) {
        println!("cargo:rerun-if-changed={SOURCES}/{name}");
    }
    let libraries = env::var_os("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names its libraries");
    let torch = Path::new(&libraries).join("..");
    let torch = torch.canonicalize().expect("libtorch's folder exists");

    compiler(&torch)
        .files(CPU_SOURCES.map(|name| Path::new(SOURCES).join(name)))
        .compile("guardsmith_native");
    // Apart from the rest, which must run on any CPU.
    compiler(&torch)
        .files(AVX2_SOURCES.map(|name| Path::new(SOURCES).join("avx2").join(name)))
        .opt_level(3)
        .flags(["-mavx2", "-mfma", "-ffp-contract=fast", "-fno-math-errno"])
        .compile("guardsmith_avx2");
    // The linker must meet these after the library that needs them.
    println!("cargo:rustc-link-lib=torch_cpu\ncargo:rustc-link-lib=c10");

    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    compile_cuda(&torch, &out.join("cuda.so"));
}

fn compiler(torch: &Path) -> cc::Build {
    let mut build = cc::Build::new();
    build
        .cpp(true)
        .std("c++17")
        .opt_level(1)
        .debug(false)
        .warnings(false)
        .include(Path::new(SOURCES).join("include"))
        .include(torch.join("include"))
        .include(torch.join("include/torch/csrc/api/include"));
    build
}

/// Its symbols are left for libtorch_cuda to supply at run time, so it needs CUDA's headers but
/// none of its libraries. Without the headers the file is empty.
fn compile_cuda(torch: &Path, library: &Path) {
    // Where pip puts them, beside `torch`. A plain install of PyTorch has `crt` only within Triton.
    let folders = [
        "nvidia/cu13/include",
        "nvidia/nccl/include",
        "triton/backends/nvidia/include",
    ]
    .map(|folder| torch.with_file_name(folder));
    let missing = ["cuda_runtime.h", "crt/host_config.h", "nccl.h"]
        .into_iter()
        .find(|header| !folders.iter().any(|folder| folder.join(header).is_file()));
    if let Some(header) = missing {
        println!(
            "cargo:warning=building without NCCL, as {header} is not beside {}; scripts/run fetches it",
            torch.display()
        );
        return std::fs::write(library, []).expect("OUT_DIR is writable");
    }
    let mut command = compiler(torch)
        .includes(folders)
        .get_compiler()
        .to_command();
    let object = library.with_extension("o");
    command.arg("-c").arg(Path::new(SOURCES).join("cuda.cpp"));
    let mut link = compiler(torch).get_compiler().to_command();
    link.args(["-shared", "-s"]).arg(&object);
    for step in [command.arg("-o").arg(&object), link.arg("-o").arg(library)] {
        assert!(
            step.status().is_ok_and(|status| status.success()),
            "{step:?}"
        );
    }
}
