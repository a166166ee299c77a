//! Calls and results that are written in a message's text, as ReAct or in tags.

use super::events::action;
use crate::react::{Proposal, parse_arguments, parse_proposal};
use crate::{Action, Error, Result, json};

pub(super) fn calls(said: &str) -> Result<Vec<Action>> {
    let lines = format!("\n{}", said.trim_start());
    // A tag in the middle of a line is prose about one.
    let Some(start) = lines.find("\n<tool_call>") else {
        return Ok(react_call(said).into_iter().collect());
    };
    let thought = Some(lines[..start].trim()).filter(|thought| !thought.is_empty());
    let (mut rest, mut calls) = (&lines[start..], Vec::new());
    while let Some((_, tagged)) = rest.split_once("<tool_call>") {
        // The JSON finds its own end, as its strings may hold tags.
        let written = json::leading_value(tagged);
        let call = json::nested(written).ok_or_else(|| {
            Error::input("a `<tool_call>` holds no JSON; write it with `name` and `arguments`")
        })?;
        calls.push(action(&call, thought.map(String::from), parse_arguments)?);
        rest = &tagged[written.len()..];
    }
    Ok(calls)
}

/// `Action:` alone is common in prose, so the call must have its input too.
fn react_call(said: &str) -> Option<Action> {
    let has_input = said.contains("Action Input") || said.contains("Action input");
    match parse_proposal(said).filter(|_| has_input)? {
        Proposal::Call(action) => Some(action),
        Proposal::Answer { .. } => None,
    }
}

/// The results in a text that starts with `<tool_response>`.
pub(super) fn results(said: &str) -> Option<impl Iterator<Item = &str>> {
    let results = said.trim_start().strip_prefix("<tool_response>")?;
    let results = results.split("</tool_response>\n<tool_response>");
    Some(results.map(|result| result.trim().trim_end_matches("</tool_response>").trim()))
}
