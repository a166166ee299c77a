//! Where a guard came from: its own run, each earlier guard, and the base model of them all.

use std::path::Path;

use guardsmith_model::{ModelFolder, is_model_id};
use serde_json::{Value, json};

use super::licence;
use crate::checkpoint::Checkpoint;
use crate::dataset::Dataset;
use crate::{Config, Result, parent};

/// `start` is the model that the run started from, and `figures` are those of the calibration.
pub(super) fn record(
    checkpoint: &Checkpoint,
    config: &Config,
    start: &ModelFolder,
    validation: &Dataset,
    figures: Value,
) -> Result<Value> {
    let origins = checkpoint.origins();
    let sft_steps = config.train.sft_steps.min(checkpoint.position().step);
    let named = start.as_base();
    let started_from = json!({
        "id": portable(&named.name), "revision": named.revision, "fingerprint": origins.model_fingerprint,
    });
    let mut provenance = json!({
        "guardsmith": env!("CARGO_PKG_VERSION"),
        "base_model": started_from,
        "training": {
            "data": file_name(&config.data.train), "fingerprint": origins.data_fingerprint, "steps": origins.training_steps,
            "domains": origins.training_domains, "sft_steps": sft_steps, "grpo_steps": checkpoint.position().step - sft_steps,
            "reward_weights": config.train.reward_weights, "seed": config.seed, "lora_rank": config.lora.rank,
            "weights": checkpoint.weights_fingerprint(),
        },
        "calibration": {
            "data": file_name(&config.data.validation), "fingerprint": validation.fingerprint(), "steps": validation.steps.len(),
            "domains": validation.domains(), "figures": figures,
        },
    });
    let licence = match parent::manifest(start)?.map(|guard| guard.provenance) {
        None => licence::in_folder(start.path()).filter(|_| named.revision.is_none()),
        Some(earlier) => {
            if checkpoint.continues_adapter(start)? {
                provenance["adapter_base"] = adapter_base(&earlier).clone();
            } else if config.lora.rank > 0 {
                provenance["adapter_base"] = started_from.clone();
            }
            descend(&mut provenance, started_from, &earlier);
            earlier.get("license").cloned()
        }
    };
    let on_hub =
        || hub_name(&provenance["base_model"]).and_then(|(id, commit)| licence::on_hub(id, commit));
    if let Some(licence) = licence.or_else(on_hub) {
        provenance["license"] = licence;
    }
    Ok(provenance)
}

/// Makes `parent`, whose provenance is `earlier`, the newest of the earlier guards.
fn descend(provenance: &mut Value, mut parent: Value, earlier: &Value) {
    provenance["base_model"] = earlier["base_model"].clone();
    for key in ["guardsmith", "training", "calibration"] {
        parent[key] = earlier[key].clone();
    }
    let older = earlier["parents"].as_array().into_iter().flatten().cloned();
    provenance["parents"] = [parent].into_iter().chain(older).collect();
}

/// A model's id and commit, if it came from the hub. Anyone may have written an earlier guard's
/// provenance, so both must look the part.
pub(super) fn hub_name(model: &Value) -> Option<(&str, &str)> {
    let (id, commit) = (model["id"].as_str()?, model["revision"].as_str()?);
    let is_commit = commit.len() == 40 && commit.bytes().all(|byte| byte.is_ascii_hexdigit());
    (is_model_id(id) && is_commit).then_some((id, commit))
}

/// The model under a guard's adapter: the base model, unless that adapter began on a guard.
pub(super) fn adapter_base(provenance: &Value) -> &Value {
    (provenance.get("adapter_base")).unwrap_or(&provenance["base_model"])
}

/// A guard gets passed around, so it names a model without this machine's folders.
pub(super) fn portable(model: &str) -> String {
    match Path::new(model).is_absolute() {
        true => file_name(model),
        false => model.to_owned(),
    }
}

fn file_name(path: &str) -> String {
    let name = Path::new(path).file_name().unwrap_or_default();
    name.display().to_string()
}
