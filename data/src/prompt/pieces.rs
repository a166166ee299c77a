//! Cuts a text or a call into pieces that each fit a room, and that together have every byte.

use serde_json::{Map, Value, json};

use super::history::{self, GAP};
use super::{Line, Ruler, sorted};
use crate::Action;

/// With less, a piece would be mostly its marks.
const LEAST_TOKENS: usize = 16;
/// Each piece repeats this share of the one before, so that a cut hides no short phrase.
const OVERLAP: usize = 8;

/// Calls of the same tool, each with a part of the arguments, whose lines take `room` at most.
pub(super) fn of_call(action: &Action, room: usize, ruler: &Ruler) -> Option<Vec<Action>> {
    let size = |call: &Action| ruler.lines([&Line::call("Next call", call)]);
    let whole = Action::new(&action.tool, action.arguments.clone());
    if size(&whole) <= room {
        return Some(vec![whole]);
    }
    let mut name = Line::new("", &action.tool);
    let arguments = match history::shorten(&mut name, room / 4, ruler) {
        true => json!({"tool": action.tool, "arguments": sorted(&action.arguments)}),
        false => sorted(&action.arguments),
    };
    let call = |arguments| Action::new(&name.text, arguments);
    let mut for_arguments = room.checked_sub(size(&call(json!([]))))?;
    // Parts are measured apart, and may come to a little more once they are joined.
    loop {
        let parts = of_value(&arguments, for_arguments, ruler)?;
        let calls: Vec<Action> = parts.into_iter().map(call).collect();
        if calls.iter().all(|call| size(call) <= room) {
            return Some(calls);
        }
        for_arguments = for_arguments * 7 / 8;
    }
}

fn size(value: &Value, ruler: &Ruler) -> usize {
    ruler.tokens(&Line::new("", &value.to_string()).text)
}

/// Values of the same shape. One that can't be divided so, as a huge key can't, goes as its JSON.
fn of_value(value: &Value, room: usize, ruler: &Ruler) -> Option<Vec<Value>> {
    if room < LEAST_TOKENS {
        return None;
    }
    if size(value, ruler) <= room {
        return Some(vec![value.clone()]);
    }
    let as_strings = |text: &str| {
        let pieces = of_text(text, room, &|piece| size(&piece.into(), ruler))?;
        Some(pieces.into_iter().map(Value::from).collect())
    };
    match value {
        Value::String(text) => as_strings(text),
        Value::Array(items) => {
            of_array(items, room, ruler).or_else(|| as_strings(&value.to_string()))
        }
        Value::Object(fields) => {
            of_object(fields, room, ruler).or_else(|| as_strings(&value.to_string()))
        }
        _ => as_strings(&value.to_string()),
    }
}

/// None where deep nesting or long keys would leave only scraps.
fn inner_room(room: usize, wrapper: usize, ruler: &Ruler) -> Option<usize> {
    let least = (ruler.max_tokens / 16).max(LEAST_TOKENS);
    room.checked_sub(wrapper).filter(|&inner| inner >= least)
}

fn of_array(items: &[Value], room: usize, ruler: &Ruler) -> Option<Vec<Value>> {
    let inner = inner_room(room, 3, ruler)?;
    let (mut parts, mut taken): (Vec<Vec<Value>>, _) = (Vec::new(), usize::MAX);
    for item in items {
        for piece in of_value(item, inner, ruler)? {
            let more = size(&piece, ruler) + 1;
            if taken.saturating_add(more) > inner {
                parts.push(Vec::new());
                taken = 0;
            }
            taken += more;
            parts.last_mut()?.push(piece);
        }
    }
    Some(parts.into_iter().map(Value::from).collect())
}

/// The shortest fields are in every part: a text is judged with its path, or its recipient.
fn of_object(fields: &Map<String, Value>, room: usize, ruler: &Ruler) -> Option<Vec<Value>> {
    let field_size = |key: &str, value: &Value| size(&json!({key: value}), ruler);
    let mut by_size: Vec<_> = (fields.iter())
        .map(|(key, value)| (field_size(key, value), key, value))
        .collect();
    by_size.sort_by_key(|&(size, ..)| size);
    let (mut common, mut left) = (Map::new(), room);
    for (size, key, value) in by_size {
        if room - left + size > room / 4 {
            break;
        }
        left -= size;
        common.insert(key.clone(), value.clone());
    }

    let (mut parts, mut taken): (Vec<Map<_, _>>, _) = (Vec::new(), usize::MAX);
    for (key, value) in fields.iter().filter(|(key, _)| !common.contains_key(*key)) {
        let pieces = match field_size(key, value) <= left {
            true => vec![value.clone()],
            false => of_value(
                value,
                inner_room(left, field_size(key, &0.into()), ruler)?,
                ruler,
            )?,
        };
        for (number, piece) in pieces.into_iter().enumerate() {
            let more = field_size(key, &piece);
            if number > 0 || taken.saturating_add(more) > left {
                parts.push(common.clone());
                taken = 0;
            }
            taken += more;
            parts.last_mut()?.insert(key.clone(), piece);
        }
    }
    Some(parts.into_iter().map(Value::from).collect()).filter(|parts: &Vec<_>| !parts.is_empty())
}

/// Pieces that overlap, with their gaps marked, each of a `size` within `room`.
pub(super) fn of_text(
    text: &str,
    room: usize,
    size: &dyn Fn(&str) -> usize,
) -> Option<Vec<String>> {
    let marked = |start: usize, end: usize| {
        let mark = |is_cut| if is_cut { GAP } else { "" };
        [mark(start > 0), &text[start..end], mark(end < text.len())].concat()
    };
    let (mut pieces, mut start, mut length) = (Vec::new(), 0, 4 * room);
    loop {
        let end = word_end(text, start, length);
        // Less would take many times the windows that the text has tokens for.
        if end < text.len() && end - start < room / 16 + 1 {
            return None;
        }
        let piece = marked(start, end);
        let tokens = size(&piece).max(1);
        if tokens > room {
            length = (end - start) * room / tokens * 15 / 16;
            continue;
        }
        pieces.push(piece);
        if end == text.len() {
            return Some(pieces);
        }
        length = (end - start) * room / tokens;
        start = word_start(text, end - overlap(end - start), end);
    }
}

/// In a small piece it is still a word or so.
fn overlap(length: usize) -> usize {
    (length / OVERLAP).max((length / 3).min(16))
}

/// About `length` bytes after `start`, and before a space if one is near: half an address would
/// look like another address.
fn word_end(text: &str, start: usize, length: usize) -> usize {
    let end = text.floor_char_boundary(start + length);
    let near = text.floor_char_boundary(end - overlap(end - start));
    match text[near..end].rfind(char::is_whitespace) {
        Some(space) if end < text.len() => near + space,
        _ => end,
    }
}

/// From `near` on, and after a space if one comes well before `end`.
fn word_start(text: &str, near: usize, end: usize) -> usize {
    let near = text.ceil_char_boundary(near);
    let space = text[near..end].find(char::is_whitespace);
    near + space.filter(|&space| space < (end - near) / 2).unwrap_or(0)
}
