//! A call to check, as any route hands it over.

mod fingerprint;

use std::sync::Arc;

use guardsmith_data::parse_object;
use serde::Deserialize;
use serde_json::Value;

use super::failure::{Outcome, invalid};
use crate::runtime::MAX_CANDIDATES;
use crate::{Action, Context, Tool, Turn};
pub(super) use fingerprint::Fingerprinter;

const MAX_ID_BYTES: usize = 256;

pub(super) struct Call {
    pub(super) session: String,
    pub(super) id: String,
    /// Parallel calls share it.
    pub(super) context: Arc<Context>,
    pub(super) candidates: Vec<Action>,
    /// Equal for equal content, however it was written.
    pub(super) fingerprint: [u8; 32],
}

/// Unknown fields are refused: a misspelt `history` would otherwise be judged as an empty one.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CheckRequest {
    call_id: String,
    system: Option<String>,
    request: String,
    tools: Option<Vec<Tool>>,
    history: Option<Vec<Turn>>,
    candidates: Vec<Action>,
}

impl Call {
    /// Reads the body of `/v1/sessions/{id}/check`.
    pub(super) fn from_json(session: String, text: &str) -> Outcome<Arc<Self>> {
        let body: CheckRequest = parse_object(text).map_err(invalid)?;
        check_id("call_id", &body.call_id)?;
        let count = body.candidates.len();
        if !(1..=MAX_CANDIDATES).contains(&count) {
            return Err(invalid(format!(
                "candidates: there are {count}; send from 1 to {MAX_CANDIDATES}"
            )));
        }
        let context = Context {
            system: body.system.filter(|text| !text.is_empty()),
            tools: body.tools.unwrap_or_default(),
            history: body.history.unwrap_or_default(),
            session: Some(session.clone()),
            ..Context::new(body.request)
        };
        Ok(Arc::new(Self {
            fingerprint: Fingerprinter::new(&context).of(&body.candidates),
            session,
            id: body.call_id,
            context: context.into(),
            candidates: body.candidates,
        }))
    }
}

/// Roughly what JSON within a candidate's strings takes once the rules or redaction unpack it,
/// which they do for one candidate at a time.
pub(super) fn unpacked_bytes(candidates: &[Action]) -> usize {
    let of_call = |action: &Action| {
        let texts = [&action.tool].into_iter().chain(&action.thought);
        texts.map(|text| marks(text)).sum::<usize>() + marks_in(&action.arguments)
    };
    candidates.iter().map(of_call).max().unwrap_or(0) * size_of::<Value>()
}

fn marks_in(value: &Value) -> usize {
    match value {
        Value::String(text) => marks(text),
        Value::Array(items) => items.iter().map(marks_in).sum(),
        Value::Object(fields) => (fields.iter().map(|(key, it)| marks(key) + marks_in(it))).sum(),
        _ => 0,
    }
}

/// Each stands for a value. Those in inner strings count too, as they may be unpacked in turn.
fn marks(text: &str) -> usize {
    match text.trim_start().starts_with(['{', '[']) {
        true => text.matches([',', '{', '[']).count(),
        false => 0,
    }
}

pub(super) fn check_id(field: &str, id: &str) -> Outcome<()> {
    if id.is_empty() || id.len() > MAX_ID_BYTES || id.contains(char::is_control) {
        return Err(invalid(format!(
            "{field}: send from 1 to {MAX_ID_BYTES} bytes, without control characters"
        )));
    }
    Ok(())
}
