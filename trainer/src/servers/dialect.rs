//! What the trainer asks of a server, whichever project's routes it has.

use std::collections::HashMap;

use guardsmith_data::shortened;
use guardsmith_endpoint::{Endpoint, Error, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::versions::Version;

/// Characters of a server's own words that an error quotes.
pub(super) const QUOTED_CHARS: usize = 200;

/// A token, and its log-probability.
pub(super) type Sampled = (u32, f32);

/// Continuations of prompts, sampled from the whole vocabulary with nothing but a temperature.
#[derive(Clone, Copy)]
pub(super) struct Query<'a> {
    /// None for whatever the server holds.
    pub(super) version: Option<&'a Version>,
    pub(super) prompts: &'a [&'a [u32]],
    /// For each prompt. Copy `i` is sampled with `seed + i`.
    pub(super) copies: usize,
    pub(super) seed: u64,
    pub(super) temperature: f64,
    pub(super) max_tokens: usize,
    /// Beside the model's end tokens.
    pub(super) stop: &'a [u32],
    /// Tokens whose log-probabilities are wanted at the first place, sampled or not.
    pub(super) weigh: &'a [u32],
}

impl Query<'_> {
    pub(super) fn adapter(&self) -> Option<&str> {
        let adapter = self.version.filter(|version| version.is_adapter)?;
        Some(&adapter.name)
    }
}

/// As the server gave it, unchecked.
pub(super) struct Reply {
    /// By prompt, and then by copy.
    pub(super) completions: Vec<Completion>,
    /// The tokens that the server read, each prompt's once.
    pub(super) prompt_tokens: usize,
}

pub(super) struct Completion {
    pub(super) tokens: Vec<Sampled>,
    pub(super) weighed: HashMap<u32, f32>,
    /// The names of the weights that wrote it, if the server says.
    pub(super) versions: Vec<String>,
}

pub(super) trait Dialect: Sync {
    /// What to do about a route that isn't there.
    fn not_found_advice(&self) -> &'static str;

    /// What to do about log-probabilities that ignore the temperature.
    fn temperature_advice(&self) -> &'static str;

    fn complete(&self, endpoint: &Endpoint, query: Query) -> Result<Reply>;

    /// Replaces the weights, names them, and forgets the prefixes that the old ones computed.
    fn load_weights(&self, endpoint: &Endpoint, version: &Version) -> Result<()>;

    /// Ends a pause that a load left, when its run was killed or its connection lost.
    fn wake(&self, _endpoint: &Endpoint) {}

    /// Both servers key cached prefixes by adapter, so one of a new name meets no stale ones.
    fn load_adapter(&self, endpoint: &Endpoint, version: &Version) -> Result<()>;

    fn unload_adapter(&self, endpoint: &Endpoint, name: &str) -> Result<()>;
}

/// A fault in what the server said, under its URL.
pub(super) fn bad_reply(endpoint: &Endpoint, fault: &str) -> Error {
    Error::BadReply(format!("{}: {fault}", endpoint.options().url))
}

pub(super) fn ask<T: DeserializeOwned>(
    endpoint: &Endpoint,
    route: &str,
    body: &Value,
) -> Result<T> {
    serde_path_to_error::deserialize(endpoint.post(route, body)?).map_err(|cause| {
        let cause = shortened(&cause.to_string(), QUOTED_CHARS);
        let fault = format!("the reply of /{route} is malformed: {cause}; check servers.kind");
        bad_reply(endpoint, &fault)
    })
}

/// Posts to a route that answers whether it did its work.
pub(super) fn confirm(endpoint: &Endpoint, route: &str, body: &Value) -> Result<()> {
    let reply = endpoint.post(route, body)?;
    if reply["success"] == true {
        return Ok(());
    }
    let reply = shortened(&reply.to_string(), QUOTED_CHARS);
    let fault = format!("/{route} failed: {reply}; let nothing else use this server");
    Err(bad_reply(endpoint, &fault))
}
