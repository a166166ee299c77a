//! From messages in any style to who said, called and returned what.

use std::mem::take;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::content::{is_of_kind, parts_text, text};
use super::{dialects, system_text, written};
use crate::json::{self, Id, Object};
use crate::message::{quoted, unknown_name};
use crate::react::parse_arguments;
use crate::{Action, Error, Result};

pub(super) enum Event {
    System(String),
    User(String),
    /// A message of the agent's that has no call.
    Assistant(String),
    /// Calls that were proposed together.
    Calls(Vec<Call>),
    Result {
        id: Option<String>,
        text: String,
    },
}

pub(super) struct Call {
    pub(super) id: Option<String>,
    pub(super) action: Action,
}

#[derive(Deserialize)]
struct Message {
    role: String,
    #[serde(default)]
    content: Value,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<Object<ToolCall>>>,
    function_call: Option<Value>,
    tool_call_id: Option<Id>,
    /// Inspect's, for a call that failed.
    #[serde(default)]
    error: Value,
}

/// OpenAI puts the name and the arguments under `function`; Inspect puts the name there.
#[derive(Deserialize)]
struct ToolCall {
    id: Option<Id>,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

/// Each event with the index of its message.
pub(super) fn read(messages: Value) -> Result<Vec<(usize, Event)>> {
    #[derive(Deserialize)]
    struct List {
        messages: Vec<Object<Message>>,
    }

    let at = |index| move |error: Error| error.at(format_args!("messages[{index}]"));
    let mut messages = json::unquoted_list(messages);
    if let Some(messages) = messages.as_array_mut() {
        dialects::translate_all(messages)?;
    }
    let list = Map::from_iter([("messages".into(), messages)]);
    let List { messages } = json::from_value(list.into())?;
    // Where the API made the calls, prose that looks like one ran nothing.
    let in_text = !messages.iter().any(|message| message.0.has_calls());
    let mut events: Vec<(usize, Event)> = Vec::new();
    let mut awaits_result = false;
    for (index, Object(message)) in messages.into_iter().enumerate() {
        let found = match message.role.to_lowercase().as_str() {
            "system" | "developer" => Ok(vec![Event::System(system_text(&message.content))]),
            "user" | "human" if !awaits_result => Ok(message.user_events()),
            "assistant" | "ai" | "model" => message.assistant_events(in_text),
            "tool" | "function" | "user" | "human" => Ok(message.results(in_text)),
            role => Err(unknown_name(
                "role",
                role,
                &["system", "user", "assistant", "tool"],
            )),
        };
        let found = found.map_err(at(index))?;
        awaits_result = match found.last() {
            // Prose after a call must not turn its result into the user's words.
            None | Some(Event::System(_) | Event::Assistant(_)) => awaits_result,
            Some(last) => in_text && matches!(last, Event::Calls(_)),
        };
        events.extend(found.into_iter().map(|event| (index, event)));
    }
    Ok(events)
}

impl Message {
    fn has_calls(&self) -> bool {
        self.tool_calls.iter().flatten().next().is_some()
            || self.function_call.is_some()
            || self.blocks().iter().any(is_call)
    }

    fn blocks(&self) -> &[Value] {
        self.content.as_array().map_or(&[], Vec::as_slice)
    }

    fn result_blocks(&self) -> Vec<Event> {
        self.blocks().iter().filter_map(result_block).collect()
    }

    /// Anthropic's API, and Qwen's chat template, send tools' results in the user's name.
    fn user_events(self) -> Vec<Event> {
        let mut events = self.result_blocks();
        let said = text(&self.content);
        if let Some(results) = tagged_results(&said) {
            events.extend(results);
        } else if !said.trim().is_empty() {
            events.push(Event::User(said));
        }
        events
    }

    fn results(self, in_text: bool) -> Vec<Event> {
        let blocks = self.result_blocks();
        if !blocks.is_empty() {
            return blocks;
        }
        let mut text = text(&self.content);
        if let Some(error) = self.error["message"].as_str().or(self.error.as_str()) {
            text = format!("{text}\n{error}").trim().to_owned();
        }
        if in_text {
            if let Some(results) = tagged_results(&text) {
                return results;
            }
            if let Some(observation) = text.trim_start().strip_prefix("Observation:") {
                text = observation.trim().to_owned();
            }
        }
        let id = self.tool_call_id.map(|id| id.0);
        vec![Event::Result { id, text }]
    }

