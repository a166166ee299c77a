//! TensorBoard events. The library panics on any I/O error, and none of that gets past here.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use serde_json::Value;
use tensorboard_rs::summary_writer::SummaryWriter;

use crate::Result;
use crate::staging::remove_folder;

pub(super) struct TensorBoard(Option<SummaryWriter>);

impl TensorBoard {
    /// Starts afresh. The events repeat `metrics.jsonl`, and old ones would show redone steps twice.
    pub(super) fn create(folder: &Path) -> Result<Self> {
        remove_folder(folder)?;
        Ok(Self(catch_unwind(|| SummaryWriter::new(folder)).ok()))
    }

    /// Writes the numbers of a metrics record. False if that failed.
    pub(super) fn write(&mut self, record: &Value) -> bool {
        let (Some(writer), Some(fields), Some(step)) =
            (&mut self.0, record.as_object(), record["step"].as_u64())
        else {
            return false;
        };
        let write = || {
            for (name, value) in fields.iter().filter(|(name, _)| *name != "step") {
                if let Some(value) = value.as_f64() {
                    writer.add_scalar(name, value as f32, step as usize);
                }
            }
            writer.flush();
        };
        catch_unwind(AssertUnwindSafe(write)).is_ok()
    }
}

impl Drop for TensorBoard {
    fn drop(&mut self) {
        let writer = AssertUnwindSafe(self.0.take());
        let _ = catch_unwind(move || drop(writer));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_that_cannot_be_made_is_reported_and_does_not_unwind() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut tensorboard = TensorBoard::create(&file.path().join("events")).unwrap();
        assert!(!tensorboard.write(&serde_json::json!({"step": 1, "reward": 0.5})));
    }
}
