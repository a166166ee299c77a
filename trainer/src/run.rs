//! A training run, from its config to its guard.

mod after_sft;
mod agreement;
mod examples;
mod folder;
mod inputs;
mod log;
mod records;
mod resume;
mod step;
mod tensorboard;
mod training;

use std::path::{Path, PathBuf};

use guardsmith_model::Decoder;

pub use folder::Existing;
pub(crate) use folder::RunFolder;
pub(crate) use inputs::Inputs;
use log::RunLog;

use crate::checkpoint::Checkpoint;
use crate::grpo::Learner;
use crate::launch::Team;
use crate::memory::Stage;
use crate::servers::Servers;
use crate::{Config, Error, Progress, Result, export};

/// What the steps of one sitting work with.
struct Run<'a> {
    team: &'a Team,
    inputs: &'a Inputs,
    learner: Learner,
    servers: Option<Servers<'a>>,
    /// The next step's examples, if servers are already at work on them.
    upcoming: Option<Vec<examples::Example<'a>>>,
    folder: &'a RunFolder,
    log: RunLog,
    progress: &'a dyn Progress,
}

/// Trains in the folder `out`, and returns the folder of the exported guard. This process works
/// alone; see [`Job`](crate::Job) for ranks.
///
/// Whatever can be checked is checked before anything is written.
pub fn train(
    config: &Config,
    out: &Path,
    existing: Existing,
    progress: &dyn Progress,
) -> Result<PathBuf> {
    RunFolder::check(out, existing)?;
    train_on(&Inputs::prepare(config, progress)?, out, existing, progress)
}

pub(crate) fn train_on(
    inputs: &Inputs,
    out: &Path,
    existing: Existing,
    progress: &dyn Progress,
) -> Result<PathBuf> {
    let folder = learn(&Team::alone(), inputs, out, existing, progress)?;
    export_last(inputs, &folder, progress)
}

/// The part that all ranks share. It ends with a checkpoint, and frees the model.
pub(crate) fn learn(
    team: &Team,
    inputs: &Inputs,
    out: &Path,
    existing: Existing,
    progress: &dyn Progress,
) -> Result<RunFolder> {
    let config = &inputs.config;
    let mut servers = Servers::connect(team, inputs, out, progress)?;
    let mut learner = team.agree(Stage::Weights.run(|| {
        let base = Decoder::load(&inputs.model, inputs.placement)?;
        Ok(Learner::new(
            base,
            inputs.lora.clone(),
            config,
            team.ranks.clone(),
        ))
    }))?;

    let folder = RunFolder::claim(team, out, existing, config)?;
    let resumed = resume::restore_newest(team, inputs, out, &mut learner.optimizer, progress)?;
    team.on_first(|| folder.begin(config))?;
    if let Some(servers) = &mut servers {
        servers.sync(resumed.map_or(0, |position| position.step), &learner.policy)?;
    }
    let log = team.agree(match team.ranks.is_first() {
        true => RunLog::open(out, resumed.map_or(0, |position| position.step), progress),
        false => Ok(RunLog::default()),
    })?;
    Run {
        team,
        inputs,
        learner,
        servers,
        upcoming: None,
        folder: &folder,
        log,
        progress,
    }
    .train(resumed)?;
    Ok(folder)
}

/// The first rank's part after that.
pub(crate) fn export_last(
    inputs: &Inputs,
    folder: &RunFolder,
    progress: &dyn Progress,
) -> Result<PathBuf> {
    let checkpoints = folder.checkpoints();
    let last = checkpoints.newest_first()?.into_iter().next();
    let last = last.ok_or_else(|| {
        let path = checkpoints.path().display();
        Error::input(format!("{path} was emptied during the run"))
    })?;
    let last = Checkpoint::open_for_export(&last)?;
    if !export::is_current(&folder.guard(), last.position().step, &inputs.validation) {
        Stage::Export.run(|| {
            export::write_guard(
                &last,
                &inputs.config,
                &inputs.model,
                &inputs.validation,
                (&folder.guard(), export::Form::Whole),
                progress,
            )
        })?;
    }
    Ok(folder.guard())
}