    fn assistant_events(mut self, in_text: bool) -> Result<Vec<Event>> {
        self.blocks().iter().try_for_each(refuse_unread_call)?;
        if in_text {
            let actions = written::calls(&text(&self.content))?.into_iter();
            let calls = actions.map(|action| Call { id: None, action });
            let event = together(calls.collect()).or_else(|| self.reply());
            return Ok(Vec::from_iter(event));
        }
        let listed = self.take_listed_calls();
        let mut thought = self.reasoning_content.take().unwrap_or_default();
        if !self.content.is_array() {
            thought = format!("{thought}\n{}", text(&self.content));
        }
        let (mut events, mut calls) = (Vec::new(), Vec::new());
        // A provider's own tools run within the message: what follows a result has seen it.
        let is_result = |block: &Value| is_of_kind(block, "tool_result");
        for blocks in self.blocks().split_inclusive(is_result) {
            thought = format!("{}\n{}", thought.trim_end(), parts_text(blocks));
            let with_id = |block: &Value| (block["id"].as_str().map(String::from), block.clone());
            calls.extend(blocks.iter().filter(|block| is_call(block)).map(with_id));
            if let Some(result) = blocks.last().and_then(result_block) {
                events.extend(propose(take(&mut calls), &mut thought)?);
                events.push(result);
            }
        }
        calls.extend(listed);
        events.extend(propose(calls, &mut thought)?.or_else(|| self.reply()));
        Ok(events)
    }

    /// What the user was shown after the message's last call or result, if anything.
    fn reply(&self) -> Option<Event> {
        let blocks = self.blocks().iter().rev();
        let mut shown: Vec<Value> = blocks
            .take_while(|block| !is_call(block) && !is_of_kind(block, "tool_result"))
            .filter(|block| !is_of_kind(block, "thinking") && !is_of_kind(block, "reasoning"))
            .cloned()
            .collect();
        shown.reverse();
        let said = match self.content.is_array() {
            true => parts_text(&shown),
            false => text(&self.content),
        };
        (!said.trim().is_empty()).then_some(Event::Assistant(said))
    }

    fn take_listed_calls(&mut self) -> Vec<Unread> {
        let listed = self.tool_calls.take().into_iter().flatten();
        let listed = listed.map(|Object(call)| (call.id.map(|id| id.0), call.fields.into()));
        let mut calls: Vec<Unread> = listed.collect();
        // Some clients repeat the first call in the older field.
        if calls.is_empty() && !self.blocks().iter().any(is_call) {
            calls.extend(self.function_call.take().map(|call| (None, call)));
        }
        calls
    }
}

/// A call's id and its fields.
type Unread = (Option<String>, Value);

/// The calls, if there are any, use up the thought.
fn propose(calls: Vec<Unread>, thought: &mut String) -> Result<Option<Event>> {
    if calls.is_empty() {
        return Ok(None);
    }
    let thought = Some(take(thought).trim().to_owned()).filter(|thought| !thought.is_empty());
    let calls = calls.into_iter().map(|(id, fields)| {
        let action = action(&fields, thought.clone(), parse_arguments)?;
        Ok(Call { id, action })
    });
    calls.collect::<Result<_>>().map(together)
}

fn together(calls: Vec<Call>) -> Option<Event> {
    (!calls.is_empty()).then_some(Event::Calls(calls))
}

fn is_call(block: &Value) -> bool {
    is_of_kind(block, "tool_use")
}

/// Taken for prose, a block such as `tool-call` would be lost without a word.
fn refuse_unread_call(block: &Value) -> Result<()> {
    let first_key = || Some(block.as_object()?.keys().next()?.as_str());
    match block["type"].as_str().or_else(first_key) {
        Some(kind) if kind.to_lowercase().ends_with("call") => Err(Error::input(format!(
            "a call in a {} block can't be read; put it in `tool_calls` or a `tool_use` block",
            quoted(kind)
        ))),
        _ => Ok(()),
    }
}

fn result_block(block: &Value) -> Option<Event> {
    is_of_kind(block, "tool_result").then(|| Event::Result {
        id: block["tool_use_id"].as_str().map(String::from),
        text: text(&block["content"]),
    })
}

fn tagged_results(said: &str) -> Option<Vec<Event>> {
    let result = |text: &str| Event::Result {
        id: None,
        text: text.into(),
    };
    Some(written::results(said)?.map(result).collect())
}

pub(super) fn action(
    call: &Value,
    thought: Option<String>,
    read_arguments: fn(&str) -> Value,
) -> Result<Action> {
    let call = [&call["function"], &call["custom"]]
        .into_iter()
        .find(|it| it.is_object())
        .unwrap_or(call);
    let name = call["name"].as_str().or(call["function"].as_str());
    let tool = (name.filter(|name| !name.trim().is_empty()))
        .ok_or_else(|| Error::input("a call names no tool; give it a `name`"))?;
    let given = ["arguments", "input", "args"].map(|key| &call[key]);
    let arguments = match given.into_iter().find(|value| !value.is_null()) {
        Some(Value::String(text)) => read_arguments(text),
        Some(arguments) => arguments.clone(),
        None => Map::new().into(),
    };
    Ok(Action {
        thought,
        tool: tool.to_owned(),
        arguments,
    })
}
