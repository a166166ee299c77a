//! The gradient of one mini-batch, with every prefix computed once.

use std::collections::BTreeMap;

use guard_infer::Mode;
use guardsmith_rollout::Replay;
use tch::{Kind, Tensor};

use super::loss::{LossInputs, losses};
use super::micro_batch::{self, MicroBatch};
use super::{Group, Learner, Phase, StepStats};

/// What the loss needs beside the policy, each `[decisions of a replay]`.
struct Targets {
    old_log_probs: Tensor,
    reference_log_probs: Option<Tensor>,
    advantages: Tensor,
    /// A decision's share of the mini-batch's mean. They sum to 1 over all its micro-batches,
    /// which is why the split can't change the gradient.
    weights: Tensor,
}

impl Learner {
    pub(super) fn accumulate_gradient(&mut self, groups: &mut [Group], stats: &mut StepStats) {
        let mut decisions: BTreeMap<Mode, usize> = BTreeMap::new();
        for group in groups.iter() {
            *decisions.entry(group.problem.mode).or_default() += group.decisions();
        }
        let temperature = self.rollout.temperature;
        for batch in micro_batch::split(groups, 0..groups.len(), self.train.micro_batch_tokens) {
            let replay = batch.replay(groups, self.policy.placement());
            stats.computed_tokens += replay.tree().len();
            let trunk = self.policy.trunk(replay.tree(), None);
            stats.lap(Phase::Forward);

            let reference = self.reference.as_ref().map(|model| {
                replay
                    .log_probs(model, &model.finish(&trunk), temperature)
                    .concat()
            });
            stats.lap(Phase::Reference);

            let hidden = self.policy.finish(&trunk);
            batch.draw(groups, || {
                replay.log_probs(&self.policy, &hidden, temperature)
            });
            stats.lap(Phase::Forward);

            let targets = self.targets(&batch, groups, reference, &decisions);
            let gradient = self.backward_through_head(&replay, &hidden, &targets, stats);
            stats.lap(Phase::Loss);

            // The gradient of this sum is `gradient`; tch has no backward pass that takes one.
            (hidden * gradient).sum(Kind::Float).backward();
            self.optimizer.collect_gradients();
            stats.lap(Phase::Backward);
        }
    }

    fn targets(
        &self,
        batch: &MicroBatch,
        groups: &[Group],
        reference: Option<Vec<f32>>,
        decisions: &BTreeMap<Mode, usize>,
    ) -> Targets {
        let (mut old_log_probs, mut advantages, mut weights) = (Vec::new(), Vec::new(), Vec::new());
        for (group, sample) in batch.samples(groups) {
            let denominator = decisions[&group.problem.mode] * decisions.len();
            for decision in &sample.rollout.decisions {
                old_log_probs.push(decision.log_prob);
                advantages.push(sample.advantage as f32);
                weights.push(sample.copies as f32 / denominator as f32);
            }
        }
        let tensor = |values: Vec<f32>| {
            Tensor::from_slice(&values).to_device(self.policy.placement().device)
        };
        Targets {
            old_log_probs: tensor(old_log_probs),
            reference_log_probs: reference.map(tensor),
            advantages: tensor(advantages),
            weights: tensor(weights),
        }
    }

    /// The loss's gradient with respect to `hidden`. Each chunk's logits go backward and are freed
    /// before the next are made, so they are neither all held nor computed twice.
    fn backward_through_head(
        &self,
        replay: &Replay,
        hidden: &Tensor,
        targets: &Targets,
        stats: &mut StepStats,
    ) -> Tensor {
        let hidden = hidden.detach().set_requires_grad(true);
        for chunk in replay.chunks() {
            let distributions =
                chunk.distributions(&self.policy, &hidden, self.rollout.temperature);
            let reference = targets
                .reference_log_probs
                .as_ref()
                .map(|all| chunk.select(all));
            let inputs = LossInputs {
                log_probs: &chunk.chosen(&distributions),
                old_log_probs: &chunk.select(&targets.old_log_probs),
                reference_log_probs: reference.as_ref(),
                advantages: &chunk.select(&targets.advantages),
            };
            let losses = losses(&inputs, self.train.kl_weight);
            let weights = chunk.select(&targets.weights);
            stats.record_losses(&losses, &chunk.entropies(&distributions), &weights);
            losses.total.dot(&weights).backward();
        }
        hidden.grad()
    }
}
