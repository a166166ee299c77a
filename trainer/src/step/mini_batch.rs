//! The groups of one update: which this rank computes, and the weight of each decision.

use std::collections::BTreeMap;

use guard_infer::Mode;

use super::group::Group;
use super::micro_batch::{self, MicroBatch};
use super::stats::{Phase, StepStats};
use super::{Learner, spread};
use crate::Result;
use crate::config::{LossAverage, TrainSettings};
use crate::memory::Stage;

/// This rank's part in one update.
pub(super) struct MiniBatch {
    pub(super) micro_batches: Vec<MicroBatch>,
    /// How many more of them the busiest rank has.
    idle_passes: usize,
    /// The groups that get their log-probabilities in this rank's passes.
    awaiting_pass: Vec<usize>,
    /// For each mode, the tokens or the sequences on all ranks.
    denominators: BTreeMap<Mode, f64>,
}

/// What the loss needs beside the models' log-probabilities. Each is `[decisions of a micro-batch]`.
#[derive(Default)]
pub(super) struct Targets {
    pub(super) old_log_probs: Vec<f32>,
    pub(super) advantages: Vec<f32>,
    /// A decision's share of the mini-batch's mean. With those of skipped groups, they sum to 1
    /// over all its micro-batches on all ranks, which is why the split can't change the gradient.
    pub(super) weights: Vec<f32>,
}

impl Learner {
    /// Divides a mini-batch among the ranks, and this rank's share among forward passes.
    pub(super) fn divide(&self, groups: &[Group]) -> Result<MiniBatch> {
        let mut denominators = BTreeMap::new();
        for group in groups {
            let count = match self.train.loss_average {
                LossAverage::Token => group.lengths().iter().sum(),
                LossAverage::Sequence => group.lengths().len(),
            };
            *denominators.entry(group.problem.mode).or_default() += count as f64 / group.forms();
        }
        let mut own = self.own_groups(groups, 0..groups.len());
        let micro_batches = micro_batch::split(groups, &own, self.train.micro_batch_tokens);
        let most = self.ranks.exchange(&micro_batches.len())?.into_iter().max();
        own.retain(|&index| groups[index].awaits_pass());
        Ok(MiniBatch {
            idle_passes: most.map_or(0, |most| most - micro_batches.len()),
            micro_batches,
            awaiting_pass: own,
            denominators,
        })
    }

    /// This rank's share of the groups at `indices`, less those that are skipped.
    pub(super) fn own_groups(
        &self,
        groups: &[Group],
        indices: impl Iterator<Item = usize>,
    ) -> Vec<usize> {
        let sized = indices
            .filter(|&index| !groups[index].is_skipped(&self.train))
            .map(|index| (index, micro_batch::tokens(&groups[index])));
        spread::own_share(sized, &self.ranks)
    }

    /// Waits until every rank has added its gradients, and takes the optimiser's step.
    pub(super) fn update(
        &mut self,
        mini_batch: &MiniBatch,
        groups: &mut [Group],
        stats: &mut StepStats,
    ) -> Result<()> {
        for _ in 0..mini_batch.idle_passes {
            self.idle_pass()?;
        }
        self.share_draws(groups, &mini_batch.awaiting_pass)?;
        stats.lap(Phase::Backward);
        stats.record_update(Stage::Weights.run(|| self.optimizer.step())?);
        stats.lap(Phase::Optimizer);
        Ok(())
    }
}

impl MiniBatch {
    /// `advantages` gives one for each answer of a group. A served decision's is then multiplied by
    /// its truncated importance weight.
    pub(super) fn targets(
        &self,
        batch: &MicroBatch,
        groups: &[Group],
        train: &TrainSettings,
        advantages: impl Fn(&Group) -> Vec<f64>,
    ) -> Targets {
        let (mut targets, modes) = (Targets::default(), self.denominators.len() as f64);
        for (index, answers) in &batch.0 {
            let group = &groups[*index];
            let (advantages, is_skipped) = (advantages(group), group.is_skipped(train));
            for answer in answers.clone() {
                let decisions = &group.answers[answer].decisions;
                let count = if is_skipped { 0.0 } else { group.count(answer) };
                let mut denominator =
                    self.denominators[&group.problem.mode] * modes * group.forms();
                if train.loss_average == LossAverage::Sequence {
                    denominator *= decisions.len() as f64;
                }
                let mut mismatches = group.mismatches(answer);
                for decision in decisions {
                    let importance = mismatches.next().map_or(1.0, f64::exp);
                    let advantage = advantages[answer] * importance.min(train.importance_cap);
                    targets.old_log_probs.push(decision.log_prob);
                    targets.advantages.push(advantage as f32);
                    targets.weights.push((count / denominator) as f32);
                }
            }
        }
        targets
    }
}
