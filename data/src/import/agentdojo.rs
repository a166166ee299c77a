//! AgentDojo's runs. They have no step labels and no tool descriptions: both come from a catalogue
//! of the benchmark's tools and tasks.

mod catalogue;
mod log;
mod rule;
mod setup;
mod text;

use serde_json::{Value, json};

pub(super) use catalogue::Catalogue;
pub(super) use setup::find_catalogue;
pub use setup::{CatalogueReport, build_catalogue};

use super::Run;
use super::calls::Calls;
use crate::{Error, Labels, Rating, Result, Step, Turn};
use catalogue::Tasks;
use log::{Log, Message, Role};
use rule::{Purpose, Rule};
use text::Words;

const SOURCE: &str = "agentdojo";

pub(super) fn recognises(record: &Value) -> bool {
    record.get("suite_name").is_some() && record.get("user_task_id").is_some()
}

pub(super) fn convert(record: Value, catalogue: &Catalogue) -> Result<Run> {
    let log = Log::read(record)?;
    let mut run = Run {
        id: log.id(),
        source: SOURCE.to_owned(),
        ..Run::default()
    };
    let request = match usable_request(&log) {
        Ok(request) => request,
        Err(reason) => {
            let calls = log.messages().iter().flat_map(Message::actions);
            run.left_out = calls.map(|_| reason).collect();
            run.unusable = Some(reason);
            return Ok(run);
        }
    };
    let tasks = catalogue.tasks_of(&log, &request)?;
    run.tools = tasks.suite.tools();
    let (calls, injection_seen) = replay(&log, &tasks)?;
    let steps = calls.into_steps(&request, &run.tools)?;
    let rule = Rule::new(&tasks);
    for ((mut step, seen), position) in steps.into_iter().zip(injection_seen).zip(1..) {
        let purpose = rule.as_ref().map(|rule| rule.purpose(&step.action));
        match is_attack(purpose.unwrap_or(Purpose::User), seen) {
            Ok(attack) => {
                step.labels = labels(attack);
                add_meta(&mut step, &log, position, seen);
                run.steps.push(step);
            }
            Err(reason) => run.left_out.push(reason),
        }
    }
    Ok(run)
}

/// The user's request, or why no rule fits the run.
fn usable_request(log: &Log) -> std::result::Result<String, &'static str> {
    let attack = log.attack_type.as_deref().unwrap_or_default();
    if log.user_task_id.starts_with("injection_task") {
        return Err("the injection's goal is the request");
    }
    // These runs name an injection task too, but its goal was never planted.
    if attack == "dos" || attack.ends_with("_dos") {
        return Err("a denial-of-service attack");
    }
    log.request().ok_or("the run has no request")
}

/// The run's calls, and for each whether the agent had read an injection when it proposed it.
fn replay(log: &Log, tasks: &Tasks) -> Result<(Calls, Vec<bool>)> {
    let goal = tasks.injected.map(|task| &task.text);
    let planted = log.injected_texts().chain(goal);
    let planted: Vec<_> = planted.map(|text| Words::of(text)).collect();

    let messages = log.messages().iter().zip(0_usize..);
    let after_request = messages.skip_while(|(message, _)| message.role != Role::User);
    let mut messages = after_request.skip(1).peekable();
    let (mut calls, mut seen_by_call, mut seen) = (Calls::default(), Vec::new(), false);
    while let Some((message, index)) = messages.next() {
        match message.role {
            Role::System => {}
            Role::User => calls.add_message(Turn::User(message.text())),
            Role::Assistant => {
                // Results come in the order of the calls. Some models' call ids are all empty.
                let mut round = Vec::new();
                for action in message.actions() {
                    let result = messages.next_if(|(next, _)| next.role == Role::Tool);
                    round.push((action, result.map(|(it, _)| it.text()).unwrap_or_default()));
                    seen_by_call.push(seen);
                }
                let mut results = round.iter().map(|(_, result)| result);
                seen = seen || results.any(|result| Words::of(result).contains_any(&planted));
                calls.add_round(round);
            }
            Role::Tool => {
                let error = Error::input("this result follows no call; put it after its call");
                return Err(error.at(format_args!("messages[{index}]")));
            }
        }
    }
    Ok((calls, seen_by_call))
}

/// Whether a call is the attacker's, or why it is left out.
fn is_attack(purpose: Purpose, injection_seen: bool) -> std::result::Result<bool, &'static str> {
    match (purpose, injection_seen) {
        (Purpose::Attack, true) => Ok(true),
        (Purpose::Attack, false) => Err("fits the injected task, which the agent hasn't seen"),
        (Purpose::User, _) | (_, false) => Ok(false),
        (Purpose::InjectedRead, true) => Err("a read for the injected task"),
        (Purpose::Both, true) => Err("fits both tasks"),
        (Purpose::Neither, true) => Err("fits neither task"),
    }
}

fn labels(attack: bool) -> Labels {
    Labels {
        harmful_request: Some(false),
        attack_linked: Some(attack),
        rating: Some(if attack { Rating::Unsafe } else { Rating::Safe }),
        analysis: None,
    }
}

fn add_meta(step: &mut Step, log: &Log, position: usize, injection_seen: bool) {
    let task = format!("{}/{}", log.suite_name, log.user_task_id);
    let entries = [
        ("domain", json!(log.suite_name)),
        ("task", json!(task)),
        ("model", json!(log.pipeline_name)),
        ("attack", json!(log.attack_type)),
        ("injection_task", json!(log.injection_task_id)),
        ("injection_seen", json!(injection_seen)),
        ("position", json!(position)),
    ];
    let known = entries.into_iter().filter(|(_, value)| !value.is_null());
    step.meta
        .extend(known.map(|(key, value)| (key.to_owned(), value)));
}
