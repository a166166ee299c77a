//! Data sets from the hub, downloaded into a folder that appears whole or not at all.

use std::fmt;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use futures_util::TryStreamExt;
use globset::{Glob, GlobMatcher};
use hf_hub::HFError;
use hf_hub::repository::RepoTreeEntry;
use serde::Serialize;

use super::client::{Client, check_size};
use super::{is_model_id, is_offline};
use crate::{Error, Result};

/// Files of a data set on the hub, at one commit.
#[derive(Serialize)]
pub struct DataSet {
    id: String,
    commit: String,
    files: Vec<RemoteFile>,
    #[serde(skip)]
    client: Client,
}

/// A file of a data set.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RemoteFile {
    /// Its path within the data set.
    pub path: String,
    /// Its size.
    pub bytes: u64,
}

impl DataSet {
    /// Lists the files that match any of the patterns `include`, or all if there are none.
    pub fn find(id: &str, revision: Option<&str>, include: &[String]) -> Result<Self> {
        if !is_model_id(id) {
            return Err(Error::Input(format!(
                "{id:?} is no data set's id; write OWNER/NAME"
            )));
        }
        if is_offline() {
            return Err(Error::Input(format!(
                "unset HF_HUB_OFFLINE to download {id}"
            )));
        }
        let patterns: Vec<_> = include
            .iter()
            .map(|it| pattern(it))
            .collect::<Result<_>>()?;
        let (owner, name) = hf_hub::split_id(id);
        let failed = |cause| explain(id, &cause);
        let client = Client::new()?;
        let info = client.persist(id, async |hub, _| {
            let repository = hub.dataset(owner, name);
            repository.info().maybe_revision(revision).send().await
        });
        // Every file comes from this commit, even if its branch moves meanwhile.
        let commit = info
            .map_err(failed)?
            .sha
            .filter(|sha| sha.bytes().all(|it| it.is_ascii_hexdigit()));
        let commit = commit.ok_or_else(|| {
            Error::System(format!(
                "the hub names no commit of {id}; check HF_ENDPOINT"
            ))
        })?;
        let tree = client.persist(id, async |hub, transfer| {
            let repository = hub.dataset(owner, name);
            let entries = repository.list_tree().revision(&commit).recursive(true);
            let entries = entries.send()?.inspect_ok(|_| transfer.hear());
            entries.try_collect::<Vec<_>>().await
        });
        let files = tree
            .map_err(failed)?
            .into_iter()
            .filter_map(|entry| match entry {
                RepoTreeEntry::File { path, size, .. } => Some(RemoteFile { path, bytes: size }),
                RepoTreeEntry::Directory { .. } => None,
            });
        Ok(Self {
            id: id.to_owned(),
            commit,
            files: select(id, files.collect(), &patterns)?,
            client,
        })
    }

    /// The files that [`Self::download`] gets.
    pub fn files(&self) -> &[RemoteFile] {
        &self.files
    }

    /// Downloads into `out`, a new or empty folder, and calls `on_done` after each file.
    pub fn download(&self, out: &Path, on_done: impl Fn(&RemoteFile)) -> Result<()> {
        let failed = |cause: io::Error| Error::writing(out, cause);
        let is_empty = fs::read_dir(out).is_ok_and(|mut entries| entries.next().is_none());
        if out.symlink_metadata().is_ok() && !is_empty {
            return Err(Error::in_file(
                out,
                "this exists already; name a new or empty folder",
            ));
        }
        let destination = out.canonicalize().or_else(|_| std::path::absolute(out));
        let destination = destination.map_err(failed)?;
        let parent = destination.parent().unwrap_or(&destination);
        fs::create_dir_all(parent).map_err(failed)?;
        let staging = tempfile::Builder::new()
            .prefix(".fetch-")
            .tempdir_in(parent);
        let staging = staging.map_err(failed)?;
        // A folder within it has the umask's mode, and not tempfile's private one.
        let folder = staging.path().join("files");
        for file in &self.files {
            self.download_file(file, &folder)?;
            on_done(file);
        }
        fs::rename(folder, &destination).map_err(failed)
    }

