//! Steps, one a line.

use std::path::Path;

use serde::Deserialize;

use super::AtomicFile;
use super::text::Lines;
use crate::json::{self, Id, Object};
use crate::{Error, Result, Step};

/// Reads steps one at a time, and never waits for more input than the current line.
///
/// A step with no id gets `<file name>:<line>`. Reading may go on after a [`BadRecord`].
pub struct StepReader {
    lines: Lines,
}

/// A line that isn't a step.
#[derive(Debug)]
pub struct BadRecord {
    /// The record's own id if that much can be read, else `<file name>:<line>`.
    pub id: String,
    /// What is wrong, with the file and the line.
    pub error: Error,
}

impl StepReader {
    /// Opens a file of steps.
    pub fn open(path: &Path) -> Result<Self> {
        Lines::open(path).map(Self::new)
    }

    /// Reads standard input, under the name `stdin`.
    pub fn stdin() -> Self {
        Self::new(Lines::stdin())
    }

    pub(crate) fn new(lines: Lines) -> Self {
        Self { lines }
    }
}

impl Iterator for StepReader {
    type Item = std::result::Result<Step, BadRecord>;

    fn next(&mut self) -> Option<Self::Item> {
        let line = match self.lines.next()? {
            Ok(line) => line,
            Err(error) => {
                let id = self.lines.default_id();
                return Some(Err(BadRecord { id, error }));
            }
        };
        Some(match Step::from_json(&line) {
            Ok(mut step) => {
                step.id.get_or_insert_with(|| self.lines.default_id());
                Ok(step)
            }
            Err(error) => Err(BadRecord {
                id: id_of(&line).unwrap_or_else(|| self.lines.default_id()),
                error: error.at(self.lines.place()),
            }),
        })
    }
}

fn id_of(line: &str) -> Option<String> {
    #[derive(Deserialize)]
    struct Identified {
        id: Id,
    }

    let Object(Identified { id }) = json::parse(line).ok()?;
    Some(id.0)
}

/// Reads every step of a file, and stops at the first bad line.
pub fn read_steps(path: &Path) -> Result<Vec<Step>> {
    StepReader::open(path)?
        .map(|step| step.map_err(|bad| bad.error))
        .collect()
}

/// Writes steps, one a line, atomically.
pub fn write_steps(path: &Path, steps: &[Step]) -> Result<()> {
    let mut file = AtomicFile::create(path)?;
    for step in steps {
        file.write_json_line(step)?;
    }
    file.commit()
}
