//! Models from the Hugging Face hub, kept in the cache that transformers also uses.

use std::path::PathBuf;

use hf_hub::{HFClientSync, HFError};

use crate::folder::{CONFIG, OPTIONAL_FILES, TOKENIZER_FILES, WEIGHT_INDEX, WEIGHTS, shard_names};
use crate::{Error, ModelConfig, ModelFolder, Result};

pub(crate) fn is_model_id(id: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    id.split_once('/')
        .is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

pub(crate) fn fetch(id: &str, revision: Option<&str>) -> Result<ModelFolder> {
    let (owner, name) = hf_hub::split_id(id);
    let repository = HFClientSync::new()
        .map_err(|cause| explain(id, &cause))?
        .model(owner, name);
    let file = |name: &str, cached_only: bool| {
        repository
            .download_file()
            .filename(name)
            .maybe_revision(revision)
            .local_files_only(cached_only)
            .send()
    };
    let open = |config: PathBuf| ModelFolder::open(config.parent().unwrap_or(&config));

    // A whole copy in the cache needs no network, and doesn't change under a run that resumes.
    if let Some(folder) = file(CONFIG, true).ok().and_then(|config| open(config).ok()) {
        return Ok(folder);
    }
    let offline = std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()));
    if offline {
        return Err(Error::Input(format!(
            "{id} is not in the Hugging Face cache; unset HF_HUB_OFFLINE to download it"
        )));
    }
    let required = |name: &str| file(name, false).map_err(|cause| explain(id, &cause));
    let optional = |name: &str| match file(name, false) {
        Err(HFError::EntryNotFound { .. }) => Ok(None),
        found => found.map(Some).map_err(|cause| explain(id, &cause)),
    };

    let config = required(CONFIG)?;
    // An unsupported model is refused before its gigabytes are fetched.
    ModelConfig::read(&config)?;
    for name in OPTIONAL_FILES {
        optional(name)?;
    }
    let weights = match optional(WEIGHT_INDEX)? {
        Some(index) => shard_names(&index)?,
        None => [WEIGHTS.to_owned()].into(),
    };
    for name in TOKENIZER_FILES
        .into_iter()
        .chain(weights.iter().map(String::as_str))
    {
        required(name)?;
    }
    open(config)
}

fn explain(id: &str, cause: &HFError) -> Error {
    match cause {
        HFError::RepoNotFound { .. }
        | HFError::RevisionNotFound { .. }
        | HFError::EntryNotFound { .. }
        | HFError::AuthRequired { .. }
        | HFError::Forbidden { .. } => Error::Input(format!(
            "{id} is neither a folder nor a hub model that can be fetched ({cause}); check the name and revision, and set HF_TOKEN if it is gated or private"
        )),
        _ => Error::System(format!(
            "could not download {id} ({cause}); check the network, or give the model's folder instead"
        )),
    }
}
