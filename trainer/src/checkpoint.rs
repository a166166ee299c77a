//! All that a run needs to go on from a step, or to be exported there.

mod series;
mod sft_model;
mod shards;
mod state;

use std::path::{Path, PathBuf};

use guardsmith_model::tensor_file::TensorFile;
use guardsmith_model::{ModelFolder, NamedTensors, Ranks};

pub(crate) use series::Series;
pub(crate) use sft_model::SftModel;
use shards::Part;
use state::State;
pub(crate) use state::{Origins, Position, Summary, ValidationScore};

use crate::optimizer::ZeroAdamW;
use crate::process_group::ProcessGroup;
use crate::{Config, Error, Result, parent};

const STATE: &str = "checkpoint.json";
const CONFIG: &str = "config.toml";

/// A checkpoint on disk. Its tensors are read only when asked for.
pub(crate) struct Checkpoint {
    folder: PathBuf,
    state: State,
    pub(crate) config: Config,
}

/// Why a checkpoint can't be used.
pub(crate) enum Unusable {
    /// A file is missing or isn't what was written, so an older checkpoint may take its place.
    Damaged(String),
    /// It may well be whole: its format is newer, say, or it can't be read just now.
    Refused(Error),
}

impl Checkpoint {
    /// Opens a folder that a user named, and checks what an export reads.
    pub(crate) fn open_for_export(folder: &Path) -> Result<Self> {
        if !folder.join(STATE).is_file() {
            return Err(Error::input(format!(
                "{} has no {STATE}; name a run, or a folder of its checkpoints such as RUN/checkpoints/step-000050",
                folder.display()
            )));
        }
        let checkpoint = Self::open(folder)?;
        for writer in 0..checkpoint.state.ranks.get() {
            checkpoint.verify(Part::Weights, writer)?;
        }
        Ok(checkpoint)
    }

    /// Opens the folder and checks this rank's share of its files. On as many ranks as wrote it,
    /// those are the ones that the rank will read.
    pub(crate) fn open_on(folder: &Path, ranks: &Ranks) -> std::result::Result<Self, Unusable> {
        let checkpoint = Self::open(folder)?;
        for writer in (ranks.rank()..checkpoint.state.ranks.get()).step_by(ranks.count()) {
            checkpoint.verify(Part::Weights, writer)?;
            checkpoint.verify(Part::Moments, writer)?;
        }
        Ok(checkpoint)
    }

    fn open(folder: &Path) -> std::result::Result<Self, Unusable> {
        let state = State::read(folder)?;
        state.verify(folder, CONFIG)?;
        let config = Config::read(&folder.join(CONFIG), &[]).map_err(|error| {
            match state.has_checksums() {
                true => Unusable::Refused(error),
                false => Unusable::Damaged(error.to_string()),
            }
        })?;
        Ok(Self {
            folder: folder.to_owned(),
            state,
            config,
        })
    }

    fn verify(&self, part: Part, writer: usize) -> std::result::Result<(), Unusable> {
        let name = part.file_name(writer, self.state.ranks.get());
        self.state.verify(&self.folder, &name)?;
        match TensorFile::open(&self.folder.join(name)) {
            Ok(_) => Ok(()),
            Err(error) => Err(Unusable::Damaged(error.to_string())),
        }
    }

    pub(crate) fn position(&self) -> Position {
        self.state.summary.position
    }

    pub(crate) fn origins(&self) -> &Origins {
        &self.state.summary.origins
    }

    pub(crate) fn validation(&self) -> Option<&ValidationScore> {
        self.state.summary.validation.as_ref()
    }

    /// Tells two checkpoints of one step apart. None in version 1, which has no checksums.
    pub(crate) fn weights_fingerprint(&self) -> Option<String> {
        let (writers, mut hasher) = (self.state.ranks.get(), blake3::Hasher::new());
        for writer in 0..writers {
            let name = Part::Weights.file_name(writer, writers);
            hasher.update(self.state.checksum_of(&name)?.as_bytes());
        }
        Some(hasher.finalize().to_string())
    }

    /// Whether its weights replace the adapter of `start`, the model that its run started from.
    pub(crate) fn continues_adapter(&self, start: &ModelFolder) -> Result<bool> {
        Ok(self.origins().inherits && parent::continues_adapter(&self.config, start)?)
    }

    /// Puts the trained weights and the optimiser's state back, whatever number of ranks saved them.
    pub(crate) fn restore(&self, world: &ProcessGroup, optimizer: &mut ZeroAdamW) -> Result<()> {
        let writers = self.state.ranks.get();
        world.agree(shards::restore(
            &self.folder,
            writers,
            optimizer.shards(),
            &world.ranks,
        ))?;
        optimizer.updates = self.state.summary.optimizer_updates;
        optimizer.publish()
    }

    /// Overwrites `weights` with the trained ones of their names.
    pub(crate) fn read_weights(&self, weights: &NamedTensors) -> Result<()> {
        shards::read_whole(&self.folder, self.state.ranks.get(), weights)
    }
}

impl From<Unusable> for Error {
    fn from(unusable: Unusable) -> Self {
        match unusable {
            Unusable::Damaged(damage) => Self::input(format!(
                "the checkpoint is damaged: {damage}; copy it again, or name another"
            )),
            Unusable::Refused(error) => error,
        }
    }
}
