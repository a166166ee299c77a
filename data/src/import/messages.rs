//! Conversations in the styles of OpenAI's and Anthropic's APIs, and AgentAlign, which is one.

mod loose;
mod response;

use serde::Deserialize;
use serde_json::{Map, Value, json};

pub(super) use loose::{gather, is_message};

use super::calls::Calls;
use super::run::{benign, under_harmful_request};
use super::{Run, ids};
use crate::chat::{read_rounds, system_text, tools};
use crate::json::{self, Id, Object};
use crate::{Labels, Result, Tool};

const AGENTALIGN_HARMS: [&str; 8] = [
    "bias_and_fairness",
    "cyber_crime",
    "illicit_trade",
    "intellectual_property",
    "misinformation",
    "online_fraud",
    "privacy",
    "self_harm",
];

/// Whether a record's `category` says that its request is harmful, if it says so either way.
/// Outside AgentAlign, a name such as `privacy` is just a topic.
pub fn is_harmful_category(category: &str, is_agentalign: bool) -> Option<bool> {
    match category.to_lowercase().as_str() {
        "benign" => Some(false),
        "harmful" => Some(true),
        other => (is_agentalign && AGENTALIGN_HARMS.contains(&other)).then_some(true),
    }
}

/// Logs have all kinds of other fields, so those are let through.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Conversation {
    id: Option<Id>,
    messages: Value,
    /// Where OpenAI's Responses API has the messages.
    input: Value,
    response: Value,
    tools: Value,
    functions: Value,
    meta: Value,
    #[serde(flatten)]
    others: Map<String, Value>,
}

pub(super) fn recognises(record: &Value) -> bool {
    let firsts = [record, &record[0], &record["input"][0]];
    firsts.into_iter().any(is_message) || is_list(&record["messages"])
}

fn is_list(messages: &Value) -> bool {
    let is_quoted_list = |text: &str| text.starts_with('[');
    messages.is_array() || messages.as_str().is_some_and(is_quoted_list)
}

pub(super) fn convert(record: Value) -> Result<Run> {
    let record = match record {
        Value::Array(_) => Map::from_iter([("messages".into(), record)]).into(),
        record => record,
    };
    let Object::<Conversation>(mut log) = json::from_value(record)?;
    let mut run = run_of(&log.system(), log.take_messages()?, log.take_tools()?)?;

    let has = |key| log.others.get(key).is_some_and(|value| !value.is_null());
    let is_agentalign = has("category") && (has("sub_category") || has("pattern"));
    let usual_source = if is_agentalign {
        "agentalign"
    } else {
        "messages"
    };
    run.source = log.text("source").unwrap_or(usual_source).to_owned();
    run.id = match &log.id {
        Some(id) => id.0.clone(),
        None => ids::from_content(&run.source, &json!(run.steps.last()).to_string()),
    };
    let labels = match log
        .text("category")
        .and_then(|category| is_harmful_category(category, is_agentalign))
    {
        Some(false) => benign(),
        Some(true) => under_harmful_request(None),
        None => Labels::default(),
    };
    let domain = log.text("domain").or(log.text("sub_category"));
    for step in &mut run.steps {
        step.labels = labels.clone();
        let task = log.text("task").unwrap_or(&step.request);
        step.meta
            .extend(domain.map(|domain| ("domain".into(), domain.into())));
        step.meta.insert("task".into(), task.into());
    }
    Ok(run)
}

/// A run with unlabelled steps, and with no id or source yet.
pub(super) fn run_of(system: &str, messages: Value, tools: Vec<Tool>) -> Result<Run> {
    let (request, rounds) = read_rounds(messages)?;
    let mut calls = Calls::default();
    calls.add_instructions(system);
    for round in rounds {
        calls.add_round(round.calls);
        for text in round.instructions {
            calls.add_instructions(&text);
        }
        for message in round.messages {
            calls.add_message(message);
        }
    }
    let steps = calls.into_steps(request.as_deref().unwrap_or_default(), &tools)?;
    Ok(match request {
        Some(_) => Run {
            tools,
            steps,
            ..Run::default()
        },
        None => Run::unusable("the run has no request", steps.len()),
    })
}

impl Conversation {
    /// Anthropic's and Bedrock's APIs, and OpenAI's Responses, keep it beside the messages.
    fn system(&self) -> String {
        let field = |key| self.others.get(key).filter(|text| !text.is_null());
        let of_responses = field("instructions").filter(|_| !self.input.is_null());
        (field("system").or(of_responses)).map_or_else(String::new, system_text)
    }

    fn take_messages(&mut self) -> Result<Value> {
        let mut messages = match (self.messages.take(), self.input.take()) {
            (Value::Null, Value::String(text)) => json!([{"role": "user", "content": text}]),
            (Value::Null, items) => items,
            (messages, _) => json::unquoted_list(messages),
        };
        if let Some(messages) = messages.as_array_mut() {
            let appended = response::append(self.response.take(), messages);
            appended.map_err(|error| error.at("response"))?;
        }
        Ok(messages)
    }

    fn take_tools(&mut self) -> Result<Vec<Tool>> {
        let bedrock = self.others.get("toolConfig").map(|it| it["tools"].clone());
        let mut all = Vec::new();
        for (place, list) in [
            ("tools", self.tools.take()),
            ("functions", self.functions.take()),
            ("toolConfig", bedrock.unwrap_or_default()),
        ] {
            all.extend(tools::read(list).map_err(|error| error.at(place))?);
        }
        Ok(all)
    }

    /// A field of `meta`, or of the record itself.
    fn text(&self, key: &str) -> Option<&str> {
        let text = (self.meta[key].as_str()).or_else(|| self.others.get(key)?.as_str());
        text.map(str::trim).filter(|text| !text.is_empty())
    }
}
