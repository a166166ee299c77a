//! Drawing direct answers from the update's own forward pass.
//!
//! A direct answer is one of a few verdicts. The update's pass over them all gives the probability
//! of each, so rollouts are drawn from those and nothing is decoded. Served rollouts get the
//! policy's log-probabilities from the same pass, for the importance correction.

use super::Learner;
use super::group::{Group, GroupKind};
use super::micro_batch::{self, MicroBatch};
use super::spread;
use crate::Result;
use crate::memory::Stage;

impl MicroBatch {
    /// Gives the policy's log-probabilities of this batch's answers to the groups that await them,
    /// which draws the listed ones. If none does, `log_probs` isn't called.
    pub(super) fn draw_from_pass(
        &self,
        groups: &mut [Group],
        log_probs: impl FnOnce() -> Vec<Vec<f32>>,
    ) -> Result<()> {
        if !self.0.iter().any(|(index, _)| groups[*index].awaits_pass()) {
            return Ok(());
        }
        let mut log_probs = &Stage::Update.run(|| Ok(log_probs()))?[..];
        for (index, answers) in &self.0 {
            let (own, rest) = log_probs.split_at(answers.len());
            if groups[*index].awaits_pass() {
                groups[*index].take_log_probs(answers.start, own);
            }
            log_probs = rest;
        }
        Ok(())
    }
}

impl Learner {
    /// Rollouts must come from the policy as it is before the step. Only the first mini-batch's
    /// pass has that policy, so later ones, if there are any, need a pass of their own now.
    pub(super) fn draw_before_first_update(&self, groups: &mut [Group]) -> Result<()> {
        let _no_grad = tch::no_grad_guard();
        let later =
            (self.groups_per_update..groups.len()).filter(|&index| groups[index].awaits_pass());
        let own = self.own_groups(groups, later);
        for batch in micro_batch::split(groups, &own, self.train.micro_batch_tokens) {
            let log_prob_pass =
                Stage::Update.run(|| Ok(batch.log_prob_pass(groups, self.policy.placement())))?;
            batch.draw_from_pass(groups, || {
                let hidden = self.policy.forward(log_prob_pass.tree());
                log_prob_pass.log_probs(&self.policy, &hidden, self.rollout.temperature)
            })?;
        }
        self.share_draws(groups, &own)
    }

    /// Gives the other ranks the log-probabilities that this one found for the groups `own`, and
    /// takes theirs. Draws are keyed, so every rank then draws alike.
    pub(super) fn share_draws(&self, groups: &mut [Group], own: &[usize]) -> Result<()> {
        let found = own.iter().map(|&index| (index, &groups[index].answers[..]));
        for (index, answers) in spread::exchange(found, &self.ranks)? {
            let log_probs = |decisions: &Vec<(u32, f32)>| {
                decisions.iter().map(|&(_, log_prob)| log_prob).collect()
            };
            groups[index].take_log_probs(0, &Vec::from_iter(answers.iter().map(log_probs)));
        }
        Ok(())
    }
}

impl Group<'_> {
    /// Whether it needs a pass of the policy as it was before the step's first update.
    pub(super) fn awaits_pass(&self) -> bool {
        match self.kind {
            GroupKind::Listed { .. } => true,
            GroupKind::Served { rescored, .. } => rescored < self.answers.len(),
            GroupKind::Sampled | GroupKind::Labelled => false,
        }
    }

    /// Takes that pass's log-probability of each decision, for the answers from `first` on. A
    /// listed group gets them all at once, and its rollouts are drawn from them.
    fn take_log_probs(&mut self, first: usize, found: &[Vec<f32>]) {
        for (answer, log_probs) in self.answers[first..].iter_mut().zip(found) {
            for (decision, &log_prob) in answer.decisions.iter_mut().zip(log_probs) {
                decision.log_prob = log_prob;
            }
        }
        match &mut self.kind {
            GroupKind::Listed { rollouts, is_exact } => {
                let probability = |log_probs: &Vec<f32>| {
                    log_probs.iter().copied().map(f64::from).sum::<f64>().exp()
                };
                let probabilities: Vec<f64> = found.iter().map(probability).collect();
                for rollout in 0..*rollouts {
                    self.copies[self.problem.key.draw(rollout, &probabilities)] += 1;
                }
                self.probabilities = is_exact.then_some(probabilities);
                self.kind = GroupKind::Sampled;
            }
            GroupKind::Served { rescored, .. } => *rescored = first + found.len(),
            GroupKind::Sampled | GroupKind::Labelled => {}
        }
    }
}
