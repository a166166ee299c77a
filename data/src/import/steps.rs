//! guardsmith's own format, so that files of steps can be checked, joined and cleaned.

use std::collections::HashMap;

use serde::de::IgnoredAny;

use super::{Sink, Source};
use crate::Result;
use crate::files::{Lines, StepReader};

/// Either required field is enough: a faulty first step must be reported, not passed over.
pub(super) fn recognises(source: &Source) -> bool {
    let line = source.first_line();
    match serde_json::from_str::<HashMap<String, IgnoredAny>>(&line) {
        Ok(fields) => fields.contains_key("request") || fields.contains_key("action"),
        Err(_) => line.starts_with('{') && line.contains("\"request\""),
    }
}

pub(super) fn read(source: Source, sink: &mut Sink) -> Result<()> {
    let path = source.path.clone();
    StepReader::new(Lines::new(&path, source.into_reader()))
        .try_for_each(|step| sink.add_step(step.map_err(|bad| bad.error)?))
}
