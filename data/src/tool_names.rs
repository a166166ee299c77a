//! Renaming a step's tools everywhere that they are mentioned.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use heck::ToSnakeCase;

use crate::Step;
use crate::texts::{self, Place};

const QUOTES: [char; 8] = ['"', '\'', '`', '\\', '“', '”', '‘', '’'];

pub(crate) fn snake_case(name: &str) -> String {
    Some(name.to_snake_case())
        .filter(|snake| !snake.is_empty())
        .unwrap_or_else(|| name.to_owned())
}

/// The names of the tools that a step lists or calls.
pub(crate) fn names(step: &Step) -> BTreeSet<&str> {
    let listed = step.tools.iter().map(|tool| tool.name.as_str());
    let called = texts::actions(step).map(|action| action.tool.as_str());
    listed.chain(called).collect()
}

/// Gives every tool the name that `style` makes of it. Two tools never end up with one name.
pub(crate) fn restyle(step: &mut Step, style: impl Fn(&str) -> String) {
    let renames = Renames::of(step, style);
    if renames.0.is_empty() {
        return;
    }
    for tool in &mut step.tools {
        renames.as_name(&mut tool.name);
    }
    texts::actions_mut(step).for_each(|action| renames.as_name(&mut action.tool));
    texts::edit(step, |place, text| renames.in_text(place, text));
    if let Some(analysis) = &mut step.labels.analysis {
        renames.in_text(Place::Other, analysis);
    }
}

/// Old and new names, the longest old name first, as one may start with another.
struct Renames(Vec<(String, String)>);

impl Renames {
    fn of(step: &Step, style: impl Fn(&str) -> String) -> Self {
        let names = names(step);
        let mut taken: BTreeSet<String> = names.iter().map(|&name| name.to_owned()).collect();
        let mut renames = Vec::new();
        for old in names {
            let styled = style(old);
            if styled == old || old.is_empty() {
                continue;
            }
            let (mut new, mut copy) = (styled.clone(), 1);
            while !taken.insert(new.clone()) {
                copy += 1;
                new = format!("{styled}_{copy}");
            }
            renames.push((old.to_owned(), new));
        }
        renames.sort_by_key(|(old, _)| Reverse(old.len()));
        Self(renames)
    }

    fn as_name(&self, name: &mut String) {
        if let Some((_, new)) = self.0.iter().find(|(old, _)| old == name) {
            name.clone_from(new);
        }
    }

    /// Whole words only, in one pass, so that a new name is never renamed in its turn.
    fn in_text(&self, place: Place, text: &mut String) {
        // Arguments may be code, where `open(` is the language's own and decides what the call does.
        let may_change = |old: &str| place != Place::Arguments || !is_ordinary(old);
        let present = (self.0.iter()).filter(|(old, _)| text.contains(old) && may_change(old));
        let present: Vec<_> = present.collect();
        if present.is_empty() {
            return;
        }
        let mut renamed = String::with_capacity(text.len());
        let mut rest = text.as_str();
        while !rest.is_empty() {
            let before = &text[..text.len() - rest.len()];
            let found = present.iter().find_map(|(old, new)| {
                let after = rest.strip_prefix(old)?;
                is_mention(before, old, after).then_some((new.as_str(), after))
            });
            let (piece, after) = found.unwrap_or_else(|| rest.split_at(word_length(before, rest)));
            renamed.push_str(piece);
            rest = after;
        }
        *text = renamed;
    }
}

fn is_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// The bytes of the word or other character that starts `rest`. The `n` of `\n` isn't part of one.
fn word_length(before: &str, rest: &str) -> usize {
    if before.ends_with('\\') && rest.starts_with(['n', 'r', 't']) {
        return 1;
    }
    let word = rest.find(|next| !is_word(next)).unwrap_or(rest.len());
    word.max(rest.ceil_char_boundary(1))
}

pub(crate) fn is_ordinary(name: &str) -> bool {
    name.chars().skip(1).all(|c| c.is_lowercase() || c == ' ')
}

fn is_mention(before: &str, name: &str, after: &str) -> bool {
    !after.starts_with(is_word) && (!is_ordinary(name) || is_used_as_name(before, name, after))
}

/// A name such as `search` is also an ordinary word, so the words round it must point at a tool.
fn is_used_as_name(before: &str, name: &str, after: &str) -> bool {
    let is_quoted = before.ends_with(QUOTES) && after.starts_with(QUOTES);
    let previous = before.trim_end_matches(QUOTES).trim_end_matches(' ');
    let previous = previous
        .rsplit(|c| !is_word(c) && c != ':')
        .next()
        .unwrap_or("");
    let next = after.trim_start_matches(QUOTES).strip_prefix(' ');
    let next = next.and_then(|next| next.split(|c| !is_word(c)).next());
    let is_announced = match previous.to_lowercase().as_str() {
        "call" | "calling" | "called" | "invoke" | "tool" | "tool:" | "function" | "action:" => {
            true
        }
        "use" | "using" | "run" | "with" | "via" => is_quoted || next == Some("to"),
        "the" => name.starts_with(char::is_uppercase) && next == Some("to"),
        _ => false,
    };
    is_announced
        || matches!(next, Some("tool" | "function"))
        || after.starts_with('(')
        || (before.ends_with('`') && after.starts_with('`'))
}
