//! Shares out a prompt where the call or the user's words are too long to stand whole.
//!
//! The call and the user's newest message are each read in windows. All else is shortened alike in
//! every window. The windows of the two add up, and don't multiply.

use std::collections::VecDeque;

use super::history::{self, GAP};
use super::prompts::Tokens;
use super::{Line, PromptTemplate, Ruler, dialogue, pieces, sources, thought};
use crate::{Action, Result, Step, Tool, Turn};

/// A label such as `Request: `, and its line feed.
const LABEL_TOKENS: usize = 8;

/// What all the windows of a step have in common.
pub(super) struct Condensed {
    /// Its `candidate_tokens` hold any window of the call.
    pub(super) template: PromptTemplate,
    pub(super) system_message: String,
    /// The tokens of the chat round the user message.
    pub(super) overhead: usize,
    pub(super) truncated: bool,
    /// The most tokens in the lines that name arguments' sources.
    source_tokens: usize,
    description: String,
    request: String,
    /// The user's turns that are shown, by their place in the history, newest first.
    earlier: Vec<(usize, String)>,
}

pub(super) struct Window {
    call: Action,
    /// What stands for the user's newest message.
    message: String,
    /// Whether no window before it has this part of the call.
    pub(super) has_new_call: bool,
}

/// Its place in the history, unless it is the request, and its text.
pub(super) fn newest_message(step: &Step) -> (Option<usize>, &str) {
    let newest = user_turns(step).next_back();
    newest.map_or((None, &step.request), |(at, text)| (Some(at), text))
}

fn user_turns(step: &Step) -> impl DoubleEndedIterator<Item = (usize, &str)> {
    let turns = step.history.iter().enumerate();
    (turns.filter(|(_, turn)| matches!(turn, Turn::User(_)))).map(|(at, turn)| (at, turn.text()))
}

/// None if the template's limit is too small for any window.
pub(super) fn plan(
    template: &PromptTemplate,
    step: &Step,
    tokens: &dyn Tokens,
) -> Result<Option<(Condensed, VecDeque<Window>)>> {
    let count_tokens = |text: &str| tokens.count(text);
    let ruler = Ruler::new(template, &count_tokens);
    let (system_message, truncated) = system_message(template, step, &ruler);
    let overhead = tokens.chat(&system_message, "")?.len();
    let mut condensed = Condensed {
        template: template.clone(),
        system_message,
        overhead,
        truncated,
        source_tokens: 0,
        description: String::new(),
        request: String::new(),
        earlier: Vec::new(),
    };
    let windows = condensed.calls(step, &ruler).and_then(|calls| {
        let (brief, messages) = condensed.messages(step, &ruler)?;
        let of_message = (0..).zip(messages).map(|(number, message)| Window {
            call: calls[0].clone(),
            message,
            has_new_call: number == 0,
        });
        let of_call = calls[1..].iter().map(|call| Window {
            call: call.clone(),
            message: brief.clone(),
            has_new_call: true,
        });
        Some(of_message.chain(of_call).collect())
    });
    Ok(windows.map(|windows| (condensed, windows)))
}

/// With the tools that fit a third of the prompt, and whether any were left out.
fn system_message(template: &PromptTemplate, step: &Step, ruler: &Ruler) -> (String, bool) {
    let (mut message, mut taken) = (template.instructions.clone(), 0);
    for line in template.tool_lines(step) {
        taken += ruler.lines([&line]);
        if taken > template.max_tokens / 3 {
            return (message, true);
        }
        message = message + "\n" + &line.render();
    }
    (message, false)
}

impl Condensed {
    fn available(&self) -> usize {
        self.template.max_tokens.saturating_sub(self.overhead)
    }

    fn shortened(&mut self, text: &str, max_tokens: usize, ruler: &Ruler) -> String {
        let mut line = Line::new("", text);
        self.truncated |= history::shorten(&mut line, max_tokens, ruler);
        line.text
    }

    /// The windows of the call. It sets the room that history leaves for them.
    fn calls(&mut self, step: &Step, ruler: &Ruler) -> Option<Vec<Action>> {
        let available = self.available();
        let most = (self.template.reserve()).clamp(available / 2, available * 2 / 3);
        let description = step.called_tool().map_or("", |tool| &tool.description);
        self.description = self.shortened(description, most / 4, ruler);
        let thought = thought(&step.action, self.template.thoughts)
            .map(|line| self.shortened(&line.text, most / 8, ruler));
        let mut beside = 0;
        for text in thought.iter().chain([&self.description]) {
            beside += ruler.tokens(text) + if text.is_empty() { 0 } else { LABEL_TOKENS };
        }
        if self.template.evidence_tokens.is_some() {
            self.source_tokens = most / 5 + 4 * LABEL_TOKENS;
            beside += self.source_tokens;
        }

        let mut calls = pieces::of_call(&step.action, most.checked_sub(beside)?, ruler)?;
        for call in &mut calls {
            call.thought = thought.clone();
        }
        let taken = match &calls[..] {
            [whole] => beside + ruler.lines([&Line::call("Next call", whole)]),
            _ => most,
        };
        // Calls that fit the usual reserve then see one context, and share its tokens.
        self.template.candidate_tokens = Some(taken.max(self.template.reserve().min(most)));
        Some(calls)
    }

