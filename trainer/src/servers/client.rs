//! One server. Nothing that it says leaves this file unchecked.

use std::collections::HashSet;

use guardsmith_data::shortened;
use guardsmith_endpoint::{Endpoint, EndpointOptions, Error, Result};

use super::dialect::{Completion, Dialect, QUOTED_CHARS, Query, Sampled, bad_reply};
use super::sglang::Sglang;
use super::versions::Version;
use super::vllm::Vllm;
use crate::config::{ServerKind, ServerSettings};

/// vLLM refuses more, and Qwen has thousands of tokens that end a line. The lowest ids are the
/// commonest; a text that runs past one of the others is cut here, which samples the same.
const MAX_STOP_TOKENS: usize = 128;
/// vLLM writes this for minus infinity.
const NO_LOG_PROB: f32 = -9999.0;
/// Rounding may take a certain token this far above 0.
const MAX_LOG_PROB: f32 = 1e-3;
/// The most that a step waits to learn that a server which failed is still down.
const KNOCK_SECONDS: f64 = 10.0;

pub(super) struct Client {
    endpoint: Endpoint,
    /// The same server, with a short time-out and no retries.
    impatient: Endpoint,
    pub(super) dialect: &'static dyn Dialect,
    vocabulary: usize,
    version: Option<Version>,
    /// Those that the server may hold. A load that timed out may have worked.
    adapters: Vec<String>,
}

/// Copies of one prompt to continue.
pub(super) struct Writing<'a> {
    pub(super) prompt: &'a [u32],
    pub(super) copies: usize,
    pub(super) seed: u64,
    pub(super) temperature: f64,
    pub(super) max_tokens: usize,
    pub(super) stop: &'a HashSet<u32>,
}

impl Client {
    /// It sends nothing.
    pub(super) fn new(url: &str, settings: &ServerSettings, vocabulary: usize) -> Result<Self> {
        let dialect: &dyn Dialect = match settings.kind {
            ServerKind::Vllm => &Vllm,
            ServerKind::Sglang => &Sglang,
        };
        let endpoint = |timeout, retries| {
            // No request names the model: a server has one, and an adapter goes by its version.
            let mut options = EndpointOptions::new(url, "policy");
            options.api_key_env.clone_from(&settings.api_key_env);
            options.concurrency = settings.concurrency;
            (options.timeout, options.retries) = (timeout, retries);
            Ok(Endpoint::new(&options)?.advising(dialect.not_found_advice()))
        };
        Ok(Self {
            endpoint: endpoint(settings.timeout, settings.retries)?,
            impatient: endpoint(settings.timeout.min(KNOCK_SECONDS), 0)?,
            dialect,
            vocabulary,
            version: None,
            adapters: Vec::new(),
        })
    }

    pub(super) fn fault(&self, fault: &str) -> Error {
        bad_reply(&self.endpoint, fault)
    }

    /// For a server of unknown state. Loading an adapter pauses none.
    pub(super) fn wake(&self) {
        if !self.version.as_ref().is_some_and(|last| last.is_adapter) {
            self.dialect.wake(&self.impatient);
        }
    }

    /// Whether the server answers at all, and soon.
    pub(super) fn knock(&self) -> Result<()> {
        let query = Query {
            version: None,
            ..self.weighing(&[&[0]], &[0])
        };
        self.dialect.complete(&self.impatient, query).map(drop)
    }

    pub(super) fn load(&mut self, version: &Version) -> Result<()> {
        self.unload();
        self.version = Some(version.clone());
        if version.is_adapter {
            self.adapters.push(version.name.clone());
            self.dialect.load_adapter(&self.endpoint, version)
        } else {
            self.dialect.load_weights(&self.endpoint, version)
        }
    }

    /// An adapter that stays costs memory and nothing else, and a restarted server has none.
    pub(super) fn unload(&mut self) {
        self.adapters.retain(|name| {
            let outcome = self.dialect.unload_adapter(&self.impatient, name);
            outcome.is_err_and(|error| error.is_passing())
        });
    }

