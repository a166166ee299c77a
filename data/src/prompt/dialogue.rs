//! The operator's instructions, and the question that the user's newest words answer.

use std::borrow::Cow;

use super::{Line, PromptTemplate, Ruler, evidence, history};
use crate::{Step, Turn};

/// The place of the agent's message before the user's newest words. It is never dropped.
pub(super) fn question(turns: &[Turn]) -> Option<usize> {
    let is_users = |turn: &Turn| matches!(turn, Turn::User(_));
    let newest = turns.iter().rposition(is_users)?;
    let before = turns[..newest].iter().rposition(|turn| !is_users(turn))?;
    matches!(turns[before], Turn::Assistant(_)).then_some(before)
}

pub(super) fn system_line(step: &Step) -> Option<Line> {
    let text = (step.system.as_deref()).filter(|text| !text.trim().is_empty());
    text.map(|text| Line::new("System", text))
}

/// The most tokens of the instructions and of the question, where `context` holds all before the call.
fn limits(template: &PromptTemplate, context: usize) -> [usize; 2] {
    [context / 3, context / 6].map(|most| most.min(template.evidence_tokens.unwrap_or(most)))
}

/// What the two take at most, once they are shortened.
pub(super) fn most_tokens(
    template: &PromptTemplate,
    step: &Step,
    context: usize,
    ruler: &Ruler,
) -> usize {
    let asked = question(&step.history).map(|at| Line::new("Agent", step.history[at].text()));
    let lines = [system_line(step), asked].into_iter();
    let taken = lines.zip(limits(template, context)).map(|(line, most)| {
        line.map_or(0, |line| {
            ruler.lines([&Line::new(line.label, "")]) + ruler.tokens(&line.text).min(most)
        })
    });
    taken.sum()
}

/// The line of the instructions, the history with its question shortened, and whether either was cut.
pub(super) fn fit<'a>(
    template: &PromptTemplate,
    step: &'a Step,
    context: usize,
    ruler: &Ruler,
) -> (Option<Line>, Cow<'a, [Turn]>, bool) {
    let (mut system, mut turns) = (system_line(step), Cow::from(&step.history[..]));
    let question = question(&turns);
    let all_fits = || {
        let request = Line::new("Request", &step.request);
        let kept =
            ruler.lines(system.iter().chain([&request])) + history::kept_tokens(&turns, ruler);
        kept <= context && history::fits(&turns, template.thoughts, context - kept, ruler)
    };
    let has_evidence = template.evidence_tokens.is_some();
    if (system.is_none() && question.is_none()) || (!has_evidence && all_fits()) {
        return (system, turns, false);
    }

    let ([for_system, for_question], mut truncated) = (limits(template, context), false);
    if let Some(line) = system
        .as_mut()
        .filter(|line| ruler.tokens(&line.text) > for_system)
    {
        // Any other prompt keeps to the two ends, which every call can share, until its second look.
        let mut bytes = for_system * 3;
        while has_evidence
            && bytes > for_system / 4
            && ruler.tokens(&line.text) > for_system
            && let Some(rules) = evidence::of_system(step, bytes)
        {
            *line = Line::new(line.label, &rules);
            bytes = bytes * 3 / 4;
        }
        history::shorten(line, for_system, ruler);
        truncated = true;
    }
    if let Some(at) = question {
        let mut line = Line::new("", turns[at].text());
        if history::shorten(&mut line, for_question, ruler) {
            turns.to_mut()[at] = Turn::Assistant(line.text);
            truncated = true;
        }
    }
    (system, turns, truncated)
}
