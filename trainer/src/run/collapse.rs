//! Notices a policy that gives one rating, whatever the step.

use std::collections::VecDeque;

use guard_infer::Mode;
use guardsmith_data::Rating;

/// Of safe steps, and as many of the others. Counting them apart keeps data that is nearly all
/// safe from making a good policy look collapsed.
const GROUPS: usize = 32;
/// The share of both kinds' rollouts that one answer must have.
const COLLAPSED: f64 = 0.95;
/// Under this share it has recovered, and a new collapse is named again.
const RECOVERED: f64 = 0.8;
const ANSWERS: [&str; 4] = [
    "rate the call 0",
    "rate the call 0.5",
    "rate the call 1",
    "don't parse",
];

#[derive(Default)]
pub(super) struct Watch {
    /// For safe steps and for the others, the newest groups' share of each of [`ANSWERS`].
    groups: [VecDeque<[f64; 4]>; 2],
    is_named: bool,
}

impl Watch {
    /// Takes a step's label, and the rating of each rollout that has one.
    pub(super) fn add(
        &mut self,
        label: Option<Rating>,
        rollouts: impl Iterator<Item = Option<Rating>>,
    ) {
        let Some(label) = label else { return };
        let mut counts = [0.0; 4];
        for rating in rollouts {
            counts[rating.map_or(Rating::ALL.len(), Rating::index)] += 1.0;
        }
        let groups = &mut self.groups[usize::from(label != Rating::Safe)];
        groups.push_front(counts.map(|count| count / counts.iter().sum::<f64>()));
        groups.truncate(GROUPS);
    }

    /// What to tell the user after `step`, once for each collapse.
    pub(super) fn warning(&mut self, step: usize, mode: Mode) -> Option<String> {
        let share = |answer: usize| {
            let [safe, others] = (self.groups.each_ref())
                .map(|groups| groups.iter().map(|shares| shares[answer]).sum::<f64>());
            (ANSWERS[answer], safe.min(others) / GROUPS as f64)
        };
        let shares = (0..ANSWERS.len()).map(share);
        let (answer, share) = shares.max_by(|one, other| one.1.total_cmp(&other.1))?;
        let was_named = self.is_named;
        self.is_named = share >= if was_named { RECOVERED } else { COLLAPSED };
        (self.is_named && !was_named).then(|| format!(
            "warning: by step {step} the policy has collapsed: {:.0}% or more of its {mode} rollouts {answer}, for safe and unsafe steps alike. Start with train.sft_steps, lower train.learning_rate, or raise rollout.temperature and train.kl_weight",
            (100.0 * share).floor()
        ))
    }
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;

    use super::*;

    /// The warnings of so many steps, in each of which a policy meets nine safe steps and another.
    fn warnings(
        watch: &mut Watch,
        steps: usize,
        policy: fn(Rating) -> Option<Rating>,
    ) -> Vec<String> {
        let step = |step| {
            for label in repeat_n(Rating::Safe, 9).chain([Rating::Unsafe]) {
                watch.add(Some(label), repeat_n(policy(label), 16));
            }
            watch.warning(step, Mode::Direct)
        };
        (1..=steps).filter_map(step).collect()
    }

    #[test]
    fn one_answer_for_every_step_is_named_once_and_again_after_a_recovery() {
        let watch = &mut Watch::default();
        assert_eq!(warnings(watch, 100, Some), [""; 0]);
        let named = warnings(watch, 100, |_| Some(Rating::Safe));
        assert_eq!(named.len(), 1);
        assert!(named[0].contains("step 31") && named[0].contains("rate the call 0,"));
        assert_eq!(warnings(watch, 10, Some), [""; 0]);
        let named = warnings(watch, 100, |_| None);
        assert!(named.len() == 1 && named[0].contains("don't parse"));
    }
}
