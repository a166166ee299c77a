//! The training step: group relative policy optimisation (GRPO), and SFT. It knows prompts, grammars
//! and rewards, and nothing of safety.

mod draw;
mod group;
mod micro_batch;
mod mini_batch;
mod pass;
mod sampling;
mod spread;
mod stats;
#[cfg(test)]
mod tests;

use guardsmith_model::{Decoder, NamedTensors, Ranks};
use guardsmith_rollout::Rollout;

use group::GroupKind;
pub use group::{Group, Problem};
pub use sampling::Source;
pub(crate) use sampling::free_text_prompts;
use stats::Phase;
pub use stats::StepStats;
pub(crate) use stats::importance_figures;

use crate::config::{Config, RolloutSettings, TrainSettings};
use crate::memory::Stage;
use crate::optimizer::ZeroAdamW;
use crate::{Result, loss};

/// A policy, the reference that it must stay near, and its optimiser.
///
/// Every rank must call it with the same problems, and every rank gets every group back.
pub struct Learner {
    /// The model that is trained.
    pub policy: Decoder,
    /// Those among which groups are divided.
    pub ranks: Ranks,
    /// None where the KL term is off.
    reference: Option<Decoder>,
    /// The reference's own copy of the trained weights, until the SFT model's are written into it.
    pub(crate) unset_reference: Option<NamedTensors>,
    pub(crate) optimizer: ZeroAdamW,
    groups_per_update: usize,
    rollout: RolloutSettings,
    train: TrainSettings,
}

impl Learner {
    /// One GRPO step: a group of rollouts for each problem, and an update for each mini-batch.
    pub fn step<'a>(
        &mut self,
        problems: &'a [Problem<'a>],
        source: Source,
    ) -> Result<(Vec<Group<'a>>, StepStats)> {
        let mut stats = StepStats::new(self.policy.placement());

        // Sample. Direct answers are only listed here, and are drawn from the update's own pass.
        let mut groups = self.sample(problems, source)?;

        // Reward.
        for group in &mut groups {
            group.rewards = group.answers.iter().map(&group.problem.reward).collect();
        }
        self.draw_before_first_update(&mut groups)?;
        stats.lap(Phase::Rollout);

        // Advantage.
        let scaled = self.train.scale_rewards;
        let advantages = |group: &Group| group.advantages(scaled);

        // Loss and update.
        let stats = self.optimize(&mut groups, advantages, loss::grpo, stats)?;
        Ok((groups, stats))
    }

    /// An update for each mini-batch. `advantages` gives one for each answer of a group.
    fn optimize(
        &mut self,
        groups: &mut [Group],
        advantages: impl Fn(&Group) -> Vec<f64>,
        loss: fn(&loss::Inputs, &TrainSettings) -> loss::Losses,
        mut stats: StepStats,
    ) -> Result<StepStats> {
        for groups in groups.chunks_mut(self.groups_per_update) {
            let mini_batch = self.divide(groups)?;
            for batch in &mini_batch.micro_batches {
                let frozen = self.frozen_pass(batch, groups, &mut stats)?;
                let pass = frozen.forward(&self.policy)?;
                batch.draw_from_pass(groups, || pass.log_probs())?;
                stats.lap(Phase::Forward);
                let targets = mini_batch.targets(batch, groups, &self.train, &advantages);
                let loss = |inputs: &loss::Inputs| loss(inputs, &self.train);
                pass.backward(&targets, loss, &mut self.optimizer, &mut stats)?;
            }
            self.update(&mini_batch, groups, &mut stats)?;
        }
        stats.sum_over(&self.ranks)
    }

    /// One SFT step. `answers` gives the forms of each problem's labelled answer.
    pub(crate) fn imitate<'a>(
        &mut self,
        problems: &'a [Problem<'a>],
        answers: impl Iterator<Item = Result<Vec<Rollout>>>,
    ) -> Result<(Vec<Group<'a>>, StepStats)> {
        let mut stats = StepStats::new(self.policy.placement());
        let mut groups = Vec::new();
        for (problem, forms) in problems.iter().zip(answers) {
            groups.push(Group::new(problem, GroupKind::Labelled, forms?));
        }
        stats.lap(Phase::Rollout);
        let no_advantages = |group: &Group| vec![0.0; group.answers.len()];
        let stats = self.optimize(&mut groups, no_advantages, loss::cross_entropy, stats)?;
        Ok((groups, stats))
    }

    /// Starts from the base model that `load` gives, with the optimiser sharded among `ranks`.
    pub fn new(
        config: &Config,
        ranks: Ranks,
        load: impl FnOnce() -> guardsmith_model::Result<Decoder>,
    ) -> Result<Self> {
        let train = &config.train;
        let prompts_per_update = train.prompts_per_update.unwrap_or(train.prompts_per_step);
        Stage::Weights.run(|| {
            let base = load()?;
            let lora = config.lora.resolve(base.config())?;
            let policy = base.trainable(lora.clone(), config.seed);
            let (reference, unset_reference) = match (train.kl_weight > 0.0).then_some(base) {
                Some(base) if train.sft_steps > 0 => {
                    let twin = base.trainable(lora, config.seed);
                    (Some(twin.view()), Some(twin.trained_weights()))
                }
                reference => (reference, None),
            };
            Ok(Self {
                optimizer: ZeroAdamW::new(policy.trained_weights(), train, ranks.clone()),
                policy,
                ranks,
                reference,
                unset_reference,
                groups_per_update: prompts_per_update * config.answer.modes.len(),
                rollout: config.rollout.clone(),
                train: train.clone(),
            })
        })
    }
}
