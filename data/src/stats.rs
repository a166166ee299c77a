//! What a file of steps holds: labels, lengths, duplicates, and shortcuts to its labels.
//!
//! Counts are over every step. Lengths and shortcuts are over a seeded sample of each source's
//! distinct steps, so that files are read once and never held whole.

mod counts;
mod duplicates;
mod features;
mod held_out;
mod lengths;
mod shortcuts;
mod table;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;

pub use counts::{Counts, FlagCounts};
pub use duplicates::Duplicates;
pub use lengths::{Lengths, Spread};
pub use shortcuts::Shortcut;

use crate::files::StepReader;
use crate::prompt::PromptTemplate;
use crate::seed::Seed;
use crate::split::fingerprint;
use crate::{Error, Progress, Result, Step, shown};

/// Stands for a source or a domain that a step's meta doesn't give.
const UNNAMED: &str = "unknown";

/// Counts the tokens of a text.
pub type CountTokens<'a> = &'a (dyn Fn(&str) -> usize + Sync);

/// How steps are measured.
#[derive(Clone, Debug)]
pub struct StatsOptions {
    /// The most steps of a source to take lengths from and to search for shortcuts.
    pub sample: usize,
    /// The seed of that sample, and of the groups that are held out.
    pub seed: u64,
    /// The limit that lengths are compared with.
    pub max_tokens: usize,
    /// The least balanced accuracy at which a feature is reported as a shortcut.
    pub threshold: f64,
}

impl Default for StatsOptions {
    fn default() -> Self {
        Self {
            sample: 3000,
            seed: 0,
            max_tokens: PromptTemplate::default().max_tokens,
            threshold: 0.7,
        }
    }
}

/// The statistics of some files of steps.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Each file's counts, followed by those of its sources and their domains.
    pub counts: Vec<Counts>,
    /// Over all the files together.
    pub duplicates: Duplicates,
    /// Each source, over all the files together.
    pub by_source: BTreeMap<String, SourceStats>,
}

/// What a sample of one source's distinct steps shows.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SourceStats {
    /// The steps in the sample.
    pub sampled: usize,
    /// None without a tokenizer.
    pub tokens: Option<Lengths>,
    /// By label, the strongest first.
    pub shortcuts: Vec<Shortcut>,
}

/// Files of steps that have been read and counted.
pub struct Survey {
    options: StatsOptions,
    counts: Vec<Counts>,
    duplicates: Duplicates,
    /// For each source, the steps whose fingerprints draw the lowest numbers.
    samples: BTreeMap<String, BTreeMap<Seed, Step>>,
}

impl Survey {
    /// Reads each file once.
    pub fn read(files: &[PathBuf], options: StatsOptions, progress: &dyn Progress) -> Result<Self> {
        options.check()?;
        let (mut counts, mut copies) = (Vec::new(), duplicates::Copies::default());
        let mut samples: BTreeMap<String, BTreeMap<Seed, Step>> = BTreeMap::new();
        for (file, path) in files.iter().enumerate() {
            let steps = StepReader::open(path)?;
            progress.note(&format!("reading {}", shown(path)));
            let mut tally = counts::FileTally::default();
            for step in steps {
                let step = step.map_err(|bad| bad.error)?;
                let print = fingerprint(&step);
                tally.add(&step);
                copies.add(print, file, &step);
                let source = step.source().unwrap_or(UNNAMED).to_owned();
                let sample = samples.entry(source).or_default();
                let number = Seed::new(options.seed).with(print);
                sample.entry(number).or_insert(step);
                if sample.len() > options.sample {
                    sample.pop_last();
                }
            }
            counts.extend(tally.rows(&path.to_string_lossy()));
        }
        Ok(Self {
            options,
            counts,
            duplicates: copies.summary(),
            samples,
        })
    }

    /// Searches for shortcuts, and takes lengths if tokens can be counted.
    pub fn stats(
        self,
        count_tokens: Option<CountTokens>,
        progress: &dyn Progress,
    ) -> Result<Stats> {
        let mut by_source = BTreeMap::new();
        progress.start("measuring sources", 0, self.samples.len());
        for (source, sample) in self.samples {
            let steps: Vec<Step> = sample.into_values().collect();
            let measure = |count| Lengths::of(&steps, self.options.max_tokens, count);
            let stats = SourceStats {
                sampled: steps.len(),
                tokens: count_tokens.map(measure),
                shortcuts: shortcuts::search(&steps, &self.options),
            };
            by_source.insert(source, stats);
            progress.advance("");
        }
        progress.finish();
        Ok(Stats {
            counts: self.counts,
            duplicates: self.duplicates,
            by_source,
        })
    }
}

impl StatsOptions {
    fn check(&self) -> Result<()> {
        if self.sample == 0 {
            return Err(Error::input("--sample must be above 0"));
        }
        if !(0.5..=1.0).contains(&self.threshold) {
            return Err(Error::input("--threshold must be 0.5 to 1"));
        }
        Ok(())
    }
}

/// The trajectory of a step, if its meta names one.
fn trajectory(step: &Step) -> Option<String> {
    let name = step.meta.get("trajectory").filter(|name| !name.is_null());
    name.map(ToString::to_string)
}