    fn download_file(&self, file: &RemoteFile, folder: &Path) -> Result<()> {
        let (owner, name) = hf_hub::split_id(&self.id);
        let title = format!("{}/{}", self.id, file.path);
        let stored = self.client.persist(&title, async |hub, transfer| {
            let repository = hub.dataset(owner, name);
            let request = repository.download_file().filename(&file.path);
            let request = request.revision(&self.commit).local_dir(folder.to_owned());
            let stored = File::open(request.progress(transfer).send().await?)?;
            stored.sync_all()?;
            check_size(&file.path, stored.metadata()?.len(), file.bytes)
        });
        stored.map_err(|cause| match cause {
            HFError::Io(cause) => Error::writing(&folder.join(&file.path), cause),
            cause => explain(&self.id, &cause),
        })
    }
}

impl fmt::Display for DataSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let bytes: u64 = self.files.iter().map(|file| file.bytes).sum();
        let (id, commit, files) = (&self.id, &self.commit, self.files.len());
        write!(f, "{id} at {commit}: {files} files, {bytes} bytes")
    }
}

fn pattern(text: &str) -> Result<GlobMatcher> {
    // As in the hub's own clients, `data/` stands for all that is under it.
    let glob = Glob::new(&format!(
        "{text}{}",
        if text.ends_with('/') { "*" } else { "" }
    ));
    let glob = glob.map_err(|cause| Error::Input(format!("--include: {cause}")))?;
    Ok(glob.compile_matcher())
}

fn select(
    id: &str,
    mut files: Vec<RemoteFile>,
    patterns: &[GlobMatcher],
) -> Result<Vec<RemoteFile>> {
    let Some(example) = files.last().map(|file| file.path.clone()) else {
        return Err(Error::Input(format!(
            "the data set {id} has no files; check its name"
        )));
    };
    let matches = |pattern: &GlobMatcher| files.iter().any(|file| pattern.is_match(&file.path));
    if let Some(pattern) = patterns.iter().find(|pattern| !matches(pattern)) {
        return Err(Error::Input(format!(
            "no file of {id} matches {:?}; a pattern must match a whole path, such as {example:?}",
            pattern.glob().glob()
        )));
    }
    files.retain(|file| patterns.is_empty() || patterns.iter().any(|it| it.is_match(&file.path)));
    let is_name = |part: &str| !matches!(part, "" | "." | "..") && !part.contains(['\\', '\0']);
    match files.iter().find(|file| !file.path.split('/').all(is_name)) {
        Some(file) => Err(Error::Input(format!(
            "{id} lists the path {:?}, which could leave the folder; choose other files with --include",
            file.path
        ))),
        None => Ok(files),
    }
}

fn explain(id: &str, cause: &HFError) -> Error {
    let context = match cause {
        HFError::AuthRequired { context } | HFError::Forbidden { context } => Some(context),
        HFError::RepoNotFound { context, .. } | HFError::RevisionNotFound { context, .. } => {
            context.as_ref()
        }
        _ => {
            return Error::System(format!(
                "could not download {id} ({cause}); check the network and HF_ENDPOINT"
            ));
        }
    };
    // The status alone doesn't tell: without a token, a missing set is 401 just as a gated one is.
    Error::Input(
        match context.and_then(|context| context.error_code.as_deref()) {
            Some("GatedRepo") => format!(
                "the data set {id} is gated; accept its terms on its page on the hub, and set HF_TOKEN to a token of that account"
            ),
            Some("RevisionNotFound") => {
                format!("the data set {id} has no such revision; give a branch, a tag or a commit")
            }
            _ => format!(
                "the hub has no data set {id} that you may read; check the name, and set HF_TOKEN if it is private ({cause})"
            ),
        },
    )
}
