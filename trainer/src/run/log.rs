//! A run's metrics and sample rollouts on disk.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use guardsmith_data::files::write_atomically;
use serde_json::{Value, json};

use super::tensorboard::TensorBoard;
use crate::staging::at;
use crate::{Progress, Result};

pub(super) type Metrics = BTreeMap<String, f64>;

pub(super) struct RunLog {
    metrics: JsonLines,
    rollouts: JsonLines,
    /// None once it has failed.
    tensorboard: Option<TensorBoard>,
}

impl RunLog {
    /// Forgets the steps after `last_step`, which the run is about to take again.
    pub(super) fn open(run: &Path, last_step: usize) -> Result<Self> {
        let (metrics, earlier) = JsonLines::open(run.join("metrics.jsonl"), last_step)?;
        let (rollouts, _) = JsonLines::open(run.join("rollouts.jsonl"), last_step)?;
        let mut tensorboard = TensorBoard::create(&run.join("tensorboard"))?;
        for record in &earlier {
            tensorboard.write(record);
        }
        Ok(Self {
            metrics,
            rollouts,
            tensorboard: Some(tensorboard),
        })
    }

    pub(super) fn write_metrics(
        &mut self,
        step: usize,
        metrics: &Metrics,
        progress: &dyn Progress,
    ) -> Result<()> {
        let mut record = json!({"step": step});
        for (name, value) in metrics {
            record[name] = json!(value);
        }
        if self
            .tensorboard
            .take_if(|tensorboard| !tensorboard.write(&record))
            .is_some()
        {
            progress.note("warning: TensorBoard's file can't be written; metrics.jsonl goes on");
        }
        self.metrics.append(&record)
    }

    pub(super) fn write_rollouts(&mut self, record: &Value) -> Result<()> {
        self.rollouts.append(record)
    }

    pub(super) fn sync(&self) -> Result<()> {
        [&self.metrics, &self.rollouts]
            .into_iter()
            .try_for_each(|lines| at(&lines.path, lines.file.sync_data()))
    }
}

struct JsonLines {
    path: PathBuf,
    file: File,
}

impl JsonLines {
    /// Keeps and returns the records up to `last_step`. A line that a kill cut short goes too.
    fn open(path: PathBuf, last_step: usize) -> Result<(Self, Vec<Value>)> {
        let bytes = if path.exists() {
            at(&path, fs::read(&path))?
        } else {
            Vec::new()
        };
        let records = bytes
            .split(|&byte| byte == b'\n')
            .filter_map(|line| serde_json::from_slice::<Value>(line).ok());
        let kept: Vec<Value> = records
            .filter(|record| {
                record["step"]
                    .as_u64()
                    .is_some_and(|step| step <= last_step as u64)
            })
            .collect();
        write_atomically(
            &path,
            kept.iter()
                .map(|record| format!("{record}\n"))
                .collect::<String>()
                .as_bytes(),
        )?;
        let file = at(&path, File::options().append(true).open(&path))?;
        Ok((Self { path, file }, kept))
    }

    fn append(&mut self, record: &Value) -> Result<()> {
        at(
            &self.path,
            self.file.write_all(format!("{record}\n").as_bytes()),
        )
    }
}
