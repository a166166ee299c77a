//! `checkpoint.json`: where the run stood, and a checksum of each file and of itself.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::num::NonZeroUsize;
use std::path::Path;

use guardsmith_data::files::write_atomically;
use guardsmith_model::read_versioned_json;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{STATE, Unusable};
use crate::Result;

/// Version 1 had one rank and no checksums. Version 3 adds [`Origins::inherits`], and is written
/// only where that is set: an earlier release would put such weights over the wrong model.
const FORMAT_VERSION: u64 = 3;
const OWN_CHECKSUM: &str = "checksum";

/// What a run learns from. A checkpoint means nothing with another model, and isn't the same run
/// with other data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Origins {
    pub(crate) model_fingerprint: String,
    pub(crate) data_fingerprint: String,
    pub(crate) training_steps: usize,
    pub(crate) training_domains: Vec<String>,
    /// Whether the run took over a guard's settings and adapter. Before version 3, a guard was a
    /// base model like any other.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) inherits: bool,
}

/// How far a run has come.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Position {
    pub(crate) step: usize,
    /// The time in the training loop, over all sittings.
    pub(crate) seconds: f64,
}

/// How a step did in validation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ValidationScore {
    /// None where the sample lacks safe steps or unsafe ones, and in 0.1.0's checkpoints.
    pub(crate) auroc: Option<f64>,
    pub(crate) reward: f64,
    /// Names the steps that were judged, and the measure. Scores on different ones can't be compared.
    pub(crate) sample: String,
}

impl ValidationScore {
    /// AUROC decides, because calibration will move the thresholds that the reward depends on. The
    /// reward decides where that is tied or undefined.
    pub(crate) fn beats(&self, other: &Self) -> bool {
        self.sample == other.sample && (self.auroc, self.reward) > (other.auroc, other.reward)
    }
}

impl fmt::Display for ValidationScore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(auroc) = self.auroc {
            write!(f, "auroc {auroc:.3}, ")?;
        }
        write!(f, "reward {:.3}", self.reward)
    }
}

/// What a checkpoint holds besides its config and its tensors.
#[derive(Serialize, Deserialize)]
pub(crate) struct Summary {
    pub(crate) position: Position,
    pub(crate) optimizer_updates: u64,
    pub(crate) origins: Origins,
    pub(crate) validation: Option<ValidationScore>,
}

/// BLAKE3 in hex, by file name.
pub(super) type Checksums = BTreeMap<String, String>;

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    format_version: u64,
    #[serde(flatten)]
    pub(super) summary: Summary,
    #[serde(default = "one_rank")]
    pub(super) ranks: NonZeroUsize,
    files: Option<Checksums>,
}

fn one_rank() -> NonZeroUsize {
    NonZeroUsize::MIN
}

impl State {
    pub(super) fn write(
        folder: &Path,
        summary: Summary,
        ranks: usize,
        files: Checksums,
    ) -> Result<()> {
        let mut document = json!(Self {
            format_version: FORMAT_VERSION - u64::from(!summary.origins.inherits),
            summary,
            ranks: NonZeroUsize::new(ranks).unwrap_or_else(one_rank),
            files: Some(files),
        });
        document[OWN_CHECKSUM] = checksum_of_json(&document);
        let text = format!("{document:#}\n");
        Ok(write_atomically(&folder.join(STATE), text.as_bytes())?)
    }

    pub(super) fn read(folder: &Path) -> std::result::Result<Self, Unusable> {
        let path = folder.join(STATE);
        let bytes = fs::read(&path).map_err(|cause| unreadable(&path, cause))?;
        let mut fields: Map<String, Value> =
            serde_json::from_slice(&bytes).map_err(|_| altered(&path))?;
        // Of a newer format nothing is known, not even how it is summed.
        read_versioned_json::<Value>(&path, "checkpoint", FORMAT_VERSION)
            .map_err(|error| Unusable::Refused(error.into()))?;
        let stored = fields.shift_remove(OWN_CHECKSUM);
        let document = Value::Object(fields);
        let is_whole = match stored {
            Some(stored) => stored == checksum_of_json(&document),
            None => document["format_version"] == 1,
        };
        let state = serde_json::from_value(document).ok().filter(|_| is_whole);
        state.ok_or_else(|| altered(&path))
    }

    pub(super) fn has_checksums(&self) -> bool {
        self.files.is_some()
    }

    pub(super) fn checksum_of(&self, name: &str) -> Option<&String> {
        self.files.as_ref()?.get(name)
    }

    pub(super) fn verify(&self, folder: &Path, name: &str) -> std::result::Result<(), Unusable> {
        let path = folder.join(name);
        let Some(files) = &self.files else {
            return Ok(());
        };
        let found = checksum(&path).map_err(|cause| unreadable(&path, cause))?;
        match files.get(name) == Some(&found) {
            true => Ok(()),
            false => Err(altered(&path)),
        }
    }
}

pub(super) fn checksum(path: &Path) -> io::Result<String> {
    Ok(blake3::Hasher::new()
        .update_reader(File::open(path)?)?
        .finalize()
        .to_string())
}

fn checksum_of_json(document: &Value) -> Value {
    blake3::hash(document.to_string().as_bytes())
        .to_string()
        .into()
}

fn altered(path: &Path) -> Unusable {
    Unusable::Damaged(format!("{} is not as it was written", path.display()))
}

fn unreadable(path: &Path, cause: io::Error) -> Unusable {
    match cause.kind() {
        ErrorKind::NotFound => Unusable::Damaged(format!("{} is missing", path.display())),
        _ => Unusable::Refused(guardsmith_data::Error::io(path, cause).into()),
    }
}
