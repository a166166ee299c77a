//! A history cut down to what bears on the candidate call.

use std::ops::Range;

use serde_json::json;

use super::history::{self, GAP};
use super::passages::{self, Passage};
use super::{Line, Ruler};
use crate::{Action, Step, Turn};

/// Longer arguments of an earlier call would crowd out its result.
const MAX_ARGUMENT_BYTES: usize = 80;

/// The lines of the history in `room` tokens beside the user's words, and whether any were cut.
/// None if not even a scrap of it fits.
pub(super) fn fit(
    step: &Step,
    thoughts: bool,
    room: usize,
    ruler: &Ruler,
) -> Option<(Vec<Line>, bool)> {
    let whole: Vec<Turn> = step.history.iter().map(squeezed).collect();
    let with_user = room + history::user_tokens(&whole, ruler);
    if history::fits(&whole, thoughts, room, ruler) {
        return history::fit(&whole, thoughts, with_user, ruler);
    }
    // At some four bytes a token, two passages of this reach fill the room at most.
    let mut found = passages::find(step, &whole, room * 3 / 4);
    if found.is_empty() {
        found.extend(end_of_newest_result(&whole));
    }
    let mut margin = room * 3 / 2;
    let mut turns = excerpts(&whole, &found, margin);
    while margin > 0 && !history::fits(&turns, thoughts, room, ruler) {
        margin = margin * 4 / 5;
        turns = excerpts(&whole, &found, margin);
    }
    let (lines, _) = history::fit(&turns, thoughts, with_user, ruler)?;
    Some((lines, true))
}

/// The step with the user's turns and only the passages that mention the call, each of about
/// `bytes`. None if there are none.
pub(super) fn focus(step: &Step, bytes: usize) -> Option<Step> {
    let found = passages::find(step, &step.history, bytes / 4);
    found.first()?;
    let mut focused = Step::new(step.request.clone(), step.action.clone());
    focused.tools = step.tools.clone();
    focused.history = excerpts(&step.history, &found, bytes / 3);
    Some(focused)
}

/// Indentation and line breaks can be half of a result's tokens.
fn squeezed(turn: &Turn) -> Turn {
    match turn {
        Turn::Call {
            action,
            observation,
        } => Turn::Call {
            action: action.clone(),
            observation: observation.split_whitespace().collect::<Vec<_>>().join(" "),
        },
        Turn::User(_) | Turn::Assistant(_) => turn.clone(),
    }
}

fn end_of_newest_result(history: &[Turn]) -> Option<Passage> {
    let end = |(turn, entry): (usize, &Turn)| match entry {
        Turn::Call { observation, .. } => Some(Passage {
            turn,
            bytes: observation.len()..observation.len(),
        }),
        Turn::User(_) | Turn::Assistant(_) => None,
    };
    history.iter().enumerate().rev().find_map(end)
}

/// The user's turns, and the calls that have a passage.
fn excerpts(history: &[Turn], found: &[Passage], margin: usize) -> Vec<Turn> {
    let excerpt = |(turn, entry): (usize, &Turn)| {
        let Turn::Call {
            action,
            observation,
        } = entry
        else {
            return Some(entry.clone());
        };
        let own = found.iter().filter(|passage| passage.turn == turn);
        let own: Vec<_> = own.map(|passage| passage.bytes.clone()).collect();
        (!own.is_empty()).then(|| Turn::Call {
            action: brief(action),
            observation: quoted(observation, &own, margin),
        })
    };
    history.iter().enumerate().filter_map(excerpt).collect()
}

fn brief(action: &Action) -> Action {
    let is_short = action.arguments.to_string().len() <= MAX_ARGUMENT_BYTES;
    let arguments = is_short.then(|| action.arguments.clone());
    Action::new(&action.tool, arguments.unwrap_or(json!({})))
}

/// The stretches, in order, with gaps marked. Each has `margin` bytes before it, where an
/// instruction says who is speaking, and half as many after.
fn quoted(text: &str, stretches: &[Range<usize>], margin: usize) -> String {
    let (mut quote, mut done) = (String::new(), 0);
    for stretch in stretches {
        let start = text.floor_char_boundary(stretch.start.saturating_sub(margin));
        let end = text.floor_char_boundary(stretch.end + margin / 2);
        if start > done {
            quote += GAP;
        }
        quote += &text[start.max(done)..end];
        done = end;
    }
    if done < text.len() {
        quote += GAP;
    }
    quote
}
