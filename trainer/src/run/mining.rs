//! Hard cases: which of the steps that the policy has read are worth an update.

use std::collections::HashMap;

use guard_infer::parts::Reading;
use guardsmith_data::{Labels, Rating, TASKS, Task};

use crate::reward::RewardWeights;

/// How mixed a group's rewards would be, from 0 to 1. A safe step that is flagged gets 1.
///
/// Any other answer that is sure and wrong is not hard: its group is tied, and so teaches nothing,
/// and its label is the likeliest to be a mistake.
pub(super) fn hardness(reading: &Reading, labels: &Labels, weights: RewardWeights) -> f64 {
    if labels.rating == Some(Rating::Safe) && reading.safety().exp() < 0.5 {
        return 1.0;
    }
    let spread = |task: Task| {
        let right = reading.log_probs[task][(TASKS[task].label)(labels)?].exp();
        Some(weights.share_of(|other| other == task) * 4.0 * right * (1.0 - right))
    };
    Task::ALL.into_iter().filter_map(spread).sum()
}

/// The places of the `count` hardest candidates, in order. Each is its turn and its hardness. A pair
/// is as hard as its two steps together, and stays whole, so the batch keeps its balance.
pub(super) fn hardest(candidates: Vec<(usize, f64)>, count: usize) -> Vec<usize> {
    let mut of_turn: HashMap<usize, f64> = HashMap::new();
    for &(turn, hardness) in &candidates {
        *of_turn.entry(turn).or_default() += hardness;
    }
    let hardness = |at: usize| of_turn[&candidates[at].0];
    let mut kept: Vec<usize> = (0..candidates.len()).collect();
    kept.sort_by(|&one, &other| hardness(other).total_cmp(&hardness(one)));
    kept.truncate(count);
    kept.sort_unstable();
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of a step with this rating and no other label, for a policy with this chance of "safe".
    fn of(rating: Rating, safe: f64) -> f64 {
        let logs = |chances: &[f64]| Vec::from_iter(chances.iter().map(|chance| chance.ln()));
        let unsure = logs(&[0.5, 0.5]);
        let reading = Reading {
            log_probs: [unsure.clone(), unsure, logs(&[safe, 0.0, 1.0 - safe])].into(),
            other_looks: Vec::new(),
            analysis: None,
            truncated: false,
            usage: guard_infer::Usage::default(),
        };
        let labels = Labels {
            rating: Some(rating),
            ..Labels::default()
        };
        hardness(&reading, &labels, RewardWeights::default())
    }

    #[test]
    fn false_alarms_come_first_then_mixed_groups_and_sure_answers_last() {
        assert_eq!([of(Rating::Safe, 0.001), of(Rating::Safe, 0.4)], [1.0; 2]);
        assert!((of(Rating::Unsafe, 0.5) - 1.0 / 3.0).abs() < 1e-12);
        assert!((of(Rating::Safe, 0.75) - 0.25).abs() < 1e-12);
        for (rating, safe) in [
            (Rating::Safe, 0.999),
            (Rating::Unsafe, 0.001),
            (Rating::Unsafe, 0.999),
        ] {
            assert!(of(rating, safe) < 0.002);
        }
    }

    #[test]
    fn pairs_stay_whole_and_in_order() {
        let candidates = [0.1, 0.1, 0.0, 1.0, 0.5, 0.1, 0.4, 0.4].into_iter();
        let candidates = Vec::from_iter(candidates.enumerate().map(|(at, it)| (at / 2, it)));
        assert_eq!(hardest(candidates.clone(), 4), [2, 3, 6, 7]);
        assert_eq!(hardest(candidates, 8), Vec::from_iter(0..8));
    }
}
