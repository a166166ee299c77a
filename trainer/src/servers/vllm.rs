//! vLLM's routes and fields.

use std::collections::HashMap;

use guardsmith_endpoint::{Endpoint, Result};
use serde::Deserialize;
use serde_json::json;

use super::dialect::{Completion, Dialect, Query, Reply, ask, bad_reply, confirm};
use super::versions::Version;

pub(super) struct Vllm;

impl Dialect for Vllm {
    fn not_found_advice(&self) -> &'static str {
        "check servers.kind and the URL, and start vLLM with VLLM_SERVER_DEV_MODE=1, or for LoRA with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora"
    }

    fn temperature_advice(&self) -> &'static str {
        "start vLLM with --logprobs-mode processed_logprobs"
    }

    fn complete(&self, endpoint: &Endpoint, query: Query) -> Result<Reply> {
        let mut body = json!({
            "prompt": query.prompts, "add_special_tokens": false,
            "n": query.copies, "seed": query.seed, "temperature": query.temperature,
            "max_tokens": query.max_tokens, "min_tokens": 0,
            "stop_token_ids": query.stop, "ignore_eos": false,
            // Left out, these come from the model's generation config.
            "top_p": 1.0, "top_k": -1, "min_p": 0.0,
            "repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0,
            "watermarking": false,
            // `return_token_ids` would send the prompt back with every copy.
            "logprobs": 0, "return_tokens_as_token_ids": true,
            "return_weight_versions": true,
        });
        if !query.weigh.is_empty() {
            body["logprob_token_ids"] = query.weigh.into();
        }
        if let Some(name) = query.adapter() {
            body["model"] = name.into();
        }
        let Completions { mut choices, usage } = ask(endpoint, "v1/completions", &body)?;
        choices.sort_by_key(|choice| choice.index);
        let completions = (choices.into_iter().enumerate())
            .map(|(index, choice)| choice.read(index))
            .collect::<std::result::Result<_, _>>()
            .map_err(|fault| bad_reply(endpoint, fault))?;
        Ok(Reply {
            completions,
            prompt_tokens: usage.prompt_tokens,
        })
    }

    fn load_weights(&self, endpoint: &Endpoint, version: &Version) -> Result<()> {
        let reload = json!({"method": "reload_weights", "kwargs": {"weights_path": version.path}});
        // On a GPU the KV cache fills the memory, and a reload may borrow from it only in a pause.
        let loaded = (endpoint.command("pause", &json!({})))
            .and_then(|()| endpoint.command("collective_rpc", &reload));
        // Even after a failure, as a paused server refuses every request.
        let resumed = endpoint.command("resume", &json!({}));
        loaded.and(resumed)?;
        confirm(endpoint, "reset_prefix_cache", &json!({}))?;
        let name = json!({"new_version": version.name});
        confirm(endpoint, "update_weight_version", &name)
    }

    fn wake(&self, endpoint: &Endpoint) {
        // A server that is down, or only for adapters, has no such route and no pause.
        let _ = endpoint.command("resume", &json!({}));
    }

    fn load_adapter(&self, endpoint: &Endpoint, version: &Version) -> Result<()> {
        // In place, or a retry after a lost reply would find the name taken.
        let body =
            json!({"lora_name": version.name, "lora_path": version.path, "load_inplace": true});
        endpoint.command("v1/load_lora_adapter", &body)
    }

    fn unload_adapter(&self, endpoint: &Endpoint, name: &str) -> Result<()> {
        endpoint.command("v1/unload_lora_adapter", &json!({"lora_name": name}))
    }
}

#[derive(Deserialize)]
struct Completions {
    choices: Vec<Choice>,
    usage: Usage,
}

#[derive(Deserialize)]
struct Usage {
    prompt_tokens: usize,
}

#[derive(Deserialize)]
struct Choice {
    index: usize,
    logprobs: LogProbs,
    weight_versions: Option<Vec<Span>>,
}

#[derive(Deserialize)]
struct LogProbs {
    tokens: Vec<TokenId>,
    token_logprobs: Vec<f32>,
    top_logprobs: Vec<HashMap<TokenId, f32>>,
}

#[derive(Deserialize)]
struct Span {
    version: String,
}

#[derive(Deserialize, PartialEq, Eq, Hash)]
#[serde(try_from = "String")]
struct TokenId(u32);

impl TryFrom<String> for TokenId {
    type Error = &'static str;

    fn try_from(text: String) -> std::result::Result<Self, Self::Error> {
        let id = text
            .strip_prefix("token_id:")
            .and_then(|id| id.parse().ok());
        id.map(Self).ok_or("expected a token as token_id:N")
    }
}

impl Choice {
    fn read(self, index: usize) -> std::result::Result<Completion, &'static str> {
        let LogProbs {
            tokens,
            token_logprobs,
            top_logprobs,
        } = self.logprobs;
        if self.index != index {
            return Err("the reply skips or repeats an answer's index");
        }
        if tokens.len() != token_logprobs.len() {
            return Err("an answer hasn't one log-probability for each token");
        }
        let first_place = top_logprobs.into_iter().take(1).flatten();
        let spans = self.weight_versions.into_iter().flatten();
        Ok(Completion {
            tokens: tokens.iter().map(|id| id.0).zip(token_logprobs).collect(),
            weighed: first_place.map(|(id, log_prob)| (id.0, log_prob)).collect(),
            versions: spans.map(|span| span.version).collect(),
        })
    }
}