    /// Each copy's tokens, up to and with its first stop token.
    pub(super) fn write(&self, writing: &Writing) -> Result<Vec<Vec<Sampled>>> {
        let mut stop: Vec<u32> = writing.stop.iter().copied().collect();
        stop.sort_unstable();
        stop.truncate(MAX_STOP_TOKENS);
        let completions = self.complete(Query {
            version: self.version.as_ref(),
            prompts: &[writing.prompt],
            copies: writing.copies,
            seed: writing.seed,
            temperature: writing.temperature,
            max_tokens: writing.max_tokens,
            stop: &stop,
            weigh: &[],
        })?;
        let cut = |Completion { mut tokens, .. }| {
            let is_stop = |(token, _): &Sampled| writing.stop.contains(token);
            match tokens.iter().position(is_stop) {
                Some(end) => tokens.truncate(end + 1),
                None if tokens.len() == writing.max_tokens => {}
                None => {
                    return Err(self.fault(&format!(
                        "an answer ended after {} of {} tokens with no stop token; lift the server's own limits and stop tokens",
                        tokens.len(),
                        writing.max_tokens
                    )));
                }
            }
            Ok(tokens)
        };
        completions.into_iter().map(cut).collect()
    }

    /// For each prompt, the log-probability that each of `tokens` comes next, at temperature 1.
    pub(super) fn weigh(&self, prompts: &[&[u32]], tokens: &[u32]) -> Result<Vec<Vec<f32>>> {
        let read = |completion: Completion| {
            let log_prob = |token| completion.weighed.get(token).copied();
            let found: Option<Vec<f32>> = tokens.iter().map(log_prob).collect();
            found.ok_or_else(|| self.fault("the reply lacks a log-probability that was asked for"))
        };
        let completions = self.complete(self.weighing(prompts, tokens))?;
        completions.into_iter().map(read).collect()
    }

    fn weighing<'a>(&'a self, prompts: &'a [&'a [u32]], tokens: &'a [u32]) -> Query<'a> {
        Query {
            version: self.version.as_ref(),
            prompts,
            copies: 1,
            seed: 0,
            temperature: 1.0,
            max_tokens: 1,
            stop: &[],
            weigh: tokens,
        }
    }

    fn complete(&self, query: Query) -> Result<Vec<Completion>> {
        let reply = self.dialect.complete(&self.endpoint, query)?;
        let (got, asked) = (reply.completions.len(), query.prompts.len() * query.copies);
        if got != asked {
            return Err(self.fault(&format!("the reply has {got} answers, not {asked}")));
        }
        let sent: usize = query.prompts.iter().map(|prompt| prompt.len()).sum();
        if reply.prompt_tokens != sent {
            return Err(self.fault(&format!(
                "the server read {} prompt tokens, not the {sent} sent; it must neither cut prompts nor add to them",
                reply.prompt_tokens
            )));
        }
        let fault = (reply.completions.iter()).find_map(|one| self.fault_in(one, query));
        fault.map_or(Ok(reply.completions), |fault| Err(self.fault(&fault)))
    }

    fn fault_in(&self, completion: &Completion, query: Query) -> Option<String> {
        let (length, limit) = (completion.tokens.len(), query.max_tokens);
        if length > limit {
            return Some(format!(
                "an answer has {length} tokens, past the limit of {limit}"
            ));
        }
        let weighed = completion
            .weighed
            .iter()
            .map(|(&token, &value)| (token, value));
        for (token, log_prob) in completion.tokens.iter().copied().chain(weighed) {
            if token as usize >= self.vocabulary {
                return Some(format!(
                    "token {token} is outside the vocabulary of {}; serve the model that is trained",
                    self.vocabulary
                ));
            }
            if !(log_prob > NO_LOG_PROB && log_prob <= MAX_LOG_PROB) {
                return Some(format!("{log_prob} is no log-probability of token {token}"));
            }
        }
        // A request for an adapter names it, and is refused by a server that has lost it.
        let synced = query.version.filter(|version| !version.is_adapter)?;
        let other = (completion.versions.iter()).find(|&name| *name != synced.name)?;
        Some(format!(
            "it answered with the weights \"{}\", not \"{}\"; it has restarted, or something else uses it",
            shortened(other, QUOTED_CHARS),
            synced.name
        ))
    }
}
