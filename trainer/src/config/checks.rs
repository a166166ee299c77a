//! The ranges of settings, and which may change when a run resumes.

use serde_json::{Value, json};

use super::{Config, LoraSettings};

/// These leave the problem that is being learnt as it was. The model and the data may move to
/// another path: a checkpoint compares their contents.
const FREE_ON_RESUME: &[&str] = &[
    "device",
    "model.id",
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

impl Config {
    pub(super) fn check(&self) -> Result<(), String> {
        let Self {
            data,
            lora,
            rollout,
            train,
            ..
        } = self;
        let positive = |value: f64| value.is_finite() && value > 0.0;
        let not_negative = |value: f64| value.is_finite() && value >= 0.0;
        let updates = 1..=train.prompts_per_step;
        let rules = [
            (
                !self.model.id.is_empty(),
                "model.id must be a hub id or a model's folder",
            ),
            (
                !data.train.is_empty(),
                "data.train must be a file of steps, or starter:train",
            ),
            (
                !data.validation.is_empty(),
                "data.validation must be a file of steps, or starter:validation",
            ),
            (lora.rank <= 1024, "lora.rank must be 0 to 1024"),
            (
                lora.rank > 0 || *lora == LoraSettings::default(),
                "lora.rank must be above 0 where another lora key is set",
            ),
            (
                lora.alpha.is_none_or(positive),
                "lora.alpha must be above 0",
            ),
            (
                lora.top_layers != Some(0),
                "lora.top_layers must be above 0",
            ),
            (
                lora.layers.as_deref().is_none_or(is_set),
                "lora.layers must list one layer or more, once each",
            ),
            (
                is_set(&lora.targets),
                "lora.targets must list one projection or more, once each",
            ),
            (
                (2..=1024).contains(&rollout.per_prompt),
                "rollout.per_prompt must be 2 to 1024",
            ),
            (
                positive(rollout.temperature),
                "rollout.temperature must be above 0",
            ),
            (
                rollout.batch_prompts > 0,
                "rollout.batch_prompts must be above 0",
            ),
            (
                train.max_minutes.is_none_or(positive),
                "train.max_minutes must be above 0",
            ),
            (
                (1..=65_536).contains(&train.prompts_per_step),
                "train.prompts_per_step must be 1 to 65536",
            ),
            (
                train
                    .prompts_per_update
                    .is_none_or(|prompts| updates.contains(&prompts)),
                "train.prompts_per_update must be 1 to train.prompts_per_step",
            ),
            (
                train.micro_batch_tokens > 0,
                "train.micro_batch_tokens must be above 0",
            ),
            (
                positive(train.learning_rate),
                "train.learning_rate must be above 0",
            ),
            (
                not_negative(train.weight_decay),
                "train.weight_decay must be 0 or more",
            ),
            (
                positive(train.max_grad_norm),
                "train.max_grad_norm must be above 0",
            ),
            (
                not_negative(train.kl_weight),
                "train.kl_weight must be 0 or more",
            ),
            (
                train.keep_checkpoints > 0,
                "train.keep_checkpoints must be above 0",
            ),
            (
                (0.01..=10_000.0).contains(&train.timeout_minutes),
                "train.timeout_minutes must be 0.01 to 10000",
            ),
            (
                train.validation_sample > 0,
                "train.validation_sample must be above 0",
            ),
        ];
        let mut rules = rules.into_iter().chain(train.recipe_rules());
        if let Some((_, rule)) = rules.find(|(holds, _)| !holds) {
            return Err(rule.into());
        }
        self.servers.check()?;
        self.prompt.check().map_err(|error| error.to_string())?;
        self.answer.check().map_err(|error| error.to_string())
    }

    /// Each setting that differs from `earlier` and must not, as "key was A and is now B".
    pub(crate) fn conflicts_with(&self, earlier: &Self) -> Vec<String> {
        let (mut earlier, mut conflicts) = (earlier.clone(), Vec::new());
        // A run that was all SFT had no GRPO steps for its schedule to span.
        if earlier.train.lr_schedule.is_some() && earlier.train.decay_steps == 0 {
            earlier.train.decay_steps = self.train.decay_steps;
        }
        differences("", &json!(earlier), &json!(self), &mut conflicts);
        conflicts
    }
}

pub(super) fn is_set<T: PartialEq>(items: &[T]) -> bool {
    !items.is_empty()
        && items
            .iter()
            .enumerate()
            .all(|(index, item)| !items[..index].contains(item))
}

fn differences(key: &str, earlier: &Value, now: &Value, found: &mut Vec<String>) {
    if let Value::Object(fields) = now {
        let dropped = (earlier.as_object().into_iter().flatten())
            .filter(|(name, _)| !fields.contains_key(*name));
        for (name, _) in fields.iter().chain(dropped) {
            let key = format!("{key}.{name}");
            differences(
                key.trim_start_matches('.'),
                &earlier[name],
                &now[name],
                found,
            );
        }
    } else if earlier != now && !FREE_ON_RESUME.contains(&key) && !key.starts_with("servers.") {
        let [earlier, now] = [earlier, now].map(|value| match value {
            Value::Null => "unset".to_owned(),
            set => set.to_string(),
        });
        found.push(format!("{key} was {earlier} and is now {now}"));
    }
}
