//! The workspace's only `unsafe` code.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fs::File;
use std::sync::OnceLock;

use memmap2::Mmap;

pub(crate) fn map_file(file: &File) -> std::io::Result<Mmap> {
    // SAFETY: the map is read-only and lives only while tensors are copied out of it. Our own
    // writers replace files by renaming, which leaves a mapped file as it was.
    unsafe { Mmap::map(file) }
}

/// Has the C allocator keep freed memory for reuse, for the rest of the process.
///
/// By default it returns each large tensor to the kernel, which must then zero the same pages
/// again for the next one.
pub fn keep_freed_memory() {
    /// The largest threshold that glibc takes. Larger blocks still go back to the kernel.
    const LARGEST_KEPT_BLOCK: i32 = 32 << 20;
    // SAFETY: these only tune the allocator, under its own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK);
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
    }
}

/// Loads libtorch's CUDA half, or says why it isn't there.
///
/// The linker drops that library, as nothing names its symbols. Loading it here also lets one
/// binary serve machines with and without a GPU. It must come before libtorch's first CUDA query,
/// whose answer libtorch keeps.
pub(crate) fn load_cuda() -> Result<(), &'static str> {
    static OUTCOME: OnceLock<Result<(), String>> = OnceLock::new();
    let outcome = OUTCOME.get_or_init(|| {
        let flags = libc::RTLD_LAZY | libc::RTLD_GLOBAL;
        // SAFETY: the name is a C string, and the library is never unloaded.
        if !unsafe { libc::dlopen(c"libtorch_cuda.so".as_ptr(), flags) }.is_null() {
            return Ok(());
        }
        // SAFETY: after a failed dlopen, dlerror gives this thread a C string, copied at once.
        Err(unsafe { CStr::from_ptr(libc::dlerror()) }
            .to_string_lossy()
            .into_owned())
    });
    outcome.as_ref().map(|_| ()).map_err(String::as_str)
}
