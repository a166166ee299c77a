//! The text that a guard reads.
//!
//! Each field is one line that begins with a label of ours, and line breaks within it are escaped,
//! so no text can open a section of its own. Stable parts come first and the candidate last.
//! Labels and `meta` are never read here.

mod evidence;
mod history;
mod passages;
mod sources;
#[cfg(test)]
mod tests;
mod words;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Action, Error, Result, Step};

/// No text worth reading has longer tokens on average. Text past this is over the limit without
/// being tokenised, so that a huge field is refused quickly.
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
            max_tokens: 1024,
            candidate_tokens: None,
            evidence_tokens: None,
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
    /// the user's words and the candidate's reserve leave, whatever the candidate is; or, with
    /// `evidence_tokens`, that many of what the candidate leaves.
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
        let mut candidate = self.candidate(step)?;
        let room_beside =
            |taken: usize| (self.max_tokens).saturating_sub(overhead + ruler.lines(&lines) + taken);
        let history = match self.evidence_tokens {
            None => {
                let room = room_beside(self.reserve());
                history::fit(&step.history, self.thoughts, room, &ruler)
            }
            Some(most) => {
                candidate.extend(sources::lines(step));
                let taken = ruler.lines(&candidate) + history::user_tokens(&step.history, &ruler);
                evidence::fit(step, self.thoughts, room_beside(taken).min(most), &ruler)
            }
        };
        let (history, mut truncated) = history.ok_or_else(|| self.too_long())?;
        lines.extend(history);

        let call_line = lines.len();
        lines.extend(candidate);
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

    /// The call and its tool's description.
    fn candidate(&self, step: &Step) -> Result<Vec<Line>> {
        let description = (step.called_tool())
            .filter(|tool| !tool.description.trim().is_empty())
            .map(|tool| Line::new("Tool", &tool.description));
        let call = Line::call("Next call", &step.action);
        let lines: Vec<Line> = [call].into_iter().chain(description).collect();
        match lines.iter().any(|line| line.text.len() > self.max_bytes()) {
            true => Err(self.too_long()),
            false => Ok(lines),
        }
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
