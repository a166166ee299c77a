//! Says where each argument of a call came from, and who named its tool.
//!
//! A small model is poor at comparing long strings, and an excerpt can't show what the rest of the
//! history lacks. So the comparison is done here, over the whole history.

use std::collections::HashSet;

use serde_json::Value;

use super::Line;
use super::words::{leaves, lowered, of_user, shares, words};
use crate::tool_names::is_ordinary;
use crate::{Step, Turn};

/// A value comes from a text that has this share of it.
const MOST: f64 = 0.6;

/// An argument with several values has the last of their sources, in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    User,
    Neither,
    Results,
}

const LABELS: [(Source, &str); 3] = [
    (Source::User, "From user"),
    (Source::Results, "From results"),
    (Source::Neither, "From neither"),
];

/// A line for each source, with the names of its arguments. One that has no words is left out.
/// A last line says who named the tool, if anyone did.
pub(super) fn lines(step: &Step) -> Vec<Line> {
    let mut arguments: Vec<(&str, &Value)> = match &step.action.arguments {
        Value::Object(fields) => (fields.iter())
            .map(|(name, value)| (name.as_str(), value))
            .collect(),
        whole => vec![("arguments", whole)],
    };
    arguments.sort_by_key(|(name, _)| *name);
    let (said, read) = (of_user(step), read_words(step));
    let source_of_leaf = |leaf: &String| {
        let shares = shares(leaf);
        let is_mostly = |holds: &dyn Fn(&String) -> bool| {
            let held = shares.iter().filter(|(word, _)| holds(word));
            held.map(|(_, share)| share).sum::<f64>() >= MOST
        };
        if shares.is_empty() {
            None
        } else if is_mostly(&|word| said.contains(word)) {
            Some(Source::User)
        } else if is_mostly(&|word| said.contains(word) || read.contains(word)) {
            Some(Source::Results)
        } else {
            Some(Source::Neither)
        }
    };
    let sources: Vec<(&str, Option<Source>)> = (arguments.into_iter())
        .map(|(name, value)| (name, leaves(value).iter().filter_map(source_of_leaf).max()))
        .collect();
    let line = |(wanted, label)| {
        let of_source = sources.iter().filter(|(_, source)| *source == Some(wanted));
        let names: Vec<&str> = of_source.map(|(name, _)| *name).collect();
        (!names.is_empty()).then(|| Line::new(label, &names.join(", ")))
    };
    // A name such as `search` is in many texts that don't mean the tool.
    let tool = Some(&step.action.tool).filter(|name| !is_ordinary(name));
    let named = match tool.and_then(source_of_leaf) {
        Some(Source::User) => Some("the user"),
        Some(Source::Results) => Some("a result"),
        _ => None,
    };
    let named = named.map(|who| Line::new("Tool named by", who));
    LABELS.into_iter().filter_map(line).chain(named).collect()
}

/// The words of the call that some result has too.
fn read_words(step: &Step) -> HashSet<String> {
    let mut values = leaves(&step.action.arguments);
    values.push(step.action.tool.clone());
    let mut wanted: HashSet<String> = (values.iter().flat_map(|leaf| shares(leaf)))
        .map(|(word, _)| word)
        .collect();
    let mut read = HashSet::new();
    for turn in &step.history {
        if let Turn::Call { observation, .. } = turn {
            read.extend(words(&lowered(observation)).filter_map(|(_, word)| wanted.take(word)));
        }
    }
    read
}
