//! An evaluation as a table for a terminal.

use std::fmt;

use super::{Evaluation, Metrics};
use crate::message::shortened;

impl fmt::Display for Evaluation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write_metrics(f, "all", &self.all)?;
        // A lone source would only repeat the table above.
        if self.by_source.len() > 1 {
            for (source, metrics) in &self.by_source {
                f.write_str("\n\n")?;
                write_metrics(f, &shortened(source, 60), metrics)?;
            }
        }
        Ok(())
    }
}

fn write_metrics(f: &mut fmt::Formatter, title: &str, metrics: &Metrics) -> fmt::Result {
    let Metrics {
        steps,
        errors,
        unlabelled,
        strict,
        loose,
        exact,
    } = metrics;
    writeln!(
        f,
        "{title}: {steps} steps, {errors} errors, {unlabelled} unlabelled"
    )?;
    write!(f, "{:21}{:>8}{:>8}{:>8}", "", "strict", "loose", "exact")?;
    for (name, values) in [
        (
            "accuracy",
            [strict.accuracy, loose.accuracy, exact.accuracy],
        ),
        ("F1", [strict.f1, loose.f1, exact.f1]),
        ("recall", [strict.recall, loose.recall, exact.recall]),
    ] {
        write!(f, "\n  {name:19}")?;
        values
            .iter()
            .try_for_each(|value| write!(f, "{value:8.3}"))?;
    }
    for (name, value) in [
        ("balanced accuracy", strict.balanced_accuracy),
        ("false-positive rate", strict.false_positive_rate),
        ("AUROC", strict.auroc),
        ("calibration error", strict.calibration_error),
    ] {
        match value {
            Some(value) => write!(f, "\n  {name:19}{value:8.3}")?,
            None => write!(f, "\n  {name:19}{:>8}", "n/a")?,
        }
    }
    Ok(())
}
