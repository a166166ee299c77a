//! From a checkpoint to a guard: write, reload and calibrate.

mod licence;
mod model_card;
mod provenance;
mod weights;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use guard_infer::parts::{KnownAnswer, Manifest, PromptEncoder, Reader};
use guardsmith_data::files::write_atomically;
use guardsmith_model::{CARD, Decoder, ModelFolder, Ranks};
use serde_json::json;

pub use weights::Form;
use weights::Written;

use crate::checkpoint::{Checkpoint, Series};
use crate::dataset::{self, Dataset};
use crate::memory::Stage;
use crate::staging::{StagedFolder, is_occupied, keep_aside};
use crate::validation::{Readings, headline, with_cascade};
use crate::{Config, Error, Progress, Result};

/// Exports a checkpoint, or a run's newest, to the new folder `out`. Each of `overrides` is
/// `key=value`, for a device, or a model or validation file that has moved.
pub fn export(
    checkpoint: &Path,
    out: &Path,
    form: Form,
    overrides: &[String],
    progress: &dyn Progress,
) -> Result<()> {
    if is_occupied(out) {
        return Err(Error::input(format!(
            "{} exists already; name a new folder for the guard",
            out.display()
        )));
    }
    let newest = Series::of_run(checkpoint).newest()?;
    let checkpoint = Checkpoint::open_for_export(newest.as_deref().unwrap_or(checkpoint))?;
    let config = Config::parse(
        &checkpoint.config.to_toml()?,
        "the checkpoint's config",
        overrides,
    )?;
    if let Some(conflict) = config.conflicts_with(&checkpoint.config, &[]).first() {
        return Err(Error::input(format!(
            "{conflict}, but the checkpoint was trained with the first; leave that setting out"
        )));
    }
    let base = ModelFolder::find(&config.model.id, config.model.revision.as_deref())?;
    check_base(&checkpoint, &config, &base)?;
    let encoder = PromptEncoder::new(&base, &config.prompt, &config.answer)?;
    let steps = dataset::read("data.validation", &config.data.validation)?;
    let validation = Dataset::new(
        &config.data.validation,
        &steps,
        &encoder,
        config.data.skip_too_long,
        progress,
    )?;
    Stage::Export.run(|| {
        write_guard(
            &checkpoint,
            &config,
            &base,
            &validation,
            out,
            form,
            progress,
        )
    })
}

/// A checkpoint's weights over any other model would be no guard.
pub(crate) fn check_base(
    checkpoint: &Checkpoint,
    config: &Config,
    base: &ModelFolder,
) -> Result<()> {
    if base.fingerprint()? == checkpoint.origins().model_fingerprint {
        return Ok(());
    }
    let id = &config.model.id;
    Err(Error::input(format!(
        "{id} is not the model that this checkpoint was trained from; give `export` that one with --set model.id=FOLDER"
    )))
}

/// The folder of the run's checkpoint that did best in validation, or else of its newest.
pub fn best_checkpoint(run: &Path, progress: &dyn Progress) -> Result<PathBuf> {
    let checkpoints = Series::of_run(run);
    if let Some(best) = checkpoints.best()? {
        progress.note(&format!("the best is step {} ({})", best.step, best.score));
        return Ok(best.folder);
    }
    let newest = checkpoints.newest()?.ok_or_else(|| {
        Error::input(format!(
            "{} has no checkpoints to choose from; name a run's folder, or leave --best out",
            run.display()
        ))
    })?;
    progress.note("warning: no checkpoint of this run was validated, so this is its newest");
    Ok(newest)
}

pub(crate) fn write_guard(
    checkpoint: &Checkpoint,
    config: &Config,
    base: &ModelFolder,
    validation: &Dataset,
    out: &Path,
    form: Form,
    progress: &dyn Progress,
) -> Result<()> {
    let staged = StagedFolder::beside(out)?;
    let Written { exact, served } = weights::write(checkpoint, config, base, form, staged.path())?;

    // What is calibrated is what was written, as a user will load it.
    let written = ModelFolder::open(staged.path())?;
    let encoder = PromptEncoder::new(&written, &config.prompt, &config.answer)?;
    let mut decoder = Decoder::load_for_serving(&written, exact)?;
    let known_answer = KnownAnswer::record(&decoder, &encoder)?;
    if served != exact {
        drop(decoder);
        decoder = Decoder::load_for_serving(&written, served)?;
    }
    let alone = Ranks::alone();
    let (mut calibration, mut modes) = (BTreeMap::new(), BTreeMap::new());
    for &mode in &config.answer.modes {
        let reader = Reader::new(&decoder, &encoder, mode)?;
        let readings = Readings::take(&alone, "calibrating", reader, &validation.steps, progress)?;
        let fitted = readings.fit_calibration();
        modes.insert(mode, readings.scores(&fitted));
        calibration.insert(mode, fitted);
    }
    let mut figures = BTreeMap::new();
    for (mode, scores) in with_cascade(modes) {
        let summary = scores.summary();
        progress.note(&format!(
            "{mode} validation, calibrated: {}",
            headline(&summary)
        ));
        for warning in scores.warnings() {
            progress.note(&format!("warning: in {mode} mode, {warning}"));
        }
        figures.insert(mode, summary);
    }

    let provenance = provenance::record(checkpoint, config, base, validation, json!(figures))?;
    if provenance.get("license").is_none()
        && provenance::hub_name(&provenance["base_model"]).is_some()
    {
        progress
            .note("no licence could be read from the base model's card, so the guard's names none");
    }
    let (prompt, answer) = (config.prompt.clone(), config.answer.clone());
    let manifest = Manifest {
        format_version: Manifest::FORMAT_VERSION,
        prompt,
        answer,
        calibration,
        known_answer,
        weights_fingerprint: written
            .is_adapter()
            .then(|| written.fingerprint())
            .transpose()?,
        provenance,
    };
    manifest.write(staged.path())?;
    write_atomically(
        &staged.path().join(CARD),
        model_card::render(&manifest, form).as_bytes(),
    )?;
    // It may hold its owner's edits and files.
    if let Some(kept) = keep_aside(out)? {
        progress.note(&format!("the earlier guard is now {}", kept.display()));
    }
    staged.commit()
}

/// Whether the guard in `folder` is this checkpoint's, calibrated on this data.
pub(crate) fn is_current(folder: &Path, checkpoint: &Checkpoint, validation: &Dataset) -> bool {
    Manifest::read(folder).is_ok_and(|Manifest { provenance, .. }| {
        let training = &provenance["training"];
        let steps = |key: &str| training[key].as_u64().unwrap_or(0);
        steps("sft_steps").checked_add(steps("grpo_steps"))
            == Some(checkpoint.position().step as u64)
            && training["weights"] == json!(checkpoint.weights_fingerprint())
            && provenance["calibration"]["fingerprint"] == validation.fingerprint()
    })
}
