//! Finding the checkpoint to go on from, and putting it back.

use std::path::{Path, PathBuf};

use crate::checkpoint::{Checkpoint, Position, Series, Unusable};
use crate::inputs::{Inputs, LAYOUT};
use crate::optimizer::ZeroAdamW;
use crate::process_group::ProcessGroup;
use crate::{Error, Progress, Result};

/// Restores the run's newest whole checkpoint, and returns its position. None if it has none at all.
pub(super) fn restore_newest(
    world: &ProcessGroup,
    inputs: &Inputs,
    run: &Path,
    optimizer: &mut ZeroAdamW,
    progress: &dyn Progress,
) -> Result<Option<Position>> {
    let series = Series::of_run(run);
    // By name, as each rank may reach the run by another path.
    let names: Vec<PathBuf> = world.on_first(|| {
        let folders = series.newest_first()?;
        let names = folders.iter().filter_map(|folder| folder.file_name());
        Ok(names.map(PathBuf::from).collect())
    })?;
    let mut damaged = Vec::new();
    for folder in names.iter().map(|name| series.path().join(name)) {
        let checkpoint = match open_if_whole(world, &folder)? {
            Ok(checkpoint) => checkpoint,
            Err(damage) => {
                damaged.push((folder, damage));
                continue;
            }
        };
        world.agree(inputs.check_continues(&checkpoint, run))?;
        checkpoint.restore(world, optimizer)?;
        world.on_first(|| set_aside(&damaged, progress))?;
        let position = checkpoint.position();
        progress.note(&format!("resuming after step {}", position.step));
        return Ok(Some(position));
    }
    match damaged.first() {
        None => Ok(None),
        Some((_, damage)) => Err(world.fail_together(Error::input(format!(
            "{} has no whole checkpoint: {damage}; copy it again, or remove {} to train from the start",
            run.display(),
            series.path().display()
        )))),
    }
}

/// The checkpoint, or the damage that any rank found in it.
fn open_if_whole(
    world: &ProcessGroup,
    folder: &Path,
) -> Result<std::result::Result<Checkpoint, String>> {
    let own = world.agree(match Checkpoint::open_on(folder, &world.ranks) {
        Ok(checkpoint) => Ok(Ok(checkpoint)),
        Err(Unusable::Damaged(damage)) => Ok(Err(damage)),
        Err(Unusable::Refused(error)) => Err(error),
    })?;
    let found = world.ranks.exchange(&own.as_ref().err().cloned())?;
    Ok(found.into_iter().flatten().next().map_or(own, Err))
}

fn set_aside(damaged: &[(PathBuf, String)], progress: &dyn Progress) -> Result<()> {
    for (folder, damage) in damaged {
        let aside = Series::set_aside(folder)?;
        progress.note(&format!(
            "warning: {damage}, so that checkpoint is set aside as {}",
            aside.display()
        ));
    }
    Ok(())
}

impl Inputs {
    fn has_data_of(&self, checkpoint: &Checkpoint) -> Result<bool> {
        let before = &checkpoint.origins().data_fingerprint;
        // Version 1 gave some arguments other sources, so its evidence prompts can't be compared.
        let is_unknown =
            !before.starts_with(LAYOUT) && self.config.prompt.evidence_tokens.is_some();
        let whole =
            || (self.training).whole_fingerprint(&self.encoder, !self.config.augment.is_empty());
        Ok(*before == self.origins.data_fingerprint
            || is_unknown
            || before.trim_start_matches(LAYOUT) == whole()?)
    }

    /// Refuses to resume where the result would be no run that anyone configured.
    fn check_continues(&self, checkpoint: &Checkpoint, run: &Path) -> Result<()> {
        let steps_taken = checkpoint.position().step;
        let unread = checkpoint.config.unread_after(steps_taken);
        let mut changes = self.config.conflicts_with(&checkpoint.config, &unread);
        // Ahead of the lengths and schedules that are counted in epochs, and change with it.
        let [before, now] = [checkpoint.origins(), &self.origins].map(|one| one.training_steps);
        if before != now {
            changes.insert(
                0,
                format!("data.train had {before} usable steps and now has {now}"),
            );
        }
        if self.origins.model_fingerprint != checkpoint.origins().model_fingerprint {
            changes.push("model.id has other weights".into());
        } else if changes.is_empty() && !self.has_data_of(checkpoint)? {
            changes.push("data.train has other steps or labels".into());
        }
        if self.config.train.max_steps < steps_taken {
            changes.push(format!(
                "train.max_steps is below the {steps_taken} steps already taken"
            ));
        }
        if changes.is_empty() {
            return Ok(());
        }
        let (run, changes) = (run.display(), changes.join(", "));
        Err(Error::input(format!(
            "{run} can't be resumed: {changes}; undo that, or name another --out"
        )))
    }
}
