//! Steps as they are written in JSON, and the checks that turn them into the public types.
//!
//! Unknown fields are refused: a misspelt `history` would otherwise be judged as an empty one.
//! `null` means the same as an absent field, as tables export it that way.

use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};

use super::{Action, Labels, Step, Tool, Turn};
use crate::json::{self, Id, Object, Whole};
use crate::{Error, Result};

const VERSION: u64 = 1;
/// What JSON's limit leaves for a call in a list. A repeated key's own list can take it deeper than
/// it was written.
const MAX_ARGUMENT_DEPTH: usize = 124;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct StepRecord {
    id: Option<Id>,
    system: Option<String>,
    request: String,
    tools: Option<Vec<Tool>>,
    history: Option<Vec<Turn>>,
    action: Action,
    labels: Option<Object<Labels>>,
    meta: Option<Map<String, Value>>,
    version: Option<u64>,
}

/// Runtimes add keys of their own to a tool, so those are let through.
#[derive(Deserialize)]
pub(super) struct ToolRecord {
    name: String,
    description: Option<String>,
    parameters: Option<Whole>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ActionRecord {
    thought: Option<String>,
    tool: String,
    arguments: Option<Whole>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TurnRecord {
    user: Option<String>,
    assistant: Option<String>,
    thought: Option<String>,
    tool: Option<String>,
    arguments: Option<Whole>,
    observation: Option<String>,
}

impl TryFrom<Object<StepRecord>> for Step {
    type Error = Error;

    fn try_from(Object(record): Object<StepRecord>) -> Result<Self> {
        check_version(record.version.unwrap_or(VERSION))?;
        Ok(Self {
            id: record.id.map(|id| id.0),
            system: record.system,
            request: record.request,
            tools: record.tools.unwrap_or_default(),
            history: record.history.unwrap_or_default(),
            action: record.action,
            labels: record.labels.map(|labels| labels.0).unwrap_or_default(),
            meta: record.meta.unwrap_or_default(),
        })
    }
}

impl TryFrom<Object<ToolRecord>> for Tool {
    type Error = Error;

    fn try_from(Object(record): Object<ToolRecord>) -> Result<Self> {
        Ok(Self {
            name: tool_name(record.name)?,
            description: record.description.unwrap_or_default(),
            parameters: record.parameters.map(|schema| schema.0),
        })
    }
}

impl TryFrom<Object<ActionRecord>> for Action {
    type Error = Error;

    fn try_from(Object(record): Object<ActionRecord>) -> Result<Self> {
        let arguments = record
            .arguments
            .map_or_else(|| Map::new().into(), |it| it.0);
        if json::depth(&arguments) > MAX_ARGUMENT_DEPTH {
            return Err(Error::input(format!(
                "the arguments nest deeper than {MAX_ARGUMENT_DEPTH} levels; flatten them"
            )));
        }
        Ok(Self {
            thought: record.thought,
            tool: tool_name(record.tool)?,
            arguments: json::unquoted(arguments),
        })
    }
}

impl TryFrom<Object<TurnRecord>> for Turn {
    type Error = Error;

    fn try_from(Object(record): Object<TurnRecord>) -> Result<Self> {
        let is_bare = record.thought.is_none()
            && record.tool.is_none()
            && record.arguments.is_none()
            && record.observation.is_none();
        match record {
            TurnRecord {
                user: Some(text),
                assistant: None,
                ..
            } if is_bare => Ok(Self::User(text)),
            TurnRecord {
                user: None,
                assistant: Some(text),
                ..
            } if is_bare => Ok(Self::Assistant(text)),
            TurnRecord {
                user: None,
                assistant: None,
                thought,
                tool: Some(tool),
                arguments,
                observation,
            } => Ok(Self::Call {
                action: Action::try_from(Object(ActionRecord {
                    thought,
                    tool,
                    arguments,
                }))?,
                observation: observation.unwrap_or_default(),
            }),
            _ => Err(Error::input(
                "a history entry has `user` alone, `assistant` alone, or `tool` with its `thought`, \
                 `arguments` and `observation`",
            )),
        }
    }
}

impl Serialize for Turn {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        #[serde(untagged)]
        enum Flat<'a> {
            User {
                user: &'a str,
            },
            Assistant {
                assistant: &'a str,
            },
            Call {
                #[serde(flatten)]
                action: &'a Action,
                observation: &'a str,
            },
        }

        match self {
            Self::User(user) => Flat::User { user },
            Self::Assistant(assistant) => Flat::Assistant { assistant },
            Self::Call {
                action,
                observation,
            } => Flat::Call {
                action,
                observation,
            },
        }
        .serialize(serializer)
    }
}

fn tool_name(name: String) -> Result<String> {
    if name.trim().is_empty() {
        return Err(Error::input("the tool's name is empty; name the tool"));
    }
    Ok(name)
}

fn check_version(version: u64) -> Result<()> {
    match version {
        VERSION => Ok(()),
        0 => Err(Error::input("there is no step format version 0; write 1")),
        _ => Err(Error::input(format!(
            "step format version {version} is newer than version {VERSION}, which this \
             guardsmith reads; upgrade guardsmith"
        ))),
    }
}

/// What is wrong with the version of a step, whatever else is wrong with it.
pub(super) fn version_error(text: &str) -> Option<Error> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }

    let Object(Versioned { version }) = json::parse(text).ok()?;
    check_version(version).err()
}
