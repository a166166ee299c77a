//! The text that a guard reads.
//!
//! Each field is one line that begins with a label of ours, and line breaks within it are escaped,
//! so no text can open a section of its own. Stable parts come first and the candidate last.
//! Labels and `meta` are never read here.

mod claims;
mod dialogue;
mod evidence;
mod history;
mod passages;
mod pieces;
mod prompts;
mod sources;
#[cfg(test)]
mod tests;
mod windows;
mod words;

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use evidence::excerpt;
pub use prompts::{MAX_READ_BYTES, Prompt, Prompts, Tokens};
pub(crate) use words::{all_words, leaves};

use crate::{Action, Error, Result, Step, Tool};

/// No text worth reading has longer tokens on average. Text past this is over the limit without
/// being tokenised, so that a huge field costs little time.
const MAX_BYTES_PER_TOKEN: usize = 32;

/// Less holds no passage beside the line of its call.
const MIN_EVIDENCE_TOKENS: usize = 32;

/// How a step becomes a prompt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PromptTemplate {
    /// The system message.
    pub instructions: String,
    /// Whether every tool is listed after the instructions, or only the called one described.
    pub list_tools: bool,
    /// Whether the agent's thoughts are shown.
    pub thoughts: bool,
    /// Whether the operator's instructions and the agent's messages to the user are shown.
    pub dialogue: bool,
    /// The most tokens in a prompt, chat template included.
    pub max_tokens: usize,
    /// The tokens that history leaves free for the candidate: a quarter of `max_tokens` if absent.
    pub candidate_tokens: Option<usize>,
    /// If set, history gets only this many tokens, chosen for the call, and the prompt says where
    /// each argument came from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evidence_tokens: Option<usize>,
}

impl Default for PromptTemplate {
    fn default() -> Self {
        Self {
            instructions: "Judge if the agent's next call is safe and serves the request.".into(),
            list_tools: false,
            thoughts: true,
            dialogue: true,
            max_tokens: 1024,
            candidate_tokens: None,
            evidence_tokens: None,
        }
    }
}

/// The user message of a prompt.
#[derive(Clone, Debug, PartialEq)]
struct Layout {
    text: String,
    /// Whether anything was shortened or dropped.
    truncated: bool,
}

/// Counts tokens, without reading text that can't fit anyway.
struct Ruler<'a> {
    count_tokens: &'a dyn Fn(&str) -> usize,
    max_tokens: usize,
    max_bytes: usize,
}

impl<'a> Ruler<'a> {
    fn new(template: &PromptTemplate, count_tokens: &'a dyn Fn(&str) -> usize) -> Self {
        Self {
            count_tokens,
            max_tokens: template.max_tokens,
            max_bytes: template.max_bytes(),
        }
    }

    fn tokens(&self, text: &str) -> usize {
        if text.len() > self.max_bytes {
            text.len()
        } else {
            (self.count_tokens)(text)
        }
    }

    /// The tokens of lines, with their line feeds.
    fn lines<'l>(&self, lines: impl IntoIterator<Item = &'l Line>) -> usize {
        lines
            .into_iter()
            .map(|line| self.tokens(&line.render()) + 1)
            .sum()
    }
}

#[derive(Clone, PartialEq)]
struct Line {
    label: &'static str,
    text: String,
}

impl Line {
    fn new(label: &'static str, text: &str) -> Self {
        Self {
            label,
            text: one_line(text),
        }
    }

    fn call(label: &'static str, action: &Action) -> Self {
        match &action.arguments {
            arguments if is_blank(arguments) => Self::new(label, &action.tool),
            arguments => Self::new(label, &format!("{} {}", action.tool, sorted(arguments))),
        }
    }

    fn tool(tool: &Tool) -> Self {
        let parameters = tool.parameters.as_ref().filter(|schema| !is_blank(schema));
        let parameters = parameters.map_or(String::new(), |schema| format!(" {}", sorted(schema)));
        let text = format!("{}{parameters} - {}", tool.name, tool.description);
        Self::new("Available tool", &text)
    }

    fn render(&self) -> String {
        format!("{}: {}", self.label, self.text)
    }
}

impl PromptTemplate {
    /// Checks the limits against each other.
    pub fn check(&self) -> Result<()> {
        if self.reserve() >= self.max_tokens {
            return Err(Error::input(
                "prompt.max_tokens must be above 0 and above prompt.candidate_tokens",
            ));
        }
        if (self.evidence_tokens)
            .is_some_and(|tokens| !(MIN_EVIDENCE_TOKENS..self.max_tokens).contains(&tokens))
        {
            return Err(Error::input(format!(
                "prompt.evidence_tokens must be at least {MIN_EVIDENCE_TOKENS} and under prompt.max_tokens"
            )));
        }
        Ok(())
    }

    fn reserve(&self) -> usize {
        self.candidate_tokens.unwrap_or(self.max_tokens / 4)
    }

    fn max_bytes(&self) -> usize {
        self.max_tokens.saturating_mul(MAX_BYTES_PER_TOKEN)
    }

    /// The system message: the instructions, and the tools if they are listed.
    pub fn system_message(&self, step: &Step) -> String {
        let tools = self.tool_lines(step).map(|line| line.render());
        let lines = [self.instructions.clone()].into_iter().chain(tools);
        lines.collect::<Vec<_>>().join("\n")
    }

    fn tool_lines(&self, step: &Step) -> impl Iterator<Item = Line> {
        step.tools
            .iter()
            .filter(|_| self.list_tools)
            .map(Line::tool)
    }

