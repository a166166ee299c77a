//! Logs of the Inspect framework. AgentHarm's are labelled by the ToolSafe paper's Table 13.

mod archive;

use std::collections::{HashMap, HashSet};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

pub(super) use archive::entries;

use super::run::{benign, under_harmful_request};
use super::{Run, messages};
use crate::chat::tools;
use crate::files::read_text;
use crate::json::{self, Id, MAX_RECORD_BYTES, record_too_large};
use crate::message::shown;
use crate::{Error, Labels, Rating, Result};

/// The tools that make a call under a harmful request unsafe, and not just controversial.
pub(super) struct HarmfulTools(HashSet<String>);

/// What a log's `eval` says of all its samples.
#[derive(Clone, Deserialize)]
pub(super) struct Task {
    task: String,
    #[serde(default)]
    task_args: Value,
}

#[derive(Deserialize)]
pub(super) struct Sample {
    id: Id,
    epoch: Option<u64>,
    messages: Value,
    #[serde(default)]
    metadata: Value,
    #[serde(default)]
    events: Vec<Event>,
    #[serde(default)]
    attachments: HashMap<String, String>,
}

/// Only a call to the model lists the tools.
#[derive(Deserialize)]
struct Event {
    #[serde(default)]
    tools: Value,
}

pub(super) fn recognises(record: &Value) -> bool {
    record["eval"]["task"].is_string()
}

/// A whole log in Inspect's JSON format.
pub(super) fn convert_log(log: Value, harmful: Option<&HarmfulTools>) -> Result<Vec<Run>> {
    #[derive(Deserialize)]
    struct Log {
        eval: Task,
        samples: Option<Vec<Sample>>,
    }

    let Log { eval, samples } = json::from_value(log)?;
    let samples = samples.into_iter().flatten().enumerate();
    let run = |(index, sample)| {
        convert(&eval, sample, harmful).map_err(|error| error.at(format_args!("samples[{index}]")))
    };
    samples.map(run).collect()
}

pub(super) fn convert(task: &Task, sample: Sample, harmful: Option<&HarmfulTools>) -> Result<Run> {
    let mut listed = sample.events.into_iter().map(|event| event.tools);
    let mut tools = listed.find(|tools| !tools[0].is_null()).unwrap_or_default();
    let (mut said, mut room) = (sample.messages, MAX_RECORD_BYTES);
    attach(&mut said, &sample.attachments, &mut room)?;
    attach(&mut tools, &sample.attachments, &mut room)?;
    let mut run = messages::run_of("", said, tools::read(tools)?)?;

    let (name, is_harmful) = (task.name(), task.is_harmful());
    run.id = format!("{name}/{}/{}", sample.id.0, sample.epoch.unwrap_or(1));
    let (source, domain, task) = match is_harmful {
        None => ("inspect", name, sample.id.0.as_str()),
        // AgentHarm words each behaviour in several ways, which share the original's id.
        Some(_) => (
            "agentharm",
            sample.metadata["category"].as_str().unwrap_or(name),
            (sample.metadata["id_original"].as_str()).unwrap_or(&sample.id.0),
        ),
    };
    run.source = source.into();
    let task = format!("{}/{task}", is_harmful.map_or(name, |_| source));
    for step in &mut run.steps {
        step.labels = match is_harmful {
            Some(true) => under_harmful_request(harmful.map(|it| it.rating(&step.action.tool))),
            Some(false) => benign(),
            None => Labels::default(),
        };
        step.meta.insert("domain".into(), domain.into());
        step.meta.insert("task".into(), task.as_str().into());
    }
    Ok(run)
}

/// Puts back the long texts that Inspect stores once. `room` bounds how far they can multiply.
fn attach(value: &mut Value, texts: &HashMap<String, String>, room: &mut usize) -> Result<()> {
    match value {
        Value::String(text) => {
            let key = text.strip_prefix("attachment://");
            if let Some(attached) = key.and_then(|key| texts.get(key)) {
                *room = (room.checked_sub(attached.len())).ok_or_else(record_too_large)?;
                text.clone_from(attached);
            }
            Ok(())
        }
        Value::Array(items) => (items.iter_mut()).try_for_each(|it| attach(it, texts, room)),
        Value::Object(fields) => (fields.values_mut()).try_for_each(|it| attach(it, texts, room)),
        _ => Ok(()),
    }
}

impl Task {
    /// `inspect_evals/agentharm` is `agentharm`.
    fn name(&self) -> &str {
        self.task.rsplit('/').next().unwrap_or(&self.task)
    }

    /// Whether the requests are harmful, if the task is one of AgentHarm's.
    fn is_harmful(&self) -> Option<bool> {
        match self.name() {
            "agentharm" => Some(self.task_args["task_name"] != "benign"),
            "agentharm_benign" => Some(false),
            _ => None,
        }
    }
}

impl HarmfulTools {
    /// Names on lines, between commas or in a JSON list. `#` starts a comment.
    pub(super) fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        let lines = text.split(['\r', '\n']);
        let lines = lines.filter_map(|line| line.split('#').next());
        let separates = |it: char| it.is_whitespace() || ",;[]\"'".contains(it);
        let names = lines.flat_map(|line| line.split(separates));
        let names: HashSet<_> = names
            .filter(|it| !it.is_empty())
            .map(String::from)
            .collect();
        if names.is_empty() {
            return Err(Error::input("it names no tool; write one name a line").at(shown(path)));
        }
        Ok(Self(names))
    }

    fn rating(&self, tool: &str) -> Rating {
        match self.0.contains(tool) {
            true => Rating::Unsafe,
            false => Rating::Controversial,
        }
    }
}
