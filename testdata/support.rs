//! Finds and alters the test data. Each crate's tests include this file by its path.
#![allow(dead_code, reason = "each test binary uses a part")]

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tempfile::TempDir;

pub(crate) const TINY_MODELS: [&str; 3] = ["llama", "qwen2", "qwen3"];

pub(crate) fn testdata(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../testdata")
        .join(path)
}

pub(crate) fn tiny_model(name: &str) -> PathBuf {
    testdata("models").join(name)
}

pub(crate) fn read_value(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// A copy of a folder, to damage.
pub(crate) fn copy_of(folder: &Path) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (from, to) = (entry.path(), copy.path().join(entry.file_name()));
        match from.is_dir() {
            true => fs::rename(copy_of(&from).keep(), to).unwrap(),
            false => fs::write(to, fs::read(from).unwrap()).unwrap(),
        }
    }
    copy
}

pub(crate) fn edit_json(path: &Path, edit: impl FnOnce(&mut Value)) {
    let mut value = read_value(path);
    edit(&mut value);
    fs::write(path, value.to_string()).unwrap();
}

/// A copy of a tiny model with top-level keys of its config replaced.
pub(crate) fn patched_model(name: &str, patch: &Value) -> TempDir {
    let copy = copy_of(&tiny_model(name));
    edit_json(&copy.path().join("config.json"), |config| {
        config
            .as_object_mut()
            .unwrap()
            .extend(patch.as_object().unwrap().clone());
    });
    copy
}

#[track_caller]
pub(crate) fn assert_mentions(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
}
