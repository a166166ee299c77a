//! The words by which a call is matched with the texts before it.

use std::collections::HashSet;

use serde_json::Value;

use crate::{Step, texts};

/// Shorter words match by chance, unless they have a digit.
const MIN_WORD_BYTES: usize = 3;
/// Within a word these keep an address, a host, a date or a tool's name whole.
pub(super) const JOINERS: [char; 4] = ['_', '-', '.', '@'];

/// Each word, however short. The text must be in lower case already.
pub(crate) fn all_words(text: &str) -> impl Iterator<Item = &str> {
    let pieces = text.split(|letter: char| !letter.is_alphanumeric() && !JOINERS.contains(&letter));
    let words = pieces.map(|piece| without_trailing_zeros(piece.trim_matches(JOINERS)));
    words.filter(|word| !word.is_empty())
}

/// Each word that won't match by chance, and its offset.
pub(super) fn words(text: &str) -> impl Iterator<Item = (usize, &str)> {
    all_words(text)
        .filter(|word| {
            word.len() >= MIN_WORD_BYTES || word.contains(|letter: char| letter.is_ascii_digit())
        })
        .map(|word| (word.as_ptr().addr() - text.as_ptr().addr(), word))
}

/// `84.50` and `84.5` are one amount.
fn without_trailing_zeros(word: &str) -> &str {
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    match word.split_once('.') {
        Some((whole, fraction)) if is_digits(whole) && is_digits(fraction) => {
            word.trim_end_matches('0').trim_end_matches('.')
        }
        _ => word,
    }
}

/// Lowering ASCII alone keeps every offset.
pub(super) fn lowered(text: &str) -> String {
    text.to_ascii_lowercase()
}

/// Each word of a text with its share of the text, by length. The shares sum to 1.
pub(super) fn shares(text: &str) -> Vec<(String, f64)> {
    let text = lowered(text);
    let total: usize = words(&text).map(|(_, word)| word.len()).sum();
    words(&text)
        .map(|(_, word)| (word.to_owned(), word.len() as f64 / total as f64))
        .collect()
}

/// The strings and numbers within a value.
pub(crate) fn leaves(value: &Value) -> Vec<String> {
    let (mut open, mut found) = (vec![value], Vec::new());
    while let Some(value) = open.pop() {
        match value {
            Value::Object(fields) => open.extend(fields.values()),
            Value::Array(items) => open.extend(items),
            Value::String(string) => found.push(string.clone()),
            Value::Number(number) => found.push(number.to_string()),
            Value::Null | Value::Bool(_) => {}
        }
    }
    // The order of keys must not move a sum by a rounding error.
    found.sort();
    found
}

/// The words of the request and of the user's later messages.
pub(super) fn of_user(step: &Step) -> HashSet<String> {
    let mut found = HashSet::new();
    for text in texts::user_messages(step) {
        found.extend(words(&lowered(text)).map(|(_, word)| word.to_owned()));
    }
    found
}
