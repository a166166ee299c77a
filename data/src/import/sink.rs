//! Where every importer's steps go: ids, shortcut removal, counting and writing.

use std::mem::swap;
use std::path::Path;

use rayon::prelude::*;

use super::ids::UniqueIds;
use super::{Converted, ImportOptions, ImportReport, PassedOver, asb};
use crate::files::AtomicFile;
use crate::json::{MAX_RECORD_BYTES, MAX_VALUE_DEPTH, depth};
use crate::message::printable;
use crate::{Error, Result, Step, Tool, Turn, tool_names};

/// All that one record gave.
pub(super) struct Yield {
    pub(super) place: String,
    pub(super) items: Vec<Converted>,
}

impl Yield {
    /// In steps, and so the most times that a part of the record is repeated.
    pub(super) fn longest_run(&self) -> usize {
        let steps = self.items.iter().map(|item| match item {
            Converted::Run(run) => run.steps.len(),
            Converted::Step(_) => 1,
        });
        steps.max().unwrap_or(0)
    }
}

pub(super) struct Sink<'a> {
    file: AtomicFile,
    options: &'a ImportOptions,
    run_ids: UniqueIds,
    step_ids: UniqueIds,
    report: ImportReport,
}

impl<'a> Sink<'a> {
    pub(super) fn create(out: &Path, options: &'a ImportOptions) -> Result<Self> {
        Ok(Self {
            file: AtomicFile::create(out)?,
            options,
            run_ids: UniqueIds::default(),
            step_ids: UniqueIds::default(),
            report: ImportReport::default(),
        })
    }

    pub(super) fn add(&mut self, mut batch: Vec<Result<Yield>>) -> Result<()> {
        let records = batch.iter_mut().flatten();
        let items = records.flat_map(|record| &mut record.items);
        items.for_each(|item| self.name(item));
        let remove_shortcuts = self.options.remove_shortcuts;
        let encoded = batch.into_par_iter().map(|record| {
            let Yield { place, mut items } = record?;
            let lines = encode(&mut items, remove_shortcuts).map_err(|error| error.at(place))?;
            Ok((items, lines))
        });
        for record in encoded.collect::<Vec<Result<_>>>() {
            match record {
                Ok((items, lines)) => {
                    items.iter().for_each(|item| self.report.count(item));
                    self.file.write(&lines)?;
                }
                Err(error) if self.options.skip_invalid && error.is_bad_input() => {
                    self.report.invalid.push(error.to_string());
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn name(&mut self, item: &mut Converted) {
        match item {
            Converted::Step(step) => self.make_unique(step),
            Converted::Run(run) => {
                let trajectory = self.run_ids.claim(&run.id);
                for (step, number) in run.steps.iter_mut().zip(1_usize..) {
                    step.id = Some(format!("{trajectory}/{number}"));
                    let source = run.source.as_str().into();
                    step.meta.shift_insert(0, "source".into(), source);
                    step.meta
                        .insert("trajectory".into(), trajectory.as_str().into());
                    self.make_unique(step);
                }
            }
        }
    }

    fn make_unique(&mut self, step: &mut Step) {
        if let Some(id) = &mut step.id {
            let unique = self.step_ids.claim(id);
            self.report.renamed_ids += usize::from(unique != *id);
            *id = unique;
        }
    }

    pub(super) fn finish(self, files: usize, passed_over: Vec<PassedOver>) -> Result<ImportReport> {
        let report = ImportReport {
            files,
            passed_over,
            ..self.report
        };
        if report.steps == 0 {
            return Err(nothing_found(&report));
        }
        self.file.commit()?;
        Ok(report)
    }
}

fn nothing_found(report: &ImportReport) -> Error {
    let mut message = String::from("found no tool calls to import; check the paths");
    let mut sources = report.by_source.values();
    if let Some(error) = report.invalid.first() {
        message += &format!(". Skipped {error}");
    } else if let Some(reason) = sources.find_map(|source| source.left_out.keys().next()) {
        message += &format!(". Left out: {reason}");
    } else if let Some(file) = report.passed_over.first() {
        message += &format!(". Passed over {}: {}", printable(&file.path), file.reason);
    }
    Error::input(message)
}

/// The steps as lines of JSON. Their bulk is freed here, on the worker's thread.
fn encode(items: &mut [Converted], remove_shortcuts: bool) -> Result<Vec<u8>> {
    let mut lines = Vec::new();
    for item in items {
        let (steps, mut tools) = match item {
            Converted::Run(run) => (run.steps.as_mut_slice(), std::mem::take(&mut run.tools)),
            Converted::Step(step) => {
                let tools = std::mem::take(&mut step.tools);
                (std::slice::from_mut(&mut **step), tools)
            }
        };
        check_depth(tools.iter().filter_map(|tool| tool.parameters.as_ref()))?;
        for step in steps {
            encode_step(step, &mut tools, remove_shortcuts, &mut lines)?;
            (step.tools, step.history) = Default::default();
        }
    }
    Ok(lines)
}

fn encode_step(
    step: &mut Step,
    tools: &mut Vec<Tool>,
    remove_shortcuts: bool,
    lines: &mut Vec<u8>,
) -> Result<()> {
    if remove_shortcuts {
        step.tools = tools.clone();
        // By source and not by format, so that steps imported earlier are cleaned alike.
        match step.source() {
            Some(asb::SOURCE) => asb::remove_shortcuts(step),
            _ => tool_names::restyle(step, tool_names::snake_case),
        }
        return write_line(step, lines);
    }
    // Lent, not copied: the tools are most of a step.
    swap(&mut step.tools, tools);
    let written = write_line(step, lines);
    swap(&mut step.tools, tools);
    written
}

/// Refuses a step that couldn't be read back.
fn write_line(step: &Step, lines: &mut Vec<u8>) -> Result<()> {
    let earlier = step.history.iter().filter_map(Turn::action);
    check_depth((earlier.chain([&step.action])).map(|action| &action.arguments))?;
    let start = lines.len();
    serde_json::to_writer(&mut *lines, step).map_err(|error| Error::input(error.to_string()))?;
    if lines.len() - start > MAX_RECORD_BYTES {
        let limit = MAX_RECORD_BYTES >> 20;
        let message = format!("one of its steps is over the limit of {limit} MiB; shorten it");
        return Err(Error::input(message));
    }
    lines.push(b'\n');
    Ok(())
}

fn check_depth<'a>(mut values: impl Iterator<Item = &'a serde_json::Value>) -> Result<()> {
    if values.any(|value| depth(value) > MAX_VALUE_DEPTH) {
        return Err(Error::input(format!(
            "arguments or parameters nest deeper than {MAX_VALUE_DEPTH} levels; flatten them"
        )));
    }
    Ok(())
}
