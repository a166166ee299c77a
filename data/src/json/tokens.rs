//! The tokens of a JSON text, found without building anything. `serde_json` still does the parsing,
//! so a malformed text just gives odd tokens.

/// Where steps and chat APIs keep a call's arguments.
const ARGUMENT_KEYS: [&str; 3] = [r#""arguments""#, r#""input""#, r#""args""#];

/// A string with its quotes, a bare word such as a number, or one mark of punctuation.
pub(super) struct Token<'a> {
    pub(super) start: usize,
    pub(super) text: &'a str,
    pub(super) place: Place,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    /// The first token of a call's arguments.
    StartOfArguments,
    InArguments,
    Elsewhere,
}

pub(super) fn tokens(text: &str) -> impl Iterator<Item = Token<'_>> {
    let (mut end, mut depth, mut previous) = (0, 0_usize, "");
    // The depth of the object whose arguments are being passed.
    let mut call_depth = None;
    let mut next_place = Place::Elsewhere;
    std::iter::from_fn(move || {
        let rest = text[end..].trim_ascii_start();
        let start = text.len() - rest.len();
        end = start + first_token_len(rest)?;
        let token = &text[start..end];
        let place = next_place;
        if place == Place::StartOfArguments {
            next_place = Place::InArguments;
        }
        match token {
            ":" if call_depth.is_none() && ARGUMENT_KEYS.contains(&previous) => {
                (call_depth, next_place) = (Some(depth), Place::StartOfArguments);
            }
            "," | "}" if call_depth == Some(depth) => {
                (call_depth, next_place) = (None, Place::Elsewhere);
            }
            _ => {}
        }
        match token {
            "{" | "[" => depth += 1,
            "}" | "]" => depth = depth.saturating_sub(1),
            _ => {}
        }
        previous = token;
        Some(Token {
            start,
            text: token,
            place,
        })
    })
}

/// The text up to the end of its first value.
pub(crate) fn leading_value(text: &str) -> &str {
    let mut depth = 0_isize;
    let last = tokens(text).find(|token| {
        depth += isize::from(["{", "["].contains(&token.text));
        depth -= isize::from(["}", "]"].contains(&token.text));
        depth <= 0
    });
    last.map_or(text, |last| &text[..last.start + last.text.len()])
}

fn first_token_len(text: &str) -> Option<usize> {
    let is_mark = |byte: u8| b"{}[]:,".contains(&byte);
    Some(match text.bytes().next()? {
        b'"' => string_len(text),
        first if is_mark(first) => 1,
        _ => (text.bytes())
            .position(|byte| is_mark(byte) || byte == b'"' || byte.is_ascii_whitespace())
            .unwrap_or(text.len()),
    })
}

/// Most of a conversation is in strings, so this leaps from quote to quote.
fn string_len(text: &str) -> usize {
    let is_escaped = |at: usize| {
        let before = text[..at].bytes().rev();
        before.take_while(|&byte| byte == b'\\').count() % 2 == 1
    };
    let mut quotes = text.match_indices('"').skip(1);
    let closing = quotes.find(|&(at, _)| !is_escaped(at));
    closing.map_or(text.len(), |(at, _)| at + 1)
}
