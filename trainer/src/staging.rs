//! Folders that appear whole or not at all.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

const PARTIAL: &str = "partial";
const REMOVED: &str = "removed";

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
        let path = Self::path_for(destination)?;
        // One is left over only if a process was killed while it wrote.
        remove_if_present(&path)?;
        at(&path, fs::create_dir_all(&path))?;
        Ok(Self {
            path,
            destination: destination.to_owned(),
        })
    }

    /// Where the folder for `destination` is staged, for other processes that write into it.
    pub(crate) fn path_for(destination: &Path) -> Result<PathBuf> {
        hidden_sibling(destination, PARTIAL)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Syncs the files and gives the folder its name, in place of any that had it.
    pub(crate) fn commit(self) -> Result<()> {
        sync_within(&self.path)?;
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

fn sync_within(folder: &Path) -> Result<()> {
    for entry in at(folder, fs::read_dir(folder))? {
        let path = at(folder, entry)?.path();
        match path.is_dir() {
            true => sync_within(&path)?,
            false => at(&path, File::open(&path).and_then(|file| file.sync_all()))?,
        }
    }
    Ok(())
}

/// Renames whatever is at `path` to the first of `NAME-old-1`, `NAME-old-2` and so on that is free.
pub(crate) fn keep_aside(path: &Path) -> Result<Option<PathBuf>> {
    let name = path.file_name().unwrap_or_default().display();
    let mut places = (1..).map(|number| path.with_file_name(format!("{name}-old-{number}")));
    let free = places.find(|place| place.symlink_metadata().is_err());
    let kept = free.filter(|_| is_occupied(path));
    if let Some(kept) = &kept {
        at(path, fs::rename(path, kept))?;
    }
    Ok(kept)
}

/// Removes a folder, such that no part of it is ever left under its name.
pub(crate) fn remove_folder(path: &Path) -> Result<()> {
    remove_if_present(&set_aside(path)?)
}

/// Removes the hidden folders that a killed process left in `parent`.
pub(crate) fn remove_leftovers(parent: &Path) -> Result<()> {
    for entry in fs::read_dir(parent).into_iter().flatten() {
        let entry = at(parent, entry)?;
        let path = entry.path();
        let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        let is_ours =
            (path.extension()).is_some_and(|suffix| suffix == PARTIAL || suffix == REMOVED);
        if is_hidden && is_ours && path.is_dir() {
            remove_if_present(&path)?;
        }
    }
    Ok(())
}

fn set_aside(path: &Path) -> Result<PathBuf> {
    let aside = hidden_sibling(path, REMOVED)?;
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