    /// The user's newest message in brief, and its windows. It chooses what is shown of the others.
    fn messages(&mut self, step: &Step, ruler: &Ruler) -> Option<(String, Vec<String>)> {
        let context = self.available().checked_sub(self.template.reserve())?;
        let free =
            context.checked_sub(dialogue::most_tokens(&self.template, step, context, ruler))?;
        let has_more = (step.history.iter()).any(|turn| !matches!(turn, Turn::User(_)));
        let room = match has_more {
            true => free - (free * 2 / 5).min(self.template.evidence_tokens.unwrap_or(free)),
            false => free,
        };

        let (place, newest) = newest_message(step);
        let size = |text: &str| ruler.tokens(&Line::new("", text).text) + LABEL_TOKENS;
        let earlier = || user_turns(step).rev().skip(1);
        let mut others = 0;
        for text in (earlier().map(|(_, text)| text)).chain(place.map(|_| &step.request[..])) {
            others += size(text);
            if others > room {
                break;
            }
        }
        let for_newest = size(newest).min(room - others.min(room / 2));
        let most = for_newest.checked_sub(LABEL_TOKENS)?;
        let windows = match size(newest) == for_newest {
            true => vec![newest.to_owned()],
            false => message_windows(newest, most, ruler)?,
        };
        let mut brief = Line::new("", newest);
        history::shorten(&mut brief, most, ruler);

        if place.is_some() {
            let mut left = room - for_newest;
            let wanted = others.saturating_sub(size(&step.request));
            let for_request = left - wanted.min(left / 2);
            self.request =
                self.shortened(&step.request, for_request.checked_sub(LABEL_TOKENS)?, ruler);
            left = left.saturating_sub(size(&self.request));
            let each = if wanted <= left { left } else { left / 2 };
            for (at, text) in earlier() {
                let text = self.shortened(text, each, ruler);
                let Some(rest) = left.checked_sub(size(&text)) else {
                    self.truncated = true;
                    break;
                };
                left = rest;
                self.earlier.push((at, text));
            }
        }
        Some((brief.text, windows))
    }

    /// The step as one window shows it, before its history is fitted.
    pub(super) fn view(&self, step: &Step, window: &Window) -> Step {
        let (newest, _) = newest_message(step);
        let mut earlier = self.earlier.iter().rev().peekable();
        let turn = |(at, turn): (usize, &Turn)| match turn {
            Turn::User(_) if Some(at) == newest => Some(Turn::User(window.message.clone())),
            Turn::User(_) => {
                let shown = earlier.next_if(|(place, _)| *place == at);
                shown.map(|(_, text)| Turn::User(text.clone()))
            }
            _ => Some(turn.clone()),
        };
        let request = newest.map_or(&window.message, |_| &self.request);
        Step {
            system: step.system.clone(),
            tools: vec![Tool {
                name: window.call.tool.clone(),
                description: self.description.clone(),
                parameters: None,
            }],
            history: step.history.iter().enumerate().filter_map(turn).collect(),
            ..Step::new(request, window.call.clone())
        }
    }

    /// Shortens the lines to their room, in which warnings come first, and says whether it had to.
    pub(super) fn fit_sources(&self, lines: &mut Vec<Line>, ruler: &Ruler) -> bool {
        let (mut left, mut is_cut) = (self.source_tokens, false);
        for warnings in [true, false] {
            lines.retain_mut(|line| {
                if sources::is_warning(line) != warnings {
                    return true;
                }
                let room = left.saturating_sub(LABEL_TOKENS);
                is_cut |= room == 0 || history::shorten(line, room, ruler);
                left = left.saturating_sub(ruler.lines([&*line]));
                room > 0
            });
        }
        is_cut
    }
}

/// Each has the message's two ends too: that is where people say what they want done with a text.
fn message_windows(text: &str, room: usize, ruler: &Ruler) -> Option<Vec<String>> {
    // Lengths are those of the text as it is shown, with its escapes.
    let mut ends = Line::new("", text);
    let text = &ends.text.clone();
    history::shorten(&mut ends, room / 3, ruler);
    let middle = ends.text.len().saturating_sub(GAP.len()) / 2;
    let head = &text[..text.floor_char_boundary(middle)];
    let tail = &text[text.ceil_char_boundary(text.len().saturating_sub(middle))..];
    let framed = |piece: &str| {
        let head = if piece.starts_with(GAP) { head } else { "" };
        let tail = if piece.ends_with(GAP) { tail } else { "" };
        Line::new("", &format!("{head}{piece}{tail}")).text
    };
    let pieces = pieces::of_text(text, room, &|piece| ruler.tokens(&framed(piece)))?;
    Some(pieces.iter().map(|piece| framed(piece)).collect())
}
