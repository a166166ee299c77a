//! A Hugging Face model folder: finding it, and writing another like it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tch::Kind;

use crate::{Error, ModelConfig, NamedTensors, Result, hub, tensor_file};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const WEIGHT_INDEX: &str = "model.safetensors.index.json";
pub(crate) const TOKENIZER_FILES: [&str; 2] = [TOKENIZER, TOKENIZER_CONFIG];
pub(crate) const OPTIONAL_FILES: [&str; 3] = [GENERATION_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE];

/// A folder that has a supported config, a tokenizer and weights.
#[derive(Clone, Debug)]
pub struct ModelFolder {
    path: PathBuf,
    config: ModelConfig,
    weight_files: Vec<PathBuf>,
}

impl ModelFolder {
    /// Opens `id` if it is a folder. Otherwise takes the hub model of that name from the Hugging
    /// Face cache, downloading it on first use.
    pub fn find(id: &str, revision: Option<&str>) -> Result<Self> {
        if Path::new(id).exists() || !hub::is_model_id(id) {
            Self::open(Path::new(id))
        } else {
            hub::fetch(id, revision)
        }
    }

    /// As [`Self::find`], for the config and the tokenizer alone. No weights are downloaded.
    pub fn find_without_weights(id: &str, revision: Option<&str>) -> Result<Self> {
        if Path::new(id).exists() || !hub::is_model_id(id) {
            Self::open_without_weights(Path::new(id))
        } else {
            hub::fetch_without_weights(id, revision)
        }
    }

    /// Opens a local folder.
    pub fn open(path: &Path) -> Result<Self> {
        let mut folder = Self::open_without_weights(path)?;
        folder.weight_files = match path.join(WEIGHT_INDEX) {
            index if index.is_file() && !path.join(WEIGHTS).is_file() => shard_names(&index)?
                .iter()
                .map(|name| required(path, name))
                .collect::<Result<_>>()?,
            _ => vec![required(path, WEIGHTS)?],
        };
        Ok(folder)
    }

    /// Opens a local folder for its config and its tokenizer, where the weights run elsewhere.
    pub fn open_without_weights(path: &Path) -> Result<Self> {
        if !path.is_dir() {
            return Err(Error::in_file(
                path,
                "no such folder; give a model's folder, or a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct",
            ));
        }
        let config = ModelConfig::read(&required(path, CONFIG)?)?;
        for name in TOKENIZER_FILES {
            required(path, name)?;
        }
        Ok(Self {
            path: path.to_owned(),
            config,
            weight_files: Vec::new(),
        })
    }

    /// Where the folder is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The architecture.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// The safetensors files.
    pub fn weight_files(&self) -> &[PathBuf] {
        &self.weight_files
    }

    /// A JSON file of the folder, or null if it has none of that name.
    pub(crate) fn optional_json(&self, name: &str) -> Result<Value> {
        let path = self.path.join(name);
        if path.exists() {
            read_json(&path)
        } else {
            Ok(Value::Null)
        }
    }

    /// Fills the folder `destination` with this model under new `weights`, stored as `kind`.
    pub fn write_with(&self, weights: &NamedTensors, kind: Kind, destination: &Path) -> Result<()> {
        let write = |name: &str, bytes: &[u8]| {
            let path = destination.join(name);
            fs::write(&path, bytes).map_err(|cause| Error::writing(&path, cause))
        };
        for name in TOKENIZER_FILES.iter().chain(&OPTIONAL_FILES) {
            let source = self.path.join(name);
            if source.exists() {
                write(
                    name,
                    &fs::read(&source).map_err(|cause| Error::in_file(&source, cause))?,
                )?;
            }
        }
        // Loaders cast to the type that the config names, and bf16 would round small updates away.
        let mut config: serde_json::Map<String, Value> = read_json(&self.path.join(CONFIG))?;
        for key in ["dtype", "torch_dtype"] {
            config.insert(
                key.into(),
                if kind == Kind::BFloat16 {
                    "bfloat16"
                } else {
                    "float32"
                }
                .into(),
            );
        }
        write(CONFIG, format!("{:#}\n", Value::Object(config)).as_bytes())?;
        tensor_file::write(&destination.join(WEIGHTS), weights, kind)
    }
}

fn required(folder: &Path, name: &str) -> Result<PathBuf> {
    match folder.join(name) {
        file if file.is_file() => Ok(file),
        _ => Err(Error::in_file(
            folder,
            format!(
                "{name} is missing; save the model and its tokenizer there with save_pretrained"
            ),
        )),
    }
}

pub(crate) fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let names: BTreeSet<String> = read_json::<Index>(index)?
        .weight_map
        .into_values()
        .collect();
    match names
        .iter()
        .find(|&name| Path::new(name).file_name() != Some(name.as_ref()))
    {
        Some(name) => Err(Error::in_file(
            index,
            format!("the shard {name:?} must be a file in the same folder"),
        )),
        None => Ok(names),
    }
}

/// Reads a JSON file that goes with a model. An error names the file and the field.
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = fs::read_to_string(path).map_err(|cause| Error::in_file(path, cause))?;
    let mut parser = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
    let fault =
        |cause: String| Error::in_file(path, format!("{cause}; mend the file or copy it again"));
    let value =
        serde_path_to_error::deserialize(&mut parser).map_err(|cause| fault(cause.to_string()))?;
    parser.end().map_err(|cause| fault(cause.to_string()))?;
    Ok(value)
}

/// Reads a JSON file in one of our own formats. A `format_version` above `known` is refused first,
/// as a newer file would otherwise show as some unknown field.
pub fn read_versioned_json<T: DeserializeOwned>(
    path: &Path,
    format: &str,
    known: u64,
) -> Result<T> {
    match read_json::<Value>(path)?["format_version"].as_u64() {
        Some(version) if version > known => Err(Error::in_file(
            path,
            format!(
                "{format} format version {version} is newer than this release's {known}; upgrade guardsmith"
            ),
        )),
        _ => read_json(path),
    }
}
