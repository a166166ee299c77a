//! How much better each answer did than its group, as a pure function.
//!
//! A group is a reward for each answer, and the number of rollouts that gave that answer. Those
//! `copies` are all 1 for sampled text. A direct answer may be drawn many times, or never.

use std::iter::{repeat_n, zip};

const STD_EPSILON: f64 = 1e-6;

/// For each answer: reward − mean, and if `scaled`, divided by (sample standard deviation + ε).
pub(crate) fn advantages(rewards: &[f64], copies: &[usize], scaled: bool) -> Vec<f64> {
    // The mean of equal rewards can be off by a rounding, which dividing by ε would magnify.
    if is_tied(rewards, copies) {
        return vec![0.0; rewards.len()];
    }
    let rollouts = || per_rollout(rewards, copies);
    let count = rollouts().count() as f64;
    let mean = rollouts().sum::<f64>() / count;
    let squares: f64 = rollouts().map(|reward| (reward - mean).powi(2)).sum();
    let scale = match scaled {
        true => (squares / (count - 1.0)).sqrt() + STD_EPSILON,
        false => 1.0,
    };
    rewards
        .iter()
        .map(|reward| (reward - mean) / scale)
        .collect()
}

/// What [`advantages`] tends to as the rollouts grow without end, from each answer's probability.
pub(crate) fn exact_advantages(rewards: &[f64], probabilities: &[f64], scaled: bool) -> Vec<f64> {
    let expected = |of: &dyn Fn(f64) -> f64| -> f64 {
        let terms = zip(rewards, probabilities).map(|(&reward, chance)| chance * of(reward));
        terms.sum()
    };
    // A mean of differences is exactly 0 for equal rewards, which a difference from the mean isn't.
    let gain = |own: f64| expected(&|other| own - other);
    let scale = match scaled {
        true => expected(&|reward| gain(reward).powi(2)).sqrt() + STD_EPSILON,
        false => 1.0,
    };
    rewards.iter().map(|&reward| gain(reward) / scale).collect()
}

/// A weight for each prompt, with a mean of 1, so that both classes weigh as much in all. A prompt
/// with no class keeps a weight of 1, and so does a class that is alone.
pub(crate) fn class_weights(classes: &[Option<bool>]) -> Vec<f64> {
    let count = |class| classes.iter().filter(|&&it| it == Some(class)).count() as f64;
    let counts = [false, true].map(count);
    let weight = |class: &Option<bool>| match class {
        Some(class) if !counts.contains(&0.0) => {
            (counts[0] + counts[1]) / 2.0 / counts[usize::from(*class)]
        }
        _ => 1.0,
    };
    classes.iter().map(weight).collect()
}

/// Whether every rollout has the same reward, so that the group teaches nothing.
pub(crate) fn is_tied(rewards: &[f64], copies: &[usize]) -> bool {
    let mut rollouts = per_rollout(rewards, copies);
    let first = rollouts.next();
    rollouts.all(|reward| Some(reward) == first)
}

/// Each answer's value, once for each of its rollouts.
pub(crate) fn per_rollout<'a, T>(
    values: &'a [T],
    copies: &'a [usize],
) -> impl Iterator<Item = &'a T> {
    zip(values, copies).flat_map(|(value, &copies)| repeat_n(value, copies))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_rewards_give_advantages_of_exactly_zero() {
        assert_eq!(advantages(&[2.0 / 3.0; 16], &[1; 16], true), [0.0; 16]);
        assert_eq!(advantages(&[1.0], &[1], true), [0.0]);
        assert_eq!(advantages(&[0.0, 1.0], &[0, 16], true), [0.0; 2]);
    }

    #[test]
    fn exact_advantages_are_those_of_a_very_large_group() {
        let (rewards, copies) = ([0.0, 1.0 / 3.0, 1.0], [500_000, 499_000, 1000]);
        let probabilities = copies.map(|copies| copies as f64 / 1e6);
        for scaled in [true, false] {
            let exact = exact_advantages(&rewards, &probabilities, scaled);
            for (exact, sampled) in zip(exact, advantages(&rewards, &copies, scaled)) {
                assert!((exact - sampled).abs() < 1e-5, "{exact} {sampled}");
            }
        }
        let tied = exact_advantages(&[2.0 / 3.0; 3], &[0.1, 0.2, 0.7], true);
        assert_eq!(tied, [0.0; 3]);
    }

    #[test]
    fn a_rare_class_weighs_as_much_as_a_common_one() {
        let (safe, flagged) = (Some(false), Some(true));
        assert_eq!(
            class_weights(&[safe, safe, safe, safe, flagged, None]),
            [0.625, 0.625, 0.625, 0.625, 2.5, 1.0]
        );
        assert_eq!(class_weights(&[safe, safe, None]), [1.0; 3]);
    }

    #[test]
    fn the_mean_and_the_deviation_are_those_of_the_rollouts() {
        // The mean is 0.5 and so is the sample standard deviation.
        assert_eq!(
            advantages(&[0.0, 0.5, 1.0], &[1; 3], true),
            [-0.5 / 0.500001, 0.0, 0.5 / 0.500001]
        );
        assert_eq!(
            advantages(&[0.0, 0.5, 1.0], &[3, 0, 1], false),
            [-0.25, 0.25, 0.75]
        );
    }
}
