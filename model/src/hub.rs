//! Models from the Hugging Face hub, kept in the cache that transformers also uses.

mod data_set;

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};

pub use data_set::{DataSet, RemoteFile};

use crate::folder::{CONFIG, OPTIONAL_FILES, TOKENIZER_FILES, WEIGHT_INDEX, WEIGHTS, shard_names};
use crate::{Error, ModelConfig, ModelFolder, Result};

/// How long a check waits for the hub. A firewall that drops packets would hold it for minutes.
const PATIENCE: Duration = Duration::from_secs(15);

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
    let model = HubModel::new(id, revision)?;
    // A whole copy in the cache needs no network, and doesn't change under a run that resumes.
    if let Some(folder) = model.cached() {
        return Ok(folder);
    }
    // An unsupported model is refused before its gigabytes are fetched.
    let folder = model.all_but_weights()?;
    let weights = match model.optional(WEIGHT_INDEX)? {
        Some(index) => shard_names(&index)?,
        None => [WEIGHTS.to_owned()].into(),
    };
    for name in &weights {
        model.required(name)?;
    }
    ModelFolder::open(folder.path())
}

pub(crate) fn fetch_without_weights(id: &str, revision: Option<&str>) -> Result<ModelFolder> {
    let model = HubModel::new(id, revision)?;
    let cached = model.get(CONFIG, true).ok();
    match cached.map(|config| ModelFolder::open_without_weights(folder_of(&config))) {
        Some(Ok(folder)) => Ok(folder),
        _ => model.all_but_weights(),
    }
}

/// Where the model would come from, or why it can't be had.
pub(crate) fn availability(id: &str) -> Result<String> {
    if Path::new(id).exists() || !is_model_id(id) {
        return ModelFolder::open(Path::new(id)).map(|_| format!("{id} is a model's folder"));
    }
    let model = HubModel::new(id, None)?;
    let is_cached = model.cached().is_some();
    match (is_cached, model.ask_hub()) {
        (true, Ok(())) => Ok(format!("{id} is in the cache, and the hub answers")),
        (true, Err(_)) => Ok(format!(
            "{id} is in the cache; the hub isn't reached, and isn't needed for it"
        )),
        (false, answer) => answer.map(|()| format!("{id} can be downloaded from the hub")),
    }
}

fn folder_of(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}

/// A model's files one at a time, for those who need only some.
pub(crate) enum ModelFiles {
    Folder(PathBuf),
    Hub(HubModel),
}

impl ModelFiles {
    pub(crate) fn find(id: &str) -> Result<Self> {
        match Path::new(id) {
            path if path.is_dir() => Ok(Self::Folder(path.to_owned())),
            _ if is_model_id(id) => HubModel::new(id, None).map(Self::Hub),
            path => Err(Error::in_file(
                path,
                "no such folder; give a model's folder, or a hub id as OWNER/NAME",
            )),
        }
    }

    pub(crate) fn required(&self, name: &str) -> Result<PathBuf> {
        match self {
            Self::Folder(folder) => self.optional(name)?.ok_or_else(|| {
                let mend = "save the model and its tokenizer there with save_pretrained";
                Error::in_file(folder, format!("{name} is missing; {mend}"))
            }),
            Self::Hub(model) => model.get(name, true).or_else(|_| model.required(name)),
        }
    }

    pub(crate) fn optional(&self, name: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(folder) => Ok(Some(folder.join(name)).filter(|path| path.is_file())),
            Self::Hub(model) => match model.get(name, true) {
                Ok(path) => Ok(Some(path)),
                // The cache remembers that the hub has no such file.
                Err(HFError::EntryNotFound { .. }) => Ok(None),
                Err(_) => model.optional(name),
            },
        }
    }
}

pub(crate) struct HubModel {
    id: String,
    revision: Option<String>,
    repository: HFRepositorySync<RepoTypeModel>,
}

impl HubModel {
    fn new(id: &str, revision: Option<&str>) -> Result<Self> {
        let (owner, name) = hf_hub::split_id(id);
        let client = HFClientSync::new().map_err(|cause| explain(id, &cause))?;
        Ok(Self {
            id: id.to_owned(),
            revision: revision.map(String::from),
            repository: client.model(owner, name),
        })
    }

    fn cached(&self) -> Option<ModelFolder> {
        let config = self.get(CONFIG, true).ok()?;
        ModelFolder::open(folder_of(&config)).ok()
    }

    /// Whether the hub has the model, whatever the cache holds.
    fn ask_hub(self) -> Result<()> {
        self.check_online()?;
        let (id, (sender, answer)) = (self.id, mpsc::channel());
        let repository = self.repository;
        std::thread::spawn(move || {
            let found = repository.get_file_metadata().filepath(CONFIG).send();
            let _ = sender.send(found.map(drop));
        });
        match answer.recv_timeout(PATIENCE) {
            Ok(found) => found.map_err(|cause| explain(&id, &cause)),
            Err(_) => Err(Error::System(format!(
                "the hub gave no answer about {id} in {PATIENCE:?}; check the network and HF_ENDPOINT"
            ))),
        }
    }

    fn all_but_weights(&self) -> Result<ModelFolder> {
        let config = self.required(CONFIG)?;
        ModelConfig::read(&config)?;
        for name in OPTIONAL_FILES {
            self.optional(name)?;
        }
        for name in TOKENIZER_FILES {
            self.required(name)?;
        }
        ModelFolder::open_without_weights(folder_of(&config))
    }

    fn get(&self, name: &str, cached_only: bool) -> std::result::Result<PathBuf, HFError> {
        self.repository
            .download_file()
            .filename(name)
            .maybe_revision(self.revision.clone())
            .local_files_only(cached_only)
            .send()
    }

    fn required(&self, name: &str) -> Result<PathBuf> {
        self.check_online()?;
        self.get(name, false)
            .map_err(|cause| explain(&self.id, &cause))
    }

    fn optional(&self, name: &str) -> Result<Option<PathBuf>> {
        self.check_online()?;
        match self.get(name, false) {
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            found => found.map(Some).map_err(|cause| explain(&self.id, &cause)),
        }
    }

    fn check_online(&self) -> Result<()> {
        if is_offline() {
            return Err(Error::Input(format!(
                "{} is not in the Hugging Face cache; unset HF_HUB_OFFLINE to download it",
                self.id
            )));
        }
        Ok(())
    }
}

fn is_offline() -> bool {
    std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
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
