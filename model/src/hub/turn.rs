//! One process at a time downloads a model, and the others that share its cache wait.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};

use super::client::tell;
use crate::{Error, Result};

/// Runs `download` once no other process is fetching `id`. It should look in the cache first.
pub(super) fn in_turn<T>(id: &str, download: impl FnOnce() -> Result<T>) -> Result<T> {
    // Where this can't be made or locked, hf-hub says what is wrong with the cache.
    let Ok(mut lock) = open_lock(id) else {
        return download();
    };
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        tell(&format!("waiting for another process to download {id}"));
        let _ = lock.lock();
        // Otherwise each of many ranks would sit through the same time-outs, one after another.
        let failure = io::read_to_string(&lock).unwrap_or_default();
        if !failure.is_empty() {
            return Err(Error::System(failure));
        }
    }
    let _ = lock.set_len(0);
    download().inspect_err(|error| {
        if !error.is_bad_input() {
            let _ = lock.write_all(error.to_string().as_bytes());
        }
    })
}

/// The system releases it when the process ends, however it ends.
fn open_lock(id: &str) -> io::Result<File> {
    let locks = hf_hub::resolve_cache_dir().join(".locks");
    let folder = locks.join(format!("models--{}", id.replace('/', "--")));
    fs::create_dir_all(&folder)?;
    let mut options = File::options();
    options.read(true).append(true).create(true);
    options.open(folder.join("guardsmith.lock"))
}
