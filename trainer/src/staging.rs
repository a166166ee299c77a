//! Folders that appear whole or not at all.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// Names `path` in a failure of the file system.
pub(crate) fn at<T>(path: &Path, result: io::Result<T>) -> Result<T> {
    result.map_err(|cause| guardsmith_data::Error::io(path, cause).into())
}

/// Whether anything but an empty folder is at `path`.
pub(crate) fn is_occupied(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
        && !fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none())
}

/// A hidden folder beside its destination. Dropped without a commit, it is removed.
pub(crate) struct StagedFolder {
    path: PathBuf,
    destination: PathBuf,
}

impl StagedFolder {
    pub(crate) fn beside(destination: &Path) -> Result<Self> {
        let path = hidden_sibling(destination, "partial")?;
        // One is left over only if a process was killed while it wrote.
        remove_if_present(&path)?;
        at(&path, fs::create_dir_all(&path))?;
        Ok(Self {
            path,
            destination: destination.to_owned(),
        })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Syncs the files and gives the folder its name, in place of any that had it.
    pub(crate) fn commit(self) -> Result<()> {
        for entry in at(&self.path, fs::read_dir(&self.path))? {
            let file = at(&self.path, entry)?.path();
            at(&file, File::open(&file).and_then(|file| file.sync_all()))?;
        }
        let replaced = set_aside(&self.destination)?;
        at(&self.destination, fs::rename(&self.path, &self.destination))?;
        // This makes the names outlast a power cut, on the file systems that can sync a folder.
        for folder in [self.destination.clone(), self.destination.join("..")] {
            let _ = File::open(folder).and_then(|folder| folder.sync_all());
        }
        remove_if_present(&replaced)
    }
}

impl Drop for StagedFolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}

/// Removes a folder, such that no part of it is ever left under its name.
pub(crate) fn remove_folder(path: &Path) -> Result<()> {
    remove_if_present(&set_aside(path)?)
}

fn set_aside(path: &Path) -> Result<PathBuf> {
    let aside = hidden_sibling(path, "removed")?;
    if path.exists() {
        remove_if_present(&aside)?;
        at(path, fs::rename(path, &aside))?;
    }
    Ok(aside)
}

fn remove_if_present(path: &Path) -> Result<()> {
    if path.exists() {
        at(path, fs::remove_dir_all(path))
    } else {
        Ok(())
    }
}

fn hidden_sibling(path: &Path, suffix: &str) -> Result<PathBuf> {
    let name = path
        .file_name()
        .ok_or_else(|| Error::input(format!("{}: name a new folder to write", path.display())))?;
    Ok(path.with_file_name(format!(".{}.{suffix}", name.display())))
}
