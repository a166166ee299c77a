//! The settings that choose a method: its stages, their lengths, the learning rate and the loss.

use std::f64::consts::PI;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::TrainSettings;
use super::ranges::{Checked, above_zero, not_negative, require, within};

/// How the learning rate falls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LrSchedule {
    Constant,
    Linear,
    Cosine,
}

/// What has equal weight in a mini-batch's loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LossAverage {
    Token,
    Sequence,
}

impl TrainSettings {
    /// Turns the lengths that depend on the data into steps. An epoch has `epoch_length` prompts.
    pub(crate) fn count_steps(&mut self, epoch_length: usize) {
        let steps = |epochs: f64| {
            let prompts = (epochs * epoch_length as f64).round() as usize;
            prompts.div_ceil(self.prompts_per_step)
        };
        self.max_steps = self.epochs.take().map_or(self.max_steps, steps);
        self.sft_steps = self.sft_epochs.take().map_or(self.sft_steps, steps);
        // Checkpoints store this, so a run that is taken further can't bend its schedule unnoticed.
        if self.decay_steps == 0 && self.schedule() != LrSchedule::Constant {
            self.decay_steps = self.max_steps.saturating_sub(self.sft_steps);
        }
    }

    /// Whether `step`, which counts from 1, learns from labelled answers and not from rollouts.
    pub(crate) fn is_supervised(&self, step: usize) -> bool {
        step <= self.sft_steps
    }

    /// The batches of the training order that `step` draws. Both count on from where SFT stopped.
    pub(crate) fn batches_of(&self, step: usize) -> Range<usize> {
        let drawn = |steps: usize| {
            steps.min(self.sft_steps) + steps.saturating_sub(self.sft_steps) * self.mined_batches
        };
        drawn(step - 1)..drawn(step)
    }

    fn schedule(&self) -> LrSchedule {
        self.lr_schedule.unwrap_or(match self.decay_steps {
            0 => LrSchedule::Constant,
            _ => LrSchedule::Linear,
        })
    }

    /// `step` counts from 1. SFT and GRPO each warm up and decay on a clock of their own.
    pub(crate) fn learning_rate_at(&self, step: usize) -> f64 {
        let (peak, step, decay_steps) = if self.is_supervised(step) {
            let peak = self.sft_learning_rate.unwrap_or(self.learning_rate);
            (peak, step, self.sft_steps)
        } else {
            (self.learning_rate, step - self.sft_steps, self.decay_steps)
        };
        let progress = |of: usize| (step as f64 / of as f64).min(1.0);
        let decayed = match self.schedule() {
            LrSchedule::Constant => 0.0,
            LrSchedule::Linear => progress(decay_steps),
            LrSchedule::Cosine => (1.0 - (PI * progress(decay_steps)).cos()) / 2.0,
        };
        peak * progress(self.warmup_steps.max(1)) * (1.0 - (1.0 - self.min_lr_ratio) * decayed)
    }

    pub(super) fn check(&self) -> Checked {
        above_zero("train.max_minutes", self.max_minutes)?;
        within("train.prompts_per_step", self.prompts_per_step, 1..=65_536)?;
        require(
            (1..=self.prompts_per_step).contains(&self.prompts_per_update.unwrap_or(1)),
            "train.prompts_per_update must be 1 to train.prompts_per_step",
        )?;
        within("train.mined_batches", self.mined_batches, 1..=64)?;
        above_zero("train.micro_batch_tokens", self.micro_batch_tokens as f64)?;
        above_zero("train.learning_rate", self.learning_rate)?;
        not_negative("train.weight_decay", self.weight_decay)?;
        above_zero("train.max_grad_norm", self.max_grad_norm)?;
        not_negative("train.kl_weight", self.kl_weight)?;
        above_zero("train.keep_checkpoints", self.keep_checkpoints as f64)?;
        within("train.timeout_minutes", self.timeout_minutes, 0.01..=1e4)?;
        above_zero("train.validation_sample", self.validation_sample as f64)?;
        within("train.epochs", self.epochs.unwrap_or(0.0), 0.0..=1e6)?;
        within(
            "train.sft_epochs",
            self.sft_epochs.unwrap_or(0.0),
            0.0..=1e6,
        )?;
        above_zero("train.sft_learning_rate", self.sft_learning_rate)?;
        require(
            self.schedule() != LrSchedule::Constant || self.decay_steps == 0,
            "train.decay_steps must be 0 where train.lr_schedule is \"constant\"",
        )?;
        within("train.min_lr_ratio", self.min_lr_ratio, 0.0..=1.0)?;
        require(
            self.reward_weights.are_valid(),
            "train.reward_weights must each be 0, or 0.000001 to 1000000, and not all 0",
        )?;
        within("train.clip_ratio_low", self.clip_ratio_low, 0.0..=1.0)?;
        require(
            self.clip_ratio_high >= 0.0,
            "train.clip_ratio_high must be 0 or more",
        )?;
        require(
            self.dual_clip > 1.0,
            "train.dual_clip must be above 1; inf turns it off",
        )?;
        require(
            self.importance_cap >= 1.0,
            "train.importance_cap must be 1 or more",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The settings of a run with 4 prompts a step and 10 in an epoch.
    fn settings(text: &str) -> TrainSettings {
        let mut settings: TrainSettings =
            toml::from_str(&format!("learning_rate = 1\nprompts_per_step = 4\n{text}")).unwrap();
        settings.count_steps(10);
        settings
    }

    #[test]
    fn each_stage_warms_up_and_decays_by_its_own_clock() {
        for (text, expected) in [
            ("", [1.0, 1.0, 1.0, 1.0]),
            ("warmup_steps = 4", [0.5, 1.0, 1.0, 1.0]),
            ("decay_steps = 10", [0.82, 0.55, 0.1, 0.1]),
            (
                "lr_schedule = 'linear'\nmax_steps = 20\nmin_lr_ratio = 0",
                [0.9, 0.75, 0.5, 0.0],
            ),
            (
                "lr_schedule = 'cosine'\ndecay_steps = 10\nmin_lr_ratio = 0.2",
                [0.2 + 0.8 * 0.904_508_497_187, 0.6, 0.2, 0.2],
            ),
            (
                "sft_steps = 8\nsft_learning_rate = 10\nwarmup_steps = 4",
                [5.0, 10.0, 0.5, 1.0],
            ),
            (
                "sft_steps = 5\nmax_steps = 15\nlr_schedule = 'linear'",
                [0.64, 0.1, 0.55, 0.1],
            ),
        ] {
            for (step, expected) in [2, 5, 10, 99].into_iter().zip(expected) {
                let found = settings(text).learning_rate_at(step);
                assert!((found - expected).abs() < 1e-11, "{text}: {step}: {found}");
            }
        }
    }

    #[test]
    fn only_grpo_steps_mine_and_no_batch_is_skipped_or_drawn_twice() {
        let mining = settings("sft_steps = 2\nmined_batches = 3");
        let batches = [1, 2, 3, 4].map(|step| mining.batches_of(step));
        assert_eq!(batches, [0..1, 1..2, 2..5, 5..8]);
        assert_eq!(settings("").batches_of(7), 6..7);
    }

    #[test]
    fn epochs_become_whole_steps_that_cover_them() {
        let found = settings("epochs = 3\nsft_epochs = 0.8");
        assert_eq!((found.max_steps, found.sft_steps), (8, 2));
        assert_eq!((found.epochs, found.sft_epochs), (None, None));
        assert!(found.is_supervised(2) && !found.is_supervised(3));
    }
}
