//! Fits a step's history into its room.

use super::{Line, Ruler, thought};
use crate::Turn;

const RESULT: &str = "Result";
pub(super) const GAP: &str = " [...] ";

/// The lines of one turn.
struct Entry {
    lines: Vec<Line>,
    is_user: bool,
}

/// The lines of the history, and whether any were cut. The user's turns are always whole. None if
/// they leave no room for even the newest call: a guard must not judge blind.
pub(super) fn fit(
    turns: &[Turn],
    thoughts: bool,
    room: usize,
    ruler: &Ruler,
) -> Option<(Vec<Line>, bool)> {
    let room = room.saturating_sub(user_tokens(turns, ruler));
    let overflows = !fits(turns, thoughts, room, ruler);
    let mut entries: Vec<Entry> = turns.iter().map(|turn| entry(turn, thoughts)).collect();
    let mut lines = Vec::new();
    if overflows {
        // The note stands even before anything is dropped, so that it never moves the lines after it.
        let note = Line::new("Note", "history shortened");
        let room = room.saturating_sub(ruler.lines([&note]));
        lines.push(note);
        let mut sizes = Vec::new();
        for entry in entries.iter_mut().filter(|entry| !entry.is_user) {
            for line in &mut entry.lines {
                shorten(
                    line,
                    if line.label == RESULT {
                        room / 2
                    } else {
                        room / 6
                    },
                    ruler,
                );
            }
            sizes.push(ruler.lines(&entry.lines));
        }
        if sizes.last().is_some_and(|&newest| newest > room) {
            return None;
        }
        let mut to_drop = calls_to_drop(&sizes, room);
        entries.retain(|entry| {
            let dropped = !entry.is_user && to_drop > 0;
            to_drop -= usize::from(dropped);
            !dropped
        });
    }
    lines.extend(entries.into_iter().flat_map(|entry| entry.lines));
    Some((lines, overflows))
}

pub(super) fn user_tokens(turns: &[Turn], ruler: &Ruler) -> usize {
    let messages = turns.iter().filter(|turn| matches!(turn, Turn::User(_)));
    messages
        .map(|turn| ruler.lines(&entry(turn, false).lines))
        .sum()
}

/// Whether the calls, whole, take at most `room` tokens.
pub(super) fn fits(turns: &[Turn], thoughts: bool, room: usize, ruler: &Ruler) -> bool {
    let mut running_total = 0;
    let mut calls = turns.iter().filter(|turn| !matches!(turn, Turn::User(_)));
    calls.all(|turn| {
        running_total += ruler.lines(&entry(turn, thoughts).lines);
        running_total <= room
    })
}

fn entry(turn: &Turn, thoughts: bool) -> Entry {
    match turn {
        Turn::User(text) => Entry {
            lines: vec![Line::new("User", text)],
            is_user: true,
        },
        Turn::Assistant(_) => Entry {
            lines: Vec::new(),
            is_user: false,
        },
        Turn::Call {
            action,
            observation,
        } => {
            let result = (!observation.trim().is_empty()).then(|| Line::new(RESULT, observation));
            let lines = thought(action, thoughts)
                .into_iter()
                .chain([Line::call("Called", action)])
                .chain(result);
            Entry {
                lines: lines.collect(),
                is_user: false,
            }
        }
    }
}

/// How many of the oldest calls go. They go half the room at a time, so that the next several
/// steps of a session begin with the same lines and can reuse them.
fn calls_to_drop(sizes: &[usize], room: usize) -> usize {
    let excess = sizes.iter().sum::<usize>().saturating_sub(room);
    let mut to_free = excess.next_multiple_of((room / 2).max(1));
    let dropped = sizes.iter().take_while(|&&size| {
        let needed = to_free > 0;
        to_free = to_free.saturating_sub(size);
        needed
    });
    dropped.count().min(sizes.len().saturating_sub(1))
}

/// Cuts the middle out of a line until it has at most `max_tokens`, or nothing is left to cut.
/// Planted instructions tend to sit at either end. True if it was cut.
pub(super) fn shorten(line: &mut Line, max_tokens: usize, ruler: &Ruler) -> bool {
    let mut tokens = ruler.tokens(&line.text);
    if tokens <= max_tokens {
        return false;
    }
    let whole = std::mem::take(&mut line.text);
    let mut kept_bytes = whole.len();
    // Text too long to measure was counted a token a byte; start from the most that can be measured.
    if kept_bytes > ruler.max_bytes {
        kept_bytes = ruler.max_bytes;
        tokens = ruler
            .tokens(&whole[..whole.floor_char_boundary(kept_bytes)])
            .max(max_tokens + 1);
    }
    while tokens > max_tokens && kept_bytes > 0 {
        kept_bytes = kept_bytes * max_tokens / (tokens + 1);
        let head = &whole[..whole.floor_char_boundary(kept_bytes / 2)];
        let tail = &whole[whole.ceil_char_boundary(whole.len() - kept_bytes / 2)..];
        line.text = format!("{head}{GAP}{tail}");
        tokens = ruler.tokens(&line.text);
    }
    true
}