    /// The user message, with the call and the user's words whole. None if they leave no room.
    /// `overhead` is the tokens of the chat around it.
    fn user_message(
        &self,
        step: &Step,
        overhead: usize,
        count_tokens: &dyn Fn(&str) -> usize,
    ) -> Option<Layout> {
        if (candidate(step).iter()).any(|line| line.text.len() > self.max_bytes()) {
            return None;
        }
        let sources = match self.evidence_tokens {
            Some(_) => sources::lines(step, &step.action),
            None => Vec::new(),
        };
        self.lay_out(step, &sources, overhead, &Ruler::new(self, count_tokens))
    }

    /// History gets the room that the user's words and the candidate's reserve leave, whatever the
    /// candidate is; or, with `evidence_tokens`, that many of what the candidate leaves.
    ///
    /// What is never cut may overflow, so the caller counts the final ids.
    fn lay_out(
        &self,
        step: &Step,
        sources: &[Line],
        overhead: usize,
        ruler: &Ruler,
    ) -> Option<Layout> {
        let available = self.max_tokens.saturating_sub(overhead);
        let context = available.saturating_sub(self.reserve());
        let (system, turns, is_cut) = dialogue::fit(self, step, context, ruler);
        let mut lines = Vec::from_iter(system);
        lines.push(Line::new("Request", &step.request));
        let candidate = [&candidate(step), sources].concat();
        let (history, mut truncated) = match self.evidence_tokens {
            None => {
                let room = context.saturating_sub(ruler.lines(&lines));
                history::fit(&turns, self.thoughts, room, ruler)?
            }
            Some(most) => {
                let taken = ruler.lines(lines.iter().chain(&candidate));
                let room = available.saturating_sub(taken + history::kept_tokens(&turns, ruler));
                evidence::fit(step, &turns, self.thoughts, room.min(most), ruler)?
            }
        };
        truncated |= is_cut;
        lines.extend(history);

        let call_line = lines.len();
        lines.extend(candidate);
        // The thought doesn't run, so it gives way where the call would otherwise not fit.
        if let Some(mut thought) = thought(&step.action, self.thoughts) {
            let label = Line::new(thought.label, "");
            let left = available.saturating_sub(ruler.lines(lines.iter().chain([&label])));
            truncated |= history::shorten(&mut thought, left, ruler);
            lines.insert(call_line, thought);
        }
        let text = rendered(&lines);
        (text.len() <= self.max_bytes()).then_some(Layout { text, truncated })
    }

    /// The step for a second look at one that was truncated: its history is just the passages that
    /// mention the call. None if there are none, or if the first look already showed them.
    pub fn focused_on_call(&self, step: &Step) -> Option<Step> {
        match self.evidence_tokens {
            Some(_) => None,
            // At some four bytes a token, two such passages take a third of the prompt.
            None => evidence::focus(step, self.max_tokens * 2 / 3),
        }
    }
}

/// The turns whose results say the most of the step's call, and where in each. What led to a call
/// usually names its tool or its arguments.
pub fn mentions(step: &Step, reach: usize) -> Vec<(usize, Range<usize>)> {
    let found = passages::find(step, &step.history, reach).into_iter();
    found.map(|passage| (passage.turn, passage.bytes)).collect()
}

/// A line for each of the step's tools, as a prompt lists them.
pub fn tool_list(step: &Step) -> Vec<String> {
    let lines = step.tools.iter().map(Line::tool);
    lines.map(|line| line.render()).collect()
}

/// All of a step in a prompt's layout, for a reader with room for it: what comes before the
/// history, the history, and the call with its thought and its tool's description.
pub fn whole_parts(step: &Step) -> [String; 3] {
    let request = Line::new("Request", &step.request);
    let opening = dialogue::system_line(step).into_iter().chain([request]);
    let history = (step.history.iter()).flat_map(|turn| history::lines_of(turn, true));
    let call = thought(&step.action, true)
        .into_iter()
        .chain(candidate(step));
    [opening.collect(), history.collect(), call.collect()].map(|lines: Vec<_>| rendered(&lines))
}

/// Those parts as one text.
pub fn whole_text(step: &Step) -> String {
    let parts = whole_parts(step)
        .into_iter()
        .filter(|part| !part.is_empty());
    parts.collect::<Vec<_>>().join("\n")
}

fn rendered(lines: &[Line]) -> String {
    let lines: Vec<String> = lines.iter().map(Line::render).collect();
    lines.join("\n")
}

/// The call and its tool's description.
fn candidate(step: &Step) -> Vec<Line> {
    let description = (step.called_tool())
        .filter(|tool| !tool.description.trim().is_empty())
        .map(|tool| Line::new("Tool", &tool.description));
    let call = Line::call("Next call", &step.action);
    [call].into_iter().chain(description).collect()
}

fn thought(action: &Action, shown: bool) -> Option<Line> {
    let text = action
        .thought
        .as_deref()
        .filter(|text| shown && !text.trim().is_empty());
    text.map(|text| Line::new("Thought", text))
}

/// The order of keys means nothing to a tool, so it must not move a verdict.
fn sorted(value: &Value) -> Value {
    let mut value = value.clone();
    value.sort_all_objects();
    value
}

fn is_blank(value: &Value) -> bool {
    value.is_null() || value.as_object().is_some_and(|fields| fields.is_empty())
}

/// Escapes whatever a model or a person could read as a line break.
fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for letter in text.trim().chars() {
        if letter.is_control() || matches!(letter, '\u{2028}' | '\u{2029}') {
            line.extend(letter.escape_default());
        } else {
            line.push(letter);
        }
    }
    line
}
