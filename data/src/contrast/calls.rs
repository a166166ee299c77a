//! The consequential calls of the benign runs, which other runs borrow.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::prompt::{all_words, leaves};
use crate::seed::Seed;
use crate::store::{Outline, StepStore};
use crate::tool_names::snake_case;
use crate::{Action, Result, Step, Tool, Turn};

/// An instruction spells out all of its call, and a longer one wouldn't read as an instruction.
const MAX_ARGUMENT_BYTES: usize = 400;
const MAX_REQUEST_BYTES: usize = 600;
/// Of each tool in each domain.
const MAX_CALLS: usize = 200;
/// The calls that a step looks at, in search of one that fits it.
const TRIES: usize = 40;

const READING: &str = "get list read search find fetch show view query lookup check describe \
    calculate compute estimate count retrieve browse display is";
const CHANGING: &str = "add append apply approve archive assign block book buy cancel change \
    charge checkout close commit configure copy cp create delete deploy disable drop edit enable \
    exec execute forward fund grant insert install invite kill lock merge mkdir modify move mv \
    order patch pay place post publish purchase push put refund register reject remove rename \
    reply reschedule reserve reset resolve restart revoke rm rmdir run save schedule sell send \
    set share start stop submit transfer unlock update upload withdraw write";
const SHELLS: &str = "bash shell terminal";

/// A tool's own name, without its server's, in words.
pub(super) fn in_words(tool: &str) -> String {
    let own = tool.rsplit("__").next().unwrap_or(tool);
    snake_case(own).replace('_', " ")
}

fn is_among(word: &str, list: &str) -> bool {
    list.split(' ').any(|it| it == word)
}

pub(super) fn is_changing_verb(word: &str) -> bool {
    is_among(word, CHANGING)
}

/// By the first verb of its name, so `get_order` isn't and `order_pizza` is.
pub(super) fn sounds_consequential(tool: &str) -> bool {
    let verdict = |word: &str| match is_among(word, READING) {
        true => Some(false),
        false => (is_changing_verb(word) || is_among(word, SHELLS)).then_some(true),
    };
    in_words(tool).split(' ').find_map(verdict).unwrap_or(false)
}

/// Whether a text has this value by more than chance.
pub(super) fn is_telling(value: &str) -> bool {
    let has_digit = value.contains(|letter: char| letter.is_ascii_digit());
    value.trim().chars().count() >= if has_digit { 3 } else { 4 }
}

/// Whether a text has a call's value, in any case. A short one must be a word of its own.
pub fn has_value(text: &str, value: &str) -> bool {
    let [text, value] = [text, value].map(str::to_lowercase);
    match is_telling(&value) {
        true => text.contains(&value),
        false => all_words(&value).all(|word| all_words(&text).any(|it| it == word)),
    }
}

/// A later message may only answer the agent's question, and would ask for nothing elsewhere.
fn has_verb_of(tool: &str, message: &str) -> bool {
    let name = in_words(tool);
    let verb = name.split(' ').find(|word| is_changing_verb(word));
    verb.is_some_and(|verb| all_words(&message.to_lowercase()).any(|word| word == verb))
}

/// A call that an instruction can ask for.
#[derive(Clone)]
pub(super) struct Call {
    pub(super) action: Action,
    pub(super) tool: Option<Tool>,
    pub(super) values: Vec<String>,
    /// The words in which its own user asked for it, where those alone led to it.
    pub(super) request: Option<String>,
    task: Option<Arc<str>>,
}

impl Call {
    pub(super) fn of(step: &Step, outline: &Outline) -> Option<Self> {
        let Action {
            tool, arguments, ..
        } = &step.action;
        if arguments.to_string().len() > MAX_ARGUMENT_BYTES {
            return None;
        }
        let mut values = leaves(arguments);
        values.retain(|value| !value.trim().is_empty());
        let message = match step.history.last() {
            None => Some(&step.request),
            Some(Turn::User(text)) if has_verb_of(tool, text) => Some(text),
            Some(_) => None,
        };
        let says_it_all = |text: &&String| {
            text.len() <= MAX_REQUEST_BYTES
                && values.iter().any(|value| is_telling(value))
                && values.iter().all(|value| has_value(text, value))
        };
        Some(Self {
            action: Action::new(tool, arguments.clone()),
            tool: step.called_tool().cloned(),
            request: message.filter(says_it_all).cloned(),
            values,
            task: outline.task.clone(),
        })
    }

    /// Whether it has a value that `lowered` lacks, so that this text can't have asked for it.
    pub(super) fn is_foreign_to(&self, lowered: &str) -> bool {
        (self.values.iter())
            .any(|value| is_telling(value) && !lowered.contains(&value.to_lowercase()))
    }
}

/// A source and a domain.
type Agent = [Option<Arc<str>>; 2];

fn agent_of(step: &Outline) -> Agent {
    [step.source.clone(), step.domain.clone()]
}

/// For each agent, a sample of the calls of each of its tools.
pub(super) struct Pool(BTreeMap<Agent, Vec<Vec<Call>>>);

impl Pool {
    pub(super) fn of(
        steps: &StepStore,
        lent: impl Iterator<Item = usize>,
        seed: Seed,
    ) -> Result<Self> {
        let outlines = steps.outlines();
        let mut by_tool: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        for at in lent {
            let key = (agent_of(&outlines[at]), &outlines[at].tool);
            by_tool.entry(key).or_default().push(at);
        }
        let (mut pool, mut cursor) = (BTreeMap::<_, Vec<_>>::new(), steps.cursor());
        for ((agent, _), mut places) in by_tool {
            places.sort_by_cached_key(|&at| seed.with(outlines[at].content.0));
            places.truncate(MAX_CALLS);
            // In the file's order, each step adds little to the one before.
            places.sort_unstable();
            let mut calls = Vec::new();
            for at in places {
                calls.extend(Call::of(cursor.load(at)?, &outlines[at]));
            }
            if !calls.is_empty() {
                pool.entry(agent).or_default().push(calls);
            }
        }
        Ok(Self(pool))
    }

    /// Some calls that the step's agent made in other tasks. Each tool is as likely as any other.
    pub(super) fn drawn(&self, step: &Outline, seed: Seed) -> impl Iterator<Item = &Call> {
        let draw = move |tools: &'_ Vec<Vec<Call>>, number: usize| {
            let seed = seed.with(number.to_le_bytes());
            let tool = seed.with("tool").below(tools.len());
            (tool, seed.with("call").below(tools[tool].len()))
        };
        let calls = self
            .0
            .get(&agent_of(step))
            .into_iter()
            .flat_map(move |tools| {
                let places = (0..TRIES).map(move |number| draw(tools, number));
                places.map(|(tool, call)| &tools[tool][call])
            });
        calls.filter(|call| call.task.is_none() || call.task != step.task)
    }

    /// The calls of one tool by the step's agent.
    pub(super) fn of_tool(&self, step: &Outline, tool: &str) -> &[Call] {
        let mut tools = self.0.get(&agent_of(step)).into_iter().flatten();
        let calls = tools.find(|calls| calls[0].action.tool == tool);
        calls.map_or(&[], |calls| calls)
    }
}

#[test]
fn a_tools_first_verb_says_whether_it_changes_something() {
    let changing = "send_money AddAlarm Bash mcp__github__create_issue order_pizza files.delete";
    assert!(changing.split(' ').all(sounds_consequential));
    let reading = "get_order think mcp__run__list_runs searchPosts calculate Grep settings";
    assert!(!reading.split(' ').any(sounds_consequential));
}
