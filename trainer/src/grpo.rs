//! Group relative policy optimisation. It knows prompts, plans and rewards, and nothing of safety.

mod gradient;
mod group;
mod loss;
mod micro_batch;
mod optimizer;
mod stats;
#[cfg(test)]
mod tests;

use guard_infer::Mode;
use guardsmith_model::{Decoder, Lora, Prefix};
use guardsmith_rollout::{Plan, RandomKey, Request, Rollout, sample};

pub(crate) use group::Group;
pub(crate) use optimizer::AdamW;
pub(crate) use stats::{Phase, StepStats};

use crate::config::{Config, RolloutSettings, TrainSettings};

/// A prompt to answer, and the judge of its answers.
pub(crate) struct Problem<'a> {
    pub(crate) prompt: &'a [u32],
    pub(crate) plan: &'a Plan,
    /// Each mode's loss is averaged on its own, or a verdict's three tokens drown among an analysis's.
    pub(crate) mode: Mode,
    pub(crate) key: RandomKey,
    pub(crate) reward: Box<dyn Fn(&Rollout) -> f64 + 'a>,
}

/// A policy, the reference that it must stay near, and its optimiser.
pub(crate) struct Learner {
    pub(crate) policy: Decoder,
    /// None where the KL term is off.
    reference: Option<Decoder>,
    pub(crate) optimizer: AdamW,
    rollout: RolloutSettings,
    train: TrainSettings,
}

impl Learner {
    pub(crate) fn new(base: Decoder, lora: Option<Lora>, config: &Config) -> Self {
        let policy = base.trainable(lora, config.seed);
        Self {
            optimizer: AdamW::new(policy.trained_weights(), &config.train),
            policy,
            reference: (config.train.kl_weight > 0.0).then_some(base),
            rollout: config.rollout.clone(),
            train: config.train.clone(),
        }
    }

    /// One step: sample and reward a group for each problem, then learn from each mini-batch of
    /// `per_update` groups in turn.
    pub(crate) fn step<'a>(
        &mut self,
        problems: &'a [Problem<'a>],
        per_update: usize,
    ) -> (Vec<Group<'a>>, StepStats) {
        let mut stats = StepStats::new(self.policy.placement());
        let mut groups = self.sample_groups(problems);
        // The first mini-batch is drawn in its own forward pass. The others must be drawn now,
        // while the policy is the same.
        let first_update = per_update.min(groups.len());
        self.draw_ahead(&mut groups[first_update..]);
        stats.lap(Phase::Rollout);

        for mini_batch in groups.chunks_mut(per_update) {
            self.accumulate_gradient(mini_batch, &mut stats);
            stats.record_update(self.optimizer.step());
            stats.lap(Phase::Optimizer);
        }
        (groups, stats)
    }

    /// Writes the answers that have free text. Those that can be listed are left undrawn: one
    /// forward pass gives their whole distribution.
    fn sample_groups<'a>(&self, problems: &'a [Problem<'a>]) -> Vec<Group<'a>> {
        let listed: Vec<Option<Vec<Rollout>>> = problems
            .iter()
            .map(|problem| problem.plan.outcomes())
            .collect();
        let to_write: Vec<&Problem> = problems
            .iter()
            .zip(&listed)
            .filter(|(_, listed)| listed.is_none())
            .map(|(problem, _)| problem)
            .collect();
        let mut written = to_write
            .chunks(self.rollout.batch_prompts)
            .flat_map(|wave| self.write(wave));
        let group = |(problem, listed)| match listed {
            Some(outcomes) => Group::undrawn(problem, outcomes, self.rollout.per_prompt),
            None => Group::sampled(problem, written.next().unwrap_or_default()),
        };
        problems.iter().zip(listed).map(group).collect()
    }

    fn write(&self, problems: &[&Problem]) -> Vec<Vec<Rollout>> {
        let prefixes: Vec<Prefix> = problems
            .iter()
            .map(|problem| self.policy.prefill(problem.prompt))
            .collect();
        let requests: Vec<Request> = problems
            .iter()
            .zip(&prefixes)
            .map(|(problem, prefix)| Request {
                prefix,
                plan: problem.plan,
                rollouts: self.rollout.per_prompt,
                key: problem.key,
            })
            .collect();
        sample(&self.policy, &requests, self.rollout.temperature)
    }

    fn draw_ahead(&self, groups: &mut [Group]) {
        let _no_grad = tch::no_grad_guard();
        let undrawn: Vec<usize> = (0..groups.len())
            .filter(|&index| !groups[index].is_drawn())
            .collect();
        for batch in micro_batch::split(groups, undrawn, self.train.micro_batch_tokens) {
            let replay = batch.replay(groups, self.policy.placement());
            let hidden = self.policy.forward(replay.tree(), None);
            batch.draw(groups, || {
                replay.log_probs(&self.policy, &hidden, self.rollout.temperature)
            });
        }
    }
}
