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

/// Tunes memory for a process that makes and frees large tensors. Call it first in `main`; once
/// there are other threads it does nothing.
///
/// By default each large tensor goes back to the kernel, which must fault in and zero the same
/// pages, 4 KB at a time, for the next one.
pub fn tune_allocator() {
    const HUGE_PAGES: &str = "THP_MEM_ALLOC_ENABLE";
    if !std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1) {
        return;
    }
    // SAFETY: mallopt only tunes the allocator, and no other thread can be reading the environment.
    unsafe {
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
        // libtorch warns if it is asked for huge pages on a kernel that has none.
        if std::env::var_os(HUGE_PAGES).is_none()
            && std::path::Path::new("/sys/kernel/mm/transparent_hugepage").exists()
        {
            std::env::set_var(HUGE_PAGES, "1");
        }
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
