//! Whether a config is valid, and which settings may change when a run resumes.

use guard_infer::Mode;
use serde_json::{Map, Value, json};

use super::ranges::{Checked, above_zero, is_set, require, within};
use super::{Config, LoraSettings};

/// These leave the problem that is being learnt as it was. The model and the data may move to
/// another path: a checkpoint compares their contents.
const FREE_ON_RESUME: &[&str] = &[
    "device",
    "model.id",
    "model.base",
    "data.train",
    "data.validation",
    "data.skip_too_long",
    "rollout.batch_prompts",
    "train.max_steps",
    "train.max_minutes",
    "train.micro_batch_tokens",
    "train.activation_checkpointing",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.validate_every",
    "train.validation_sample",
    "train.timeout_minutes",
];

/// No SFT step reads these, so they may change until the first GRPO step.
const ONLY_FOR_GRPO: &[&str] = &[
    "rollout.per_prompt",
    "rollout.temperature",
    "train.mined_batches",
    "train.reward_weights",
    "train.scale_rewards",
    "train.exact_gradient",
    "train.balance_classes",
    "train.skip_tied_groups",
    "train.clip_ratio_low",
    "train.clip_ratio_high",
    "train.dual_clip",
    "train.importance_cap",
    "train.kl_weight",
];

impl Config {
    pub(super) fn check(&self) -> Checked {
        let Self {
            model,
            data,
            rollout,
            ..
        } = self;
        require(
            !model.id.is_empty(),
            "model.id must be a hub id or a model's folder",
        )?;
        require(
            !data.train.is_empty(),
            "data.train must be a file of steps, or starter:train",
        )?;
        require(
            !data.validation.is_empty(),
            "data.validation must be a file of steps, or starter:validation",
        )?;
        self.lora.check()?;
        within("rollout.per_prompt", rollout.per_prompt, 2..=1024)?;
        above_zero("rollout.temperature", rollout.temperature)?;
        above_zero("rollout.batch_prompts", rollout.batch_prompts as f64)?;
        self.train.check()?;
        require(
            !self.train.exact_gradient
                || (self.answer.constrained && self.answer.modes.contains(&Mode::Direct)),
            "train.exact_gradient needs answers that can be listed: \"direct\" in answer.modes, and answer.constrained",
        )?;
        require(
            self.train.mined_batches == 1 || self.answer.modes.contains(&Mode::Direct),
            "train.mined_batches goes by direct answers; add \"direct\" to answer.modes, or set it to 1",
        )?;
        self.servers.check()?;
        self.prompt.check().map_err(|error| error.to_string())?;
        self.answer.check().map_err(|error| error.to_string())
    }

    /// The settings that none of a run's first `steps_taken` steps has read.
    pub(crate) fn unread_after(&self, steps_taken: usize) -> Vec<&'static str> {
        let train = &self.train;
        if !train.is_supervised(steps_taken) {
            return Vec::new();
        }
        let mut keys = ONLY_FOR_GRPO.to_vec();
        // SFT falls back on these where it has no rate or schedule of its own.
        keys.extend(train.sft_learning_rate.and(Some("train.learning_rate")));
        keys.extend(train.lr_schedule.and(Some("train.decay_steps")));
        keys
    }

    /// Each setting that differs from `earlier` and must not, as "key was A and is now B".
    pub(crate) fn conflicts_with(&self, earlier: &Self, also_free: &[&str]) -> Vec<String> {
        let conflict = |(key, now, earlier): (String, String, String)| {
            let is_free = FREE_ON_RESUME.contains(&key.as_str())
                || key.starts_with("servers.")
                || also_free.contains(&key.as_str());
            (!is_free).then(|| format!("{key} was {earlier} and is now {now}"))
        };
        let differences = self.apart_from(earlier).into_iter();
        differences.filter_map(conflict).collect()
    }

    /// Every setting, by its dotted key.
    pub(crate) fn by_key(&self) -> Map<String, Value> {
        let mut settings = Map::new();
        flatten("", json!(self), &mut settings);
        settings
    }
}

impl LoraSettings {
    fn check(&self) -> Checked {
        within("lora.rank", self.rank, 0..=1024)?;
        require(
            self.rank > 0 || *self == Self::default(),
            "lora.rank must be above 0 where another lora key is set",
        )?;
        above_zero("lora.alpha", self.alpha)?;
        above_zero("lora.top_layers", self.top_layers.map(|top| top as f64))?;
        require(
            self.layers.as_deref().is_none_or(is_set),
            "lora.layers must list one layer or more, once each",
        )?;
        require(
            is_set(&self.targets),
            "lora.targets must list one projection or more, once each",
        )
    }
}

fn flatten(key: &str, value: Value, settings: &mut Map<String, Value>) {
    let Value::Object(fields) = value else {
        settings.insert(key.trim_start_matches('.').to_owned(), value);
        return;
    };
    for (name, value) in fields {
        flatten(&format!("{key}.{name}"), value, settings);
    }
}
