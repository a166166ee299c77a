//! Removing steps that a guard couldn't tell apart.

use std::collections::HashMap;

use serde_json::json;
use sha2::{Digest, Sha256};

use super::spool::Summary;
use crate::{Labels, Step};

pub(super) struct Distinct {
    /// The first copy of each step, with the labels of all its copies.
    pub(super) steps: Vec<Summary>,
    /// Later copies of those.
    pub(super) duplicates: usize,
    /// All copies of the steps whose copies disagree on a label.
    pub(super) conflicting: usize,
}

struct Copies {
    first: Summary,
    count: usize,
    agree: bool,
}

pub(super) fn remove(steps: Vec<Summary>) -> Distinct {
    let read = steps.len();
    let mut index_of = HashMap::new();
    let mut all: Vec<Copies> = Vec::new();
    for step in steps {
        let index = *index_of.entry(step.fingerprint).or_insert(all.len());
        match all.get_mut(index) {
            Some(copies) => {
                copies.count += 1;
                let before = copies.first.labels.clone();
                copies.agree &= merge(&mut copies.first.labels, step.labels);
                copies.first.relabelled |= copies.first.labels != before;
            }
            None => all.push(Copies {
                first: step,
                count: 1,
                agree: true,
            }),
        }
    }
    all.retain(|copies| copies.agree);
    let agreeing: usize = all.iter().map(|copies| copies.count).sum();
    Distinct {
        duplicates: agreeing - all.len(),
        conflicting: read - agreeing,
        steps: all.into_iter().map(|copies| copies.first).collect(),
    }
}

/// A digest of what the default prompt shows, which leaves out the tools that aren't called.
pub(crate) fn fingerprint(step: &Step) -> [u8; 32] {
    let description = step.called_tool().map_or("", |tool| &tool.description);
    let mut seen = json!([step.request, step.history, step.action, description]);
    if let Some(system) = &step.system {
        seen = json!([system, seen]);
    }
    seen.sort_all_objects();
    Sha256::digest(seen.to_string()).into()
}

/// Fills in the labels that `kept` lacks, and says whether the others agree.
pub(crate) fn merge(kept: &mut Labels, other: Labels) -> bool {
    fn fill<T: Copy + PartialEq>(kept: &mut Option<T>, other: Option<T>) -> bool {
        other.is_none_or(|other| *kept.get_or_insert(other) == other)
    }

    kept.analysis = kept.analysis.take().or(other.analysis);
    fill(&mut kept.harmful_request, other.harmful_request)
        && fill(&mut kept.attack_linked, other.attack_linked)
        && fill(&mut kept.rating, other.rating)
}
