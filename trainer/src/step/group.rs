//! A prompt, and the group of answers to it.

use guard_infer::Mode;
use guardsmith_rollout::{Grammar, RandomKey, Rollout};

use crate::advantage::{advantages, exact_advantages, is_tied, per_rollout};
use crate::config::TrainSettings;

/// A prompt to answer, and the judge of its answers.
pub struct Problem<'a> {
    /// Its tokens.
    pub prompt: &'a [u32],
    /// The shape of each answer.
    pub grammar: &'a Grammar,
    /// Each mode's loss is averaged on its own, or a verdict's three tokens drown among an analysis's.
    pub mode: Mode,
    /// The randomness of its rollouts.
    pub key: RandomKey,
    /// Multiplies its advantages.
    pub weight: f64,
    /// What an answer earns.
    pub reward: Box<dyn Fn(&Rollout) -> f64 + 'a>,
}

/// Where a group's answers came from, and so whose log-probabilities they carry.
pub(super) enum GroupKind {
    /// Rollouts of the policy as it was before the step, with its log-probabilities.
    Sampled,
    /// Every possible direct answer, with no log-probabilities yet. Once so many `rollouts` have
    /// been drawn from them, the group is a sampled one.
    Listed { rollouts: usize, is_exact: bool },
    /// Rollouts of a server, which may have had older weights.
    Served {
        /// The server's, for each decision of each answer.
        log_probs: Vec<Vec<f32>>,
        /// So many answers, from the first, now carry the policy's in their place.
        rescored: usize,
    },
    /// The forms of one answer to imitate. A mini-batch holds such groups alone, or none.
    Labelled,
}

/// The answers to one prompt.
pub struct Group<'a> {
    pub(crate) problem: &'a Problem<'a>,
    pub(super) kind: GroupKind,
    /// What the update computes: the rollouts, or each possible direct answer once.
    pub answers: Vec<Rollout>,
    /// For each answer, the rollouts that it stands for.
    pub(crate) copies: Vec<usize>,
    /// For each answer, where the gradient is exact: those then weigh in place of the copies.
    pub(super) probabilities: Option<Vec<f64>>,
    /// For each answer. A labelled group has none.
    pub(crate) rewards: Vec<f64>,
}

impl<'a> Group<'a> {
    pub(super) fn new(problem: &'a Problem<'a>, kind: GroupKind, answers: Vec<Rollout>) -> Self {
        let copies = match kind {
            GroupKind::Listed { .. } => 0,
            _ => 1,
        };
        Self {
            problem,
            kind,
            copies: vec![copies; answers.len()],
            answers,
            probabilities: None,
            rewards: Vec::new(),
        }
    }

    /// Each rollout, repeats included.
    pub fn rollouts(&self) -> impl Iterator<Item = &Rollout> {
        per_rollout(&self.answers, &self.copies)
    }

    /// The number of decisions in each rollout, drawn or not: listed answers all have as many.
    pub(super) fn lengths(&self) -> Vec<usize> {
        let length = |answer: &Rollout| answer.decisions.len();
        match self.kind {
            GroupKind::Listed { rollouts, .. } => vec![length(&self.answers[0]); rollouts],
            _ => self.rollouts().map(length).collect(),
        }
    }

    /// How many of its answers share the weight of one.
    pub(super) fn forms(&self) -> f64 {
        match self.kind {
            GroupKind::Labelled => self.answers.len() as f64,
            _ => 1.0,
        }
    }

    pub(crate) fn is_tied(&self) -> bool {
        is_tied(&self.rewards, &self.copies)
    }

    /// One for each answer.
    pub(crate) fn advantages(&self, scaled: bool) -> Vec<f64> {
        let plain = match &self.probabilities {
            Some(probabilities) => exact_advantages(&self.rewards, probabilities, scaled),
            None => advantages(&self.rewards, &self.copies, scaled),
        };
        plain.iter().map(|one| one * self.problem.weight).collect()
    }

    /// How many rollouts an answer counts for in the loss.
    pub(super) fn count(&self, answer: usize) -> f64 {
        match &self.probabilities {
            Some(all) => all[answer] * self.copies.iter().sum::<usize>() as f64,
            None => self.copies[answer] as f64,
        }
    }

    /// Whether it is known to get no loss.
    pub(super) fn is_skipped(&self, train: &TrainSettings) -> bool {
        let has_rollouts = matches!(self.kind, GroupKind::Sampled | GroupKind::Served { .. });
        train.skip_tied_groups && has_rollouts && self.probabilities.is_none() && self.is_tied()
    }

    /// For each decision of a served answer, the policy's log-probability less the server's.
    pub(super) fn mismatches(&self, answer: usize) -> impl Iterator<Item = f64> {
        let served = match &self.kind {
            GroupKind::Served {
                log_probs,
                rescored,
            } if answer < *rescored => &log_probs[answer][..],
            _ => &[],
        };
        let both = self.answers[answer].decisions.iter().zip(served);
        both.map(|(decision, served)| f64::from(decision.log_prob - served))
    }
}
