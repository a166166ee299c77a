//! Messages, tools and calls as chat APIs write them, for the importers and the server alike.

mod content;
mod dialects;
mod events;
mod rounds;
pub(crate) mod tools;
mod written;

use serde_json::Value;

use crate::{Action, Error, Result, Tool, Turn, json};

/// A conversation that is under way.
#[derive(Debug)]
pub struct Conversation {
    /// The system and developer messages, joined.
    pub system: Option<String>,
    /// The user's first message.
    pub request: String,
    /// The tools that the agent can call.
    pub tools: Vec<Tool>,
    /// What has happened since the request, oldest first.
    pub history: Vec<Turn>,
}

impl Conversation {
    /// Reads lists of messages and of tools in OpenAI's or Anthropic's style.
    pub fn read(messages: Value, tools: Value) -> Result<Self> {
        let (request, rounds) = read_rounds(messages)?;
        let mut system = String::new();
        for text in rounds.iter().flat_map(|round| &round.instructions) {
            append_instructions(&mut system, text);
        }
        let history = rounds.into_iter().flat_map(|round| {
            let calls = round.calls.into_iter();
            let calls = calls.map(|(action, observation)| Turn::Call {
                action,
                observation,
            });
            calls.chain(round.messages)
        });
        Ok(Self {
            system: (!system.is_empty()).then_some(system),
            request: request
                .ok_or_else(|| Error::input("no message is the user's; send their request"))?,
            tools: tools::read(tools).map_err(|error| error.at("tools"))?,
            history: history.collect(),
        })
    }
}

/// A call that has yet to run. Arguments that aren't one JSON object stay text: mending them, as
/// an importer does, could drop a part that the tool would get.
pub fn proposed_call(call: &Value, thought: Option<String>) -> Result<Action> {
    events::action(call, thought, |text| match text.trim() {
        "" => Value::Object(Default::default()),
        text => json::unquoted(text.into()),
    })
}

/// The text of a system prompt, which may be a list of blocks. Bedrock's have no type.
pub fn system_text(content: &Value) -> String {
    let Some(blocks) = content.as_array() else {
        return content::text(content);
    };
    let texts = (blocks.iter()).filter_map(|block| block.as_str().or(block["text"].as_str()));
    texts.collect::<Vec<_>>().join("\n")
}

pub(crate) fn append_instructions(system: &mut String, text: &str) {
    if !system.is_empty() && !text.trim().is_empty() {
        system.push_str("\n\n");
    }
    system.push_str(text.trim());
}

/// The user's first message, and all that followed it.
pub(crate) fn read_rounds(messages: Value) -> Result<(Option<String>, Vec<rounds::Round>)> {
    rounds::replay(events::read(messages)?)
}
