//! What an import did.

use std::fmt;

use serde::Serialize;

use crate::{RatingCounts, printable};

/// What was read, written and passed over.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ImportReport {
    /// Files read.
    pub files: usize,
    /// Runs of an agent in them. Files of steps have none.
    pub runs: usize,
    /// Runs that called no tool, and so gave no step.
    pub runs_without_calls: usize,
    /// Steps written.
    pub steps: usize,
    /// The same steps by rating.
    pub ratings: RatingCounts,
    /// Steps whose id was taken already and got a suffix.
    pub renamed_ids: usize,
    /// Files in folders that weren't read.
    pub passed_over: Vec<PassedOver>,
}

/// A file in a folder that wasn't read.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PassedOver {
    /// The file.
    pub path: String,
    /// Why.
    pub reason: String,
}

impl fmt::Display for ImportReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const LISTED: usize = 20;
        writeln!(f, "files        {}", self.files)?;
        if self.runs > 0 {
            let idle = self.runs_without_calls;
            writeln!(f, "runs         {} ({idle} called no tool)", self.runs)?;
        }
        write!(f, "steps        {} ({})", self.steps, self.ratings)?;
        if self.renamed_ids > 0 {
            write!(
                f,
                "\nrenamed ids  {} (repeats got a ~ suffix)",
                self.renamed_ids
            )?;
        }
        for PassedOver { path, reason } in self.passed_over.iter().take(LISTED) {
            // The mend after the semicolon is for those who name the file.
            let cause = reason.split(';').next().unwrap_or(reason);
            write!(f, "\npassed over  {}: {cause}", printable(path))?;
        }
        if self.passed_over.len() > LISTED {
            write!(f, "\npassed over  {} more", self.passed_over.len() - LISTED)?;
        }
        Ok(())
    }
}
