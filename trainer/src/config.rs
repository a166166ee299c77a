//! The settings of a run. docs/training.md lists them.

mod built_in;
mod checks;
mod inherited;
mod layers;
mod load;
mod ranges;
mod recipe;
mod servers;

use guard_infer::parts::AnswerFormat;
use guardsmith_data::augment::Mix;
use guardsmith_data::prompt::PromptTemplate;
use guardsmith_model::{DeviceChoice, Lora, ModelConfig, Precision, Projection};
use serde::{Deserialize, Serialize};

pub use built_in::{built_in_config, built_in_names};
pub(crate) use recipe::{LossAverage, LrSchedule};
pub(crate) use servers::{ServerKind, ServerSettings};

use crate::order::Order;
use crate::reward::RewardWeights;
use crate::{Error, Result};

/// The version of the config, and of the run folder that holds it.
const VERSION: u64 = 1;

/// A checked training config.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    version: Option<u64>,
    /// Loading follows it, so a checked config has none.
    extends: Option<String>,
    #[serde(skip)]
    overrides: inherited::Overrides,
    pub(crate) seed: u64,
    pub(crate) device: DeviceChoice,
    pub(crate) model: ModelSettings,
    pub(crate) data: DataSettings,
    pub(crate) augment: Mix,
    pub(crate) prompt: PromptTemplate,
    pub(crate) answer: AnswerFormat,
    pub(crate) lora: LoraSettings,
    pub(crate) rollout: RolloutSettings,
    pub(crate) servers: ServerSettings,
    pub(crate) train: TrainSettings,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ModelSettings {
    pub(crate) id: String,
    pub(crate) revision: Option<String>,
    /// Where the model under a guard's adapter is, if not where that adapter says.
    pub(crate) base: Option<String>,
    pub(crate) precision: Precision,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct DataSettings {
    pub(crate) train: String,
    pub(crate) validation: String,
    pub(crate) skip_too_long: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct LoraSettings {
    /// 0 trains every weight.
    pub(crate) rank: usize,
    alpha: Option<f64>,
    top_layers: Option<usize>,
    layers: Option<Vec<usize>>,
    targets: Vec<Projection>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct RolloutSettings {
    pub(crate) per_prompt: usize,
    pub(crate) temperature: f64,
    pub(crate) batch_prompts: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct TrainSettings {
    /// The supervised ones included.
    pub(crate) max_steps: usize,
    /// [`Self::count_steps`] turns this and `sft_epochs` into steps.
    pub(crate) epochs: Option<f64>,
    pub(crate) sft_steps: usize,
    pub(crate) sft_epochs: Option<f64>,
    pub(crate) sft_learning_rate: Option<f64>,
    pub(crate) max_minutes: Option<f64>,
    pub(crate) order: Order,
    pub(crate) prompts_per_step: usize,
    pub(crate) prompts_per_update: Option<usize>,
    /// The batches that a GRPO step reads, to train on the hardest one that they hold.
    pub(crate) mined_batches: usize,
    pub(crate) micro_batch_tokens: usize,
    pub(crate) activation_checkpointing: bool,
    pub(crate) learning_rate: f64,
    pub(crate) warmup_steps: usize,
    pub(crate) decay_steps: usize,
    pub(crate) lr_schedule: Option<LrSchedule>,
    pub(crate) min_lr_ratio: f64,
    pub(crate) weight_decay: f64,
    pub(crate) max_grad_norm: f64,
    pub(crate) reward_weights: RewardWeights,
    pub(crate) scale_rewards: bool,
    pub(crate) exact_gradient: bool,
    pub(crate) balance_classes: bool,
    pub(crate) skip_tied_groups: bool,
    pub(crate) loss_average: LossAverage,
    pub(crate) clip_ratio_low: f64,
    pub(crate) clip_ratio_high: f64,
    pub(crate) dual_clip: f64,
    pub(crate) importance_cap: f64,
    pub(crate) kl_weight: f64,
    pub(crate) checkpoint_every: usize,
    pub(crate) keep_checkpoints: usize,
    pub(crate) validate_every: usize,
    pub(crate) validation_sample: usize,
    pub(crate) timeout_minutes: f64,
}

impl Default for LoraSettings {
    fn default() -> Self {
        Self {
            rank: 0,
            alpha: None,
            top_layers: None,
            layers: None,
            targets: Projection::ALL.into(),
        }
    }
}

impl Default for RolloutSettings {
    fn default() -> Self {
        Self {
            per_prompt: 16,
            temperature: 1.0,
            batch_prompts: 8,
        }
    }
}

impl Default for TrainSettings {
    fn default() -> Self {
        Self {
            max_steps: 100,
            epochs: None,
            sft_steps: 0,
            sft_epochs: None,
            sft_learning_rate: None,
            max_minutes: None,
            order: Order::Shuffled,
            prompts_per_step: 8,
            prompts_per_update: None,
            mined_batches: 1,
            micro_batch_tokens: 4096,
            activation_checkpointing: false,
            learning_rate: 1e-6,
            warmup_steps: 0,
            decay_steps: 0,
            lr_schedule: None,
            min_lr_ratio: 0.1,
            weight_decay: 0.01,
            max_grad_norm: 1.0,
            reward_weights: RewardWeights::default(),
            scale_rewards: true,
            exact_gradient: false,
            balance_classes: false,
            skip_tied_groups: false,
            loss_average: LossAverage::Token,
            clip_ratio_low: 0.2,
            clip_ratio_high: 0.2,
            dual_clip: 3.0,
            importance_cap: 2.0,
            kl_weight: 0.001,
            checkpoint_every: 50,
            keep_checkpoints: 2,
            validate_every: 50,
            validation_sample: 128,
            timeout_minutes: 30.0,
        }
    }
}

impl LoraSettings {
    /// The adapters for this model; none for full fine-tuning.
    pub(crate) fn resolve(&self, model: &ModelConfig) -> Result<Option<Lora>> {
        if self.rank == 0 {
            return Ok(None);
        }
        let count = model.layers();
        let layers = match (&self.layers, self.top_layers.unwrap_or(count)) {
            (Some(layers), _) if layers.iter().all(|&layer| layer < count) => layers.clone(),
            (Some(_), _) => {
                return Err(Error::input(format!(
                    "lora.layers: this model's layers are 0 to {}",
                    count - 1
                )));
            }
            (None, top) if top <= count => (count - top..count).collect(),
            (None, _) => {
                return Err(Error::input(format!(
                    "lora.top_layers: this model has {count} layers; ask for no more"
                )));
            }
        };
        let alpha = self.alpha.unwrap_or(2.0 * self.rank as f64);
        Ok(Some(Lora {
            rank: self.rank,
            alpha,
            layers,
            targets: self.targets.clone(),
        }))
    }
}
