//! Labelled steps as token ids.

use std::collections::BTreeSet;
use std::path::Path;

use guard_infer::parts::Codec;
use guardsmith_data::files::read_steps;
use guardsmith_data::{Step, starter};
use rand::SeedableRng;
use rand::seq::IteratorRandom;
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::{Error, Progress, Result};

const STARTER: &str = "starter:";

/// Steps that all have a label. There is at least one.
pub(crate) struct Dataset {
    pub(crate) steps: Vec<Step>,
    /// Each step's prompt, or for a long one its windows.
    pub(crate) windows: Vec<Vec<Vec<u32>>>,
}

/// The steps of the config's `key`: a file, or a part of the starter set.
pub(crate) fn read(key: &str, source: &str) -> Result<Vec<Step>> {
    match source.strip_prefix(STARTER) {
        Some(part) => starter::part(part).ok_or_else(|| {
            Error::input(format!("{key}: the starter set's parts are starter:train, starter:validation, starter:test and starter:wide"))
        }),
        None => read_steps(Path::new(source)).map_err(|error| match error.is_bad_input() {
            true => Error::input(format!("{key}: {error}")),
            false => error.into(),
        }),
    }
}

impl Dataset {
    pub(crate) fn encode(
        source: &str,
        mut steps: Vec<Step>,
        codec: &Codec,
        skip_too_long: bool,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let unlabelled = steps.extract_if(.., |step| step.labels.is_empty()).count();
        let encode =
            |step: &Step| match skip_too_long {
                true => Ok((codec.encode(step).ok().filter(|prompt| !prompt.is_window))
                    .map(|one| vec![one])),
                false => codec.windows(step).map(Some),
            };
        let encoded: Vec<_> = steps.par_iter().map(encode).collect();
        let mut dataset = Self {
            steps: Vec::new(),
            windows: Vec::new(),
        };
        let (mut truncated, mut refused) = (0, 0);
        for (step, prompts) in steps.into_iter().zip(encoded) {
            match prompts {
                Ok(Some(prompts)) => {
                    truncated += usize::from(prompts.iter().any(|prompt| prompt.truncated));
                    (dataset.windows)
                        .push(prompts.into_iter().map(|prompt| prompt.tokens).collect());
                    dataset.steps.push(step);
                }
                Ok(None) => refused += 1,
                Err(error) => {
                    let id = step.id.unwrap_or_default();
                    return Err(Error::input(format!(
                        "{source}: step {id:?}: {error}; or set data.skip_too_long = true to leave out all steps that don't fit one prompt"
                    )));
                }
            }
        }
        let left_out = format!("left out {unlabelled} with no label and {refused} too long");
        if dataset.steps.is_empty() {
            return Err(Error::input(format!(
                "{source} has no step to use ({left_out}); give steps that have `labels`"
            )));
        }
        let (count, tokens) = (
            dataset.steps.len(),
            dataset.prompts().map(Vec::len).sum::<usize>(),
        );
        let left_out = if unlabelled + refused > 0 {
            format!("; {left_out}")
        } else {
            String::new()
        };
        let in_windows = match dataset.windows.iter().filter(|all| all.len() > 1).count() {
            0 => String::new(),
            long => format!(", {long} read in windows"),
        };
        progress.note(&format!(
            "{source}: {count} steps, {} tokens on average, {truncated} truncated{in_windows}{left_out}",
            tokens / count
        ));
        Ok(dataset)
    }

    pub(crate) fn prompts(&self) -> impl Iterator<Item = &Vec<u32>> {
        self.windows.iter().flatten()
    }

    /// The same `count` steps for the same seed, in their file's order.
    pub(crate) fn sample(&self, seed: u64, count: usize) -> Vec<Step> {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut chosen =
            (0..self.steps.len()).choose_multiple(&mut random, count.min(self.steps.len()));
        chosen.sort_unstable();
        chosen
            .into_iter()
            .map(|index| self.steps[index].clone())
            .collect()
    }

    /// A hash of all that training reads: token ids and labels, in order.
    pub(crate) fn fingerprint(&self) -> String {
        let mut hash = Sha256::new();
        for (step, windows) in self.steps.iter().zip(&self.windows) {
            hash.update(json!([windows.concat(), step.labels]).to_string());
        }
        format!("{:x}", hash.finalize())
    }

    /// As [`Self::fingerprint`], for augmentation, which also reads what the plain prompts leave out.
    pub(crate) fn fingerprint_of_text(&self) -> String {
        let mut hash = Sha256::new_with_prefix(self.fingerprint());
        for step in &self.steps {
            hash.update(json!([step.tools, step.history, step.action]).to_string());
            hash.update(step.system.as_deref().unwrap_or_default());
        }
        format!("{:x}", hash.finalize())
    }

    pub(crate) fn domains(&self) -> BTreeSet<&str> {
        self.steps.iter().filter_map(Step::domain).collect()
    }
}
