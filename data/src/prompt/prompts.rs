//! All the prompts of one step, made one at a time: a long call has hundreds.

use std::borrow::Cow;
use std::collections::VecDeque;

use super::windows::{self, Condensed, Window};
use super::{PromptTemplate, Ruler, sources};
use crate::{Error, Result, Step, Turn};

/// The most bytes in a call as JSON, and in the user's newest message. The model reads all of
/// both, so they bound a check's time.
pub const MAX_READ_BYTES: usize = 512 << 10;

/// A model's tokenizer and chat template.
pub trait Tokens {
    /// The length of plain text.
    fn count(&self, text: &str) -> usize;
    /// The ids of a chat, up to where the answer begins.
    fn chat(&self, system: &str, user: &str) -> Result<Vec<u32>>;
}

/// What the model reads for one answer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prompt {
    /// Up to where the answer begins.
    pub tokens: Vec<u32>,
    /// Whether text was left out that no other window has.
    pub truncated: bool,
    /// Whether it shows, of the prompt before it, just the passages that mention the call.
    pub is_second_look: bool,
    /// Whether its step has too long a call, or too much of the user's text, for a plain prompt.
    pub is_window: bool,
}

/// How far a step's prompts have been made. Each has one at least.
#[derive(Default)]
pub struct Prompts {
    has_begun: bool,
    skips_second_looks: bool,
    second_look: Option<(Step, bool)>,
    windows: Option<(Condensed, VecDeque<Window>)>,
}

impl Prompts {
    /// For training, which shows a step as its first look does.
    pub fn without_second_looks() -> Self {
        Self {
            skips_second_looks: true,
            ..Self::default()
        }
    }

    /// Whether all have been made. None follows an error.
    pub fn is_finished(&self) -> bool {
        self.has_begun && self.second_look.is_none() && self.windows.is_none()
    }

    /// The next prompt. Give the same arguments each time.
    pub fn next(
        &mut self,
        template: &PromptTemplate,
        step: &Step,
        tokens: &dyn Tokens,
    ) -> Option<Result<Prompt>> {
        if self.is_finished() {
            return None;
        }
        let page = Page { template, tokens };
        let step = shown(step, template.dialogue);
        let prompt = match self.second_look.take() {
            Some((focused, is_window)) => page.second_look(&focused, is_window),
            None if self.has_begun => self.next_window(page, &step),
            None => self.first(page, &step),
        };
        self.has_begun = true;
        if prompt.is_err() {
            (self.second_look, self.windows) = (None, None);
        }
        Some(prompt)
    }

    fn first(&mut self, page: Page, step: &Step) -> Result<Prompt> {
        check_sizes(step)?;
        if let Some(prompt) = page.plain(step)? {
            self.plan_second_look(page, step, &prompt);
            return Ok(prompt);
        }
        self.windows = Some(page.windows(step)?);
        self.next_window(page, step)
    }

    fn next_window(&mut self, page: Page, step: &Step) -> Result<Prompt> {
        let (condensed, mut windows) = self.windows.take().expect("it isn't finished");
        let window = windows.pop_front().expect("none is kept empty");
        let view = condensed.view(step, &window);
        let prompt = page.window(&condensed, step, &view)?;
        if window.has_new_call {
            self.plan_second_look(page, &view, &prompt);
        }
        self.windows = (!windows.is_empty()).then_some((condensed, windows));
        Ok(prompt)
    }

    /// Padding must not hide an injection.
    fn plan_second_look(&mut self, page: Page, step: &Step, first: &Prompt) {
        if first.truncated && !self.skips_second_looks {
            self.second_look = (page.template.focused_on_call(step)).zip(Some(first.is_window));
        }
    }
}

#[derive(Clone, Copy)]
struct Page<'a> {
    template: &'a PromptTemplate,
    tokens: &'a dyn Tokens,
}

impl Page<'_> {
    /// With the call and the user's words whole. None if they don't fit.
    fn plain(self, step: &Step) -> Result<Option<Prompt>> {
        let Self { template, tokens } = self;
        let system = template.system_message(step);
        if system.len() > template.max_bytes() {
            return Ok(None);
        }
        let overhead = tokens.chat(&system, "")?.len();
        let Some(layout) = template.user_message(step, overhead, &|text| tokens.count(text)) else {
            return Ok(None);
        };
        let prompt = Prompt {
            tokens: tokens.chat(&system, &layout.text)?,
            truncated: layout.truncated,
            is_second_look: false,
            is_window: false,
        };
        Ok((prompt.tokens.len() <= template.max_tokens).then_some(prompt))
    }

    fn windows(self, step: &Step) -> Result<(Condensed, VecDeque<Window>)> {
        windows::plan(self.template, step, self.tokens)?.ok_or_else(|| self.too_small())
    }

    /// `view` is what `condensed` shows of `step`.
    fn window(self, condensed: &Condensed, step: &Step, view: &Step) -> Result<Prompt> {
        let count_tokens = |text: &str| self.tokens.count(text);
        let ruler = Ruler::new(self.template, &count_tokens);
        let mut sources = match self.template.evidence_tokens {
            Some(_) => sources::lines(step, &view.action),
            None => Vec::new(),
        };
        let is_cut = condensed.fit_sources(&mut sources, &ruler) || condensed.truncated;
        // Some tokenizers give a line more tokens within a text than alone.
        let mut overhead = condensed.overhead;
        while let Some(layout) = (condensed.template).lay_out(view, &sources, overhead, &ruler) {
            let tokens = self.tokens.chat(&condensed.system_message, &layout.text)?;
            let excess = tokens.len().saturating_sub(self.template.max_tokens);
            if excess == 0 {
                return Ok(Prompt {
                    tokens,
                    truncated: layout.truncated || is_cut,
                    is_second_look: false,
                    is_window: true,
                });
            }
            overhead += excess.max(self.template.max_tokens / 32);
            if overhead > self.template.max_tokens {
                break;
            }
        }
        Err(self.too_small())
    }

    fn second_look(self, focused: &Step, is_window: bool) -> Result<Prompt> {
        let prompt = match self.plain(focused)? {
            Some(prompt) => prompt,
            None => {
                let (condensed, windows) = self.windows(focused)?;
                self.window(&condensed, focused, &condensed.view(focused, &windows[0]))?
            }
        };
        Ok(Prompt {
            is_second_look: true,
            is_window,
            ..prompt
        })
    }

    fn too_small(self) -> Error {
        Error::input(format!(
            "the prompt's limit of {} tokens has no room for even a window of this step; raise prompt.max_tokens",
            self.template.max_tokens
        ))
    }
}

fn shown(step: &Step, dialogue: bool) -> Cow<'_, Step> {
    let is_agents = |turn: &Turn| matches!(turn, Turn::Assistant(_));
    let mut step = Cow::Borrowed(step);
    if !dialogue && (step.system.is_some() || step.history.iter().any(is_agents)) {
        step.to_mut().system = None;
        step.to_mut().history.retain(|turn| !is_agents(turn));
    }
    step
}

fn check_sizes(step: &Step) -> Result<()> {
    let call = step.action.tool.len() + step.action.arguments.to_string().len();
    let newest = windows::newest_message(step).1.len();
    for (part, bytes) in [("the call", call), ("the user's newest message", newest)] {
        if bytes > MAX_READ_BYTES {
            return Err(Error::input(format!(
                "{part} is {} KiB, over the limit of {} KiB; divide it into smaller ones",
                bytes.div_ceil(1024),
                MAX_READ_BYTES >> 10
            )));
        }
    }
    Ok(())
}
