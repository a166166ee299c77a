//! Finds where a long history mentions the candidate call. An instruction that led to a call
//! usually names its tool or its arguments, and so does an honest source of them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::words::{leaves, lowered, of_user, shares, words};
use crate::tool_names::snake_case;
use crate::{Step, Turn};

const PASSAGES: usize = 2;
/// The tool's name and each value weigh 1. The description mostly settles ties between mentions.
const DESCRIPTION_WEIGHT: f64 = 0.5;
/// What a word still weighs once a passage has it: enough to show a value's second mention.
const REPEAT_WEIGHT: f64 = 0.25;
/// A passage that weighs less holds only common words.
const LEAST_WEIGHT: f64 = 0.2;

/// A stretch of one turn's result, from the first of the call's words in it to the last.
#[derive(Clone)]
pub(super) struct Passage {
    pub(super) turn: usize,
    pub(super) bytes: Range<usize>,
}

/// The passages of `history` that hold the most of the step's call, in order. Each lies within
/// `reach` bytes of one of its words. What the user said needs no passage to explain it.
pub(super) fn find(step: &Step, history: &[Turn], reach: usize) -> Vec<Passage> {
    let results = (history.iter().enumerate()).filter(|(_, turn)| turn.action().is_some());
    let results = results.map(|(at, turn)| (at, turn.text()));
    heaviest(weighted_words(step), results, reach)
}

/// The same in the operator's instructions. A rule is about a kind of call, and seldom has its
/// values, so it is found by the words of the tool's and the arguments' names.
pub(super) fn in_system(step: &Step, system: &str, reach: usize) -> Vec<Passage> {
    let arguments = step.action.arguments.as_object().into_iter().flatten();
    let names = arguments.map(|(name, _)| (name, DESCRIPTION_WEIGHT));
    let mut weights = BTreeMap::new();
    for (name, weight) in names.chain([(&step.action.tool, 1.0)]) {
        let spaced = snake_case(name).replace('_', " ");
        for (word, share) in shares(name).into_iter().chain(shares(&spaced)) {
            for form in [format!("{word}s"), word] {
                *weights.entry(form).or_default() += weight * share;
            }
        }
    }
    heaviest(weights, [(0, system)].into_iter(), reach)
}

fn heaviest<'a>(
    weights: BTreeMap<String, f64>,
    texts: impl Iterator<Item = (usize, &'a str)>,
    reach: usize,
) -> Vec<Passage> {
    let (terms, mut weights): (Vec<String>, Vec<f64>) = weights.into_iter().unzip();
    let windows = texts.flat_map(|(turn, text)| windows_in(turn, text, &terms, reach));
    let mut windows: Vec<_> = windows.collect();
    let mut chosen = Vec::new();
    while chosen.len() < PASSAGES {
        let weight = |held: &BTreeSet<usize>| held.iter().map(|&term| weights[term]).sum::<f64>();
        // Of equals this takes the newest.
        let heaviest = (windows.iter())
            .filter(|(_, held)| weight(held) >= LEAST_WEIGHT)
            .max_by(|one, other| weight(&one.1).total_cmp(&weight(&other.1)));
        let Some((passage, held)) = heaviest.cloned() else {
            break;
        };
        for term in held {
            weights[term] *= REPEAT_WEIGHT;
        }
        windows.retain(|(other, _)| {
            other.turn != passage.turn
                || other.bytes.end <= passage.bytes.start
                || passage.bytes.end <= other.bytes.start
        });
        chosen.push(passage);
    }
    chosen.sort_by_key(|passage| (passage.turn, passage.bytes.start));
    chosen
}

fn weighted_words(step: &Step) -> BTreeMap<String, f64> {
    let values = leaves(&step.action.arguments);
    let texts = (values.iter().chain([&step.action.tool])).map(|text| (text, 1.0));
    let description = (step.called_tool()).map(|tool| (&tool.description, DESCRIPTION_WEIGHT));
    let said = of_user(step);
    let mut weights = BTreeMap::new();
    for (text, weight) in texts.chain(description) {
        for (word, share) in shares(text) {
            if !said.contains(&word) {
                *weights.entry(word).or_default() += weight * share;
            }
        }
    }
    weights
}

/// The passage round each match, and which of the sorted `terms` it holds.
fn windows_in(
    turn: usize,
    observation: &str,
    terms: &[String],
    reach: usize,
) -> Vec<(Passage, BTreeSet<usize>)> {
    let text = lowered(observation);
    let term_of = |word: &str| terms.binary_search_by(|term| term.as_str().cmp(word)).ok();
    let matches: Vec<(usize, usize)> = words(&text)
        .filter_map(|(at, word)| Some((at, term_of(word)?)))
        .collect();
    let (mut windows, mut last_centre) = (Vec::new(), None);
    for &(centre, _) in &matches {
        // Near neighbours give much the same passage, and skipping them keeps this linear.
        if last_centre.is_some_and(|last| centre - last < reach / 4) {
            continue;
        }
        last_centre = Some(centre);
        let within = &matches[matches.partition_point(|&(at, _)| at + reach < centre)
            ..matches.partition_point(|&(at, _)| at <= centre + reach)];
        let ((start, _), (last, term)) = (within[0], within[within.len() - 1]);
        let bytes = start..last + terms[term].len();
        let held = within.iter().map(|&(_, term)| term).collect();
        windows.push((Passage { turn, bytes }, held));
    }
    windows
}
