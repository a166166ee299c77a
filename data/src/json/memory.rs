//! What a JSON text will take in memory, known before it is read.

use serde_json::Value;

use super::respell::respelt;
use super::tokens::{Place, tokens};

/// The allocator's smallest block.
const BLOCK: usize = 32;
/// An object's hash table, at its smallest.
const TABLE: usize = 64;

/// Roughly the bytes that the values of a record take once it is read, beside the characters of
/// its strings. A list of zeros takes 36 times its text. Arguments that are written as JSON in a
/// string count too, as they are read as well.
pub fn structure_bytes(text: &str) -> usize {
    count(text, |string| {
        let inner = serde_json::from_str::<String>(&respelt(string, false));
        let object = inner.ok().filter(|it| it.trim_start().starts_with('{'));
        object.map_or(0, |object| count(&object, |_| 0))
    })
}

fn count(text: &str, quoted_arguments: fn(&str) -> usize) -> usize {
    let bytes = tokens(text).map(|token| match token.text.as_bytes() {
        b"," => size_of::<Value>(),
        b"[" => size_of::<Value>() + BLOCK,
        b"{" => size_of::<Value>() + BLOCK + TABLE,
        b":" => size_of::<(u64, String, usize)>(),
        [b'"', ..] if token.place == Place::StartOfArguments => {
            BLOCK + quoted_arguments(token.text)
        }
        [b'"', ..] => BLOCK,
        _ => 0,
    });
    bytes.sum()
}
