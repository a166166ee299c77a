//! LiteLLM's generic guardrail API. Its pre-call hook sends the conversation, and its post-call
//! hook the model's tool calls.

mod conversations;

use std::sync::{Arc, Mutex};

use guardsmith_data::chat::{Conversation, proposed_call};
use guardsmith_data::parse_object;
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::Enforcement;
use super::call::{Call, check_id};
use super::checker::{Checker, objection};
use super::failure::{Outcome, invalid};
use super::worker::lock;
use crate::{Action, Context, Error, Result, json};
use conversations::Conversations;

const CONVERSATION_BYTES: usize = 128 << 20;
const MAX_PARALLEL_CALLS: usize = 64;

pub(super) struct LiteLlm {
    conversations: Mutex<Conversations>,
}

/// LiteLLM sends more fields, and adds new ones.
#[derive(Deserialize)]
struct Hook {
    input_type: Stage,
    litellm_call_id: Option<String>,
    litellm_trace_id: Option<String>,
    structured_messages: Option<Vec<Value>>,
    tools: Option<Vec<Value>>,
    texts: Option<Vec<String>>,
    tool_calls: Option<Vec<Value>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stage {
    Request,
    Response,
}

/// The tool calls of one response of the model, with all that came before.
struct Response {
    session: String,
    call_id: String,
    context: Arc<Context>,
    actions: Vec<Action>,
}

impl LiteLlm {
    pub(super) fn new() -> Self {
        Self {
            conversations: Mutex::new(Conversations::new(CONVERSATION_BYTES)),
        }
    }

    pub(super) async fn hook(&self, checker: &Arc<Checker>, text: &str) -> Outcome<Value> {
        let hook: Hook = parse_object(text).map_err(invalid)?;
        hook.check_ids()?;
        let objection = match hook.input_type {
            Stage::Request => {
                self.remember(&hook);
                None
            }
            Stage::Response if hook.tool_calls.as_ref().is_none_or(Vec::is_empty) => None,
            Stage::Response => match self.join(hook) {
                Ok(response) => response.first_objection(checker).await?,
                Err(error) => {
                    checker.metrics.litellm_unchecked.inc();
                    let is_enforced = checker.enforcement != Enforcement::MonitorOnly;
                    is_enforced.then(|| format!("guardsmith can't check the tool calls: {error}"))
                }
            },
        };
        Ok(match objection {
            Some(reason) => json!({"action": "BLOCKED", "blocked_reason": reason}),
            None => json!({"action": "NONE"}),
        })
    }

    /// Nothing is read or refused yet: the model may call no tool.
    fn remember(&self, hook: &Hook) {
        if let (Some(call_id), Some(conversation)) = (&hook.litellm_call_id, hook.conversation()) {
            lock(&self.conversations).keep(call_id, conversation);
        }
    }

    fn join(&self, hook: Hook) -> Result<Response> {
        let unknown = || {
            Error::input(
                "their conversation is unknown; retry, and check that the guardrail has \
                 `mode: [pre_call, post_call]`",
            )
        };
        let call_id = hook.litellm_call_id.clone().ok_or_else(unknown)?;
        let kept = lock(&self.conversations).get(&call_id);
        let conversation = kept.or_else(|| hook.conversation()).ok_or_else(unknown)?;
        let (messages, tools) = serde_json::from_str(&conversation).map_err(|_| unknown())?;
        let Conversation {
            system,
            request,
            tools,
            history,
        } = Conversation::read(messages, tools)?;
        let session = format!(
            "litellm:{}",
            hook.litellm_trace_id.as_ref().unwrap_or(&call_id)
        );
        Ok(Response {
            actions: hook.actions()?,
            context: Arc::new(Context {
                system,
                tools,
                history,
                session: Some(session.clone()),
                ..Context::new(request)
            }),
            session,
            call_id,
        })
    }
}

impl Hook {
    /// The messages and the tools as text, whose size is known.
    fn conversation(&self) -> Option<Arc<str>> {
        let messages = self.structured_messages.as_ref()?;
        Some(json!([messages, self.tools]).to_string().into())
    }

    fn actions(&self) -> Result<Vec<Action>> {
        let calls = self.tool_calls.as_deref().unwrap_or_default();
        if calls.len() > MAX_PARALLEL_CALLS {
            return Err(Error::input(format!(
                "there are over {MAX_PARALLEL_CALLS}; make fewer at once"
            )));
        }
        let said = self.texts.as_deref().unwrap_or_default().join("\n");
        let thought = Some(said.trim()).filter(|said| !said.is_empty());
        let action = |call| Ok(proposed_call(call, thought.map(String::from))?);
        calls.iter().map(action).collect()
    }

    fn check_ids(&self) -> Outcome<()> {
        let ids = [
            ("litellm_call_id", &self.litellm_call_id),
            ("litellm_trace_id", &self.litellm_trace_id),
        ];
        for (field, id) in ids {
            if let Some(id) = id {
                check_id(field, id)?;
            }
        }
        Ok(())
    }
}

impl Response {
    /// The feedback on the first call that may not run.
    async fn first_objection(self, checker: &Arc<Checker>) -> Outcome<Option<String>> {
        let call = |(index, action): (usize, Action)| {
            // After a fall-back to another model, one LiteLLM call has a second response.
            let digest = Sha256::digest(json!(action).to_string());
            let id = format!("{}/{index}/{digest:.16x}", self.call_id);
            Call::new(self.session.clone(), id, self.context.clone(), vec![action])
        };
        let calls = self.actions.into_iter().enumerate().map(call).collect();
        objection(&checker.check_together(calls).await?)
    }
}
