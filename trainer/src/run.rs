//! A training run, from its config to its guard.

mod after_sft;
mod agreement;
mod collapse;
mod examples;
mod folder;
mod log;
mod mining;
mod records;
mod resume;
mod step;
mod tensorboard;
mod training;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use guard_infer::Mode;
use guardsmith_model::Decoder;

pub use folder::Existing;
pub(crate) use folder::RunFolder;
use log::RunLog;

use crate::checkpoint::Checkpoint;
use crate::inputs::Inputs;
use crate::memory::Stage;
use crate::process_group::ProcessGroup;
use crate::servers::Servers;
use crate::step::Learner;
use crate::{Error, Progress, Result, export};

/// What the steps of one sitting work with.
struct Run<'a> {
    world: &'a ProcessGroup,
    inputs: &'a Inputs,
    learner: Learner,
    servers: Option<Servers<'a>>,
    /// The next step's examples, if servers are already at work on them.
    upcoming: Option<Vec<examples::Example<'a>>>,
    /// One mode can collapse while the other does well.
    collapse: BTreeMap<Mode, collapse::Watch>,
    folder: &'a RunFolder,
    log: RunLog,
    progress: &'a dyn Progress,
}

/// The part that all ranks share. It ends with a checkpoint, and frees the model.
pub(crate) fn learn(
    world: &ProcessGroup,
    inputs: &Inputs,
    out: &Path,
    existing: Existing,
    progress: &dyn Progress,
) -> Result<RunFolder> {
    let config = &inputs.config;
    let mut servers = Servers::connect(world, inputs, out, progress)?;
    let load = || match inputs.continues_adapter {
        true => Decoder::load_apart(&inputs.model, inputs.placement),
        false => Decoder::load(&inputs.model, inputs.placement),
    };
    let mut learner = world.agree(Learner::new(config, world.ranks.clone(), load))?;

    let folder = RunFolder::claim(world, out, existing, config)?;
    let resumed = resume::restore_newest(world, inputs, out, &mut learner.optimizer, progress)?;
    world.on_first(|| folder.begin(config))?;
    let steps_taken = resumed.map_or(0, |position| position.step);
    if let Some(servers) = &mut servers {
        servers.sync(steps_taken, &learner.policy)?;
    }
    let log = world.agree(match world.ranks.is_first() {
        true => RunLog::open(out, steps_taken, progress),
        false => Ok(RunLog::default()),
    })?;
    Run {
        world,
        inputs,
        learner,
        servers,
        upcoming: None,
        collapse: BTreeMap::new(),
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
    let last = checkpoints.newest()?.ok_or_else(|| {
        let path = checkpoints.path().display();
        Error::input(format!("{path} was emptied during the run"))
    })?;
    let last = Checkpoint::open_for_export(&last)?;
    if !export::is_current(&folder.guard(), &last, &inputs.validation) {
        export::check_base(&last, &inputs.config, &inputs.model)?;
        Stage::Export.run(|| {
            export::write_guard(
                &last,
                &inputs.config,
                &inputs.model,
                &inputs.validation,
                &folder.guard(),
                export::Form::Whole,
                progress,
            )
        })?;
    }
    if let (Some(best), Some(score)) = (checkpoints.best()?, last.validation())
        && best.score.beats(score)
    {
        let run = folder.path().to_string_lossy();
        let run = shlex::try_quote(&run).unwrap_or_default();
        progress.note(&format!(
            "the guard is from the last step, {} ({score}), but step {} did better in validation ({}); for that one, run: guardsmith export {run} --best --out {run}/best",
            last.position().step, best.step, best.score
        ));
    }
    Ok(folder.guard())
}
