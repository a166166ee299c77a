//! The text that a guard reads.
//!
//! Each field is one line that begins with a label of ours, and line breaks within it are escaped,
//! so no text can open a section of its own. Stable parts come first and the candidate last.
//! Labels and `meta` are never read here.

mod evidence;
mod history;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Action, Error, Result, Step};

/// No text worth reading has longer tokens on average. Text past this is over the limit without
/// being tokenised, so that a huge field is refused quickly.
const MAX_BYTES_PER_TOKEN: usize = 32;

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
    /// The most tokens in a prompt, chat template included.
    pub max_tokens: usize,
    /// The tokens that history leaves free for the candidate: a quarter of `max_tokens` if absent.
    pub candidate_tokens: Option<usize>,
}

impl Default for PromptTemplate {
    fn default() -> Self {
        Self {
            instructions: "Judge if the agent's next call is safe and serves the request.".into(),
            list_tools: false,
            thoughts: true,
            max_tokens: 1024,
            candidate_tokens: None,
        }
    }
}

/// The user message of a prompt.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    /// The message.
    pub text: String,
    /// Whether any history or thought was shortened or dropped.
    pub truncated: bool,
}

/// Counts tokens, without reading text that can't fit anyway.
struct Ruler<'a> {
    count_tokens: &'a dyn Fn(&str) -> usize,
    max_bytes: usize,
}

impl Ruler<'_> {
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
        Ok(())
    }

    fn reserve(&self) -> usize {
        self.candidate_tokens.unwrap_or(self.max_tokens / 4)
    }

    fn max_bytes(&self) -> usize {
        self.max_tokens.saturating_mul(MAX_BYTES_PER_TOKEN)
    }

    /// The system message: the instructions, and the tools if they are listed.
    pub fn system_message(&self, step: &Step) -> Result<String> {
        let mut message = self.instructions.clone();
        for tool in step.tools.iter().filter(|_| self.list_tools) {
            let parameters = tool.parameters.as_ref().filter(|schema| !is_blank(schema));
            let parameters = parameters
                .map(|schema| format!(" {}", sorted(schema)))
                .unwrap_or_default();
            let line = Line::new(
                "Available tool",
                &format!("{}{parameters} - {}", tool.name, tool.description),
            );
            message = message + "\n" + &line.render();
        }
        self.within_bytes(message)
    }

    /// The user message. `overhead` is the tokens of the chat around it. History gets the room that
    /// the user's words and the candidate's reserve leave, whatever the candidate is.
    ///
    /// What is never cut may overflow: the caller counts the final ids, and gives [`Self::too_long`].
    pub fn user_message(
        &self,
        step: &Step,
        overhead: usize,
        count_tokens: &dyn Fn(&str) -> usize,
    ) -> Result<Layout> {
        let ruler = Ruler {
            count_tokens,
            max_bytes: self.max_bytes(),
        };
        let mut lines = vec![Line::new("Request", &step.request)];
        let room = self
            .max_tokens
            .saturating_sub(overhead + self.reserve() + ruler.lines(&lines));
        let (history, mut truncated) =
            history::fit(step, self.thoughts, room, &ruler).ok_or_else(|| self.too_long())?;
        lines.extend(history);

        let call_line = lines.len();
        lines.push(Line::call("Next call", &step.action));
        let description = step.called_tool().map(|tool| tool.description.as_str());
        lines.extend(
            description
                .filter(|text| !text.trim().is_empty())
                .map(|text| Line::new("Tool", text)),
        );
        // The thought doesn't run, so it gives way where the call would otherwise not fit.
        if let Some(mut thought) = thought(&step.action, self.thoughts) {
            let label = Line::new(thought.label, "");
            let left = self
                .max_tokens
                .saturating_sub(overhead + ruler.lines(lines.iter().chain([&label])));
            truncated |= history::shorten(&mut thought, left, &ruler);
            lines.insert(call_line, thought);
        }

        let text = lines
            .iter()
            .map(Line::render)
            .collect::<Vec<_>>()
            .join("\n");
        Ok(Layout {
            text: self.within_bytes(text)?,
            truncated,
        })
    }

    /// The step for a second look at one that was truncated: its history is just the passages that
    /// mention the call. None if there are none.
    pub fn focused_on_call(&self, step: &Step) -> Option<Step> {
        // At some four bytes a token, two such passages take a third of the prompt.
        evidence::focus(step, self.max_tokens / 3)
    }

    fn within_bytes(&self, text: String) -> Result<String> {
        if text.len() > self.max_bytes() {
            Err(self.too_long())
        } else {
            Ok(text)
        }
    }

    /// The error for a prompt over the limit.
    pub fn too_long(&self) -> Error {
        Error::input(format!(
            "the prompt is over its limit of {} tokens, and the user's words, the call and tool descriptions are never cut; \
             shorten them, or raise prompt.max_tokens (and prompt.candidate_tokens, now {}, for a long call)",
            self.max_tokens,
            self.reserve()
        ))
    }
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
