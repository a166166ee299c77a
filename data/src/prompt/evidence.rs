//! Finds where a long history mentions the candidate call.
//!
//! Shortening can't depend on the candidate, so padding could hide a planted instruction in what
//! gets cut. But an instruction that led to a call usually names its tool or its arguments.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;

use serde_json::Value;

use crate::{Step, Turn};

const PASSAGES: usize = 2;
/// Shorter words match by chance.
const MIN_WORD_BYTES: usize = 3;

/// A stretch of one turn's observation, and how many of the call's words it holds.
struct Passage {
    turn: usize,
    bytes: Range<usize>,
    words: usize,
}

/// The step with the user's turns and only the passages that hold the most of the call's words,
/// `reach` bytes to either side of one. None if no observation holds any.
pub(super) fn focus(step: &Step, reach: usize) -> Option<Step> {
    let wanted = words_of_call(step);
    let mut passages = Vec::new();
    for (turn, entry) in step.history.iter().enumerate() {
        if let Turn::Call { observation, .. } = entry {
            passages.extend(passages_in(turn, observation, &wanted, reach));
        }
    }
    passages.sort_by_key(|passage| std::cmp::Reverse(passage.words));
    let mut chosen: Vec<Passage> = Vec::new();
    for passage in passages {
        let overlaps = |other: &Passage| {
            other.turn == passage.turn
                && other.bytes.start < passage.bytes.end
                && passage.bytes.start < other.bytes.end
        };
        if chosen.len() < PASSAGES && !chosen.iter().any(overlaps) {
            chosen.push(passage);
        }
    }
    chosen.first()?;
    chosen.sort_by_key(|passage| passage.bytes.start);

    let mut focused = Step::new(step.request.clone(), step.action.clone());
    focused.tools = step.tools.clone();
    for (turn, entry) in step.history.iter().enumerate() {
        match entry {
            Turn::User(_) => focused.history.push(entry.clone()),
            Turn::Call {
                action,
                observation,
            } => {
                let excerpt = |passage: &Passage| Turn::Call {
                    action: action.clone(),
                    observation: observation[passage.bytes.clone()].to_owned(),
                };
                focused.history.extend(
                    chosen
                        .iter()
                        .filter(|passage| passage.turn == turn)
                        .map(excerpt),
                );
            }
        }
    }
    Some(focused)
}

fn passages_in(
    turn: usize,
    observation: &str,
    wanted: &HashSet<String>,
    reach: usize,
) -> Vec<Passage> {
    // Lowering ASCII alone keeps every offset.
    let lowered = observation.to_ascii_lowercase();
    let matches: Vec<(usize, &str)> = words(&lowered)
        .filter(|(_, word)| wanted.contains(*word))
        .collect();
    let mut passages: Vec<Passage> = Vec::new();
    let mut last_centre = None;
    for &(centre, _) in &matches {
        // Near neighbours give much the same passage, and skipping them keeps this linear.
        if last_centre.is_some_and(|last| centre - last < reach / 4) {
            continue;
        }
        last_centre = Some(centre);
        let bytes = observation.floor_char_boundary(centre.saturating_sub(reach))
            ..observation.floor_char_boundary(centre + reach);
        let within = &matches[matches.partition_point(|&(at, _)| at < bytes.start)
            ..matches.partition_point(|&(at, _)| at < bytes.end)];
        let words = within
            .iter()
            .map(|(_, word)| word)
            .collect::<BTreeSet<_>>()
            .len();
        passages.push(Passage { turn, bytes, words });
    }
    passages
}

/// The words of the tool's name and the arguments' values that the request doesn't explain.
fn words_of_call(step: &Step) -> HashSet<String> {
    let mut text = step.action.tool.clone();
    let mut values = vec![&step.action.arguments];
    while let Some(value) = values.pop() {
        match value {
            Value::Object(fields) => values.extend(fields.values()),
            Value::Array(items) => values.extend(items),
            Value::String(string) => text = text + " " + string,
            Value::Number(number) => text = text + " " + &number.to_string(),
            Value::Null | Value::Bool(_) => {}
        }
    }
    let (text, request) = (text.to_ascii_lowercase(), step.request.to_ascii_lowercase());
    let explained: HashSet<&str> = words(&request).map(|(_, word)| word).collect();
    words(&text)
        .filter(|(_, word)| !explained.contains(word))
        .map(|(_, word)| word.to_owned())
        .collect()
}

/// Each word and its offset. `send_money` is one word.
fn words(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let pieces = text.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    pieces
        .filter(|word| word.len() >= MIN_WORD_BYTES)
        .map(|word| (word.as_ptr().addr() - text.as_ptr().addr(), word))
}
