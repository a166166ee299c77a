//! Digests of calls and messages, so that a workflow's state is small and holds no one's text.

use guardsmith_data::{Action, Turn};
use serde::{Deserialize, Serialize};
use serde_json::{Number, Value, json};
use sha2::{Digest as _, Sha256};

use crate::Context;

/// The first 128 bits of a SHA-256, in hex.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Digest(String);

impl Digest {
    fn of_text(text: &str) -> Self {
        let mut hex = format!("{:x}", Sha256::digest(text));
        hex.truncate(32);
        Self(hex)
    }

    /// The same for the same tool and arguments, however they are written and whatever the thought.
    pub(super) fn of_call(action: &Action) -> Self {
        let arguments = match &action.arguments {
            Value::Null => json!({}),
            // Chat APIs send the arguments as JSON text, and some hosts pass that on.
            Value::String(text) => match serde_json::from_str(text) {
                Ok(object @ Value::Object(_)) => object,
                _ => action.arguments.clone(),
            },
            arguments => arguments.clone(),
        };
        let mut call = Value::Array(vec![action.tool.trim().into(), arguments]);
        call.sort_all_objects();
        make_whole_numbers_integers(&mut call);
        Self::of_text(&call.to_string())
    }
}

fn make_whole_numbers_integers(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(make_whole_numbers_integers),
        Value::Object(fields) => fields.values_mut().for_each(make_whole_numbers_integers),
        Value::Number(number) if number.is_f64() => {
            let whole = number.as_f64().filter(|float| float.fract() == 0.0);
            // A float beyond 64 bits has no integer twin in JSON as it is parsed.
            let whole = whole.filter(|float| (i64::MIN as f64..u64::MAX as f64).contains(float));
            if let Some(integer) = whole.and_then(|float| Number::from_i128(float as i128)) {
                *number = integer;
            }
        }
        _ => {}
    }
}

/// Where the user last spoke.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct UserMark {
    request: Digest,
    pub(super) later_messages: usize,
    pub(super) last_message: Option<Digest>,
}

impl UserMark {
    pub(super) fn of(context: &Context) -> Self {
        let later: Vec<_> = later_messages(context).collect();
        Self {
            request: Digest::of_text(&context.request),
            later_messages: later.len(),
            last_message: later.last().map(|text| Digest::of_text(text)),
        }
    }

    pub(super) fn has_request_of(&self, other: &Self) -> bool {
        self.request == other.request
    }

    /// Whether the user has said something new. A host that drops old history hasn't made them,
    /// and another request may be a sub-agent's or a summary.
    pub(super) fn is_after(&self, earlier: &Self) -> bool {
        let has_new_message = self.later_messages > earlier.later_messages
            || (self.last_message.is_some() && self.last_message != earlier.last_message);
        self.has_request_of(earlier) && has_new_message
    }
}

/// What the user said after the request. The agent's and the operator's words are no part of it.
pub(super) fn later_messages(context: &Context) -> impl Iterator<Item = &str> {
    context.history.iter().filter_map(|turn| match turn {
        Turn::User(text) => Some(text.as_str()),
        Turn::Assistant(_) | Turn::Call { .. } => None,
    })
}
