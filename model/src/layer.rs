//! One decoder layer. Field names are the checkpoint's, but for the two that are stacked.

use tch::Tensor;

use crate::attention::KeysValues;
use crate::linear::{Adapters, Linear, Output, Plain};
use crate::native::kernels;
use crate::rope::Rotation;
use crate::stacks::{self, Stack};
use crate::{Lora, ModelConfig, NamedTensors, lora};

pub(crate) struct RmsNorm {
    weight: Tensor,
    epsilon: f64,
}

impl RmsNorm {
    pub(crate) fn new(weights: &NamedTensors, name: &str, config: &ModelConfig) -> Self {
        Self {
            weight: weights[&format!("{name}.weight")].shallow_clone(),
            epsilon: config.rms_norm_eps,
        }
    }

    pub(crate) fn forward(&self, input: &Tensor) -> Tensor {
        kernels::rms_norm(input, &self.weight, self.epsilon)
            .unwrap_or_else(|| input.rms_norm(self.weight.size(), Some(&self.weight), self.epsilon))
    }
}

pub(crate) struct Layer {
    input_layernorm: RmsNorm,
    qkv_proj: Linear,
    o_proj: Linear,
    qk_norms: Option<[RmsNorm; 2]>,
    post_attention_layernorm: RmsNorm,
    gate_up_proj: Linear,
    down_proj: Linear,
    /// Of queries, keys and values.
    heads: [i64; 3],
    head_dim: i64,
}

impl Layer {
    /// `weights` are stacked.
    pub(crate) fn new(
        weights: &NamedTensors,
        index: usize,
        config: &ModelConfig,
        lora: Option<&Lora>,
    ) -> Self {
        let path = |name: &str| format!("model.layers.{index}.{name}");
        let optional = |name: &str| weights.get(name).map(Tensor::shallow_clone);
        let linear = |Stack(name, parts)| {
            let adapters = |lora: &Lora| {
                let (down, up) = lora::adapter_names(&path(name));
                Some(Adapters {
                    down: optional(&down)?,
                    up: optional(&up)?,
                    columns: lora.columns(parts, config).collect(),
                    scale: lora.scale(),
                })
            };
            Linear::Plain(Plain {
                weight: weights[&format!("{}.weight", path(name))].shallow_clone(),
                bias: optional(&format!("{}.bias", path(name))),
                adapters: lora.and_then(adapters),
            })
        };
        let norm = |name: &str| RmsNorm::new(weights, &path(name), config);
        Self {
            input_layernorm: norm("input_layernorm"),
            qkv_proj: linear(stacks::QKV),
            o_proj: linear(stacks::OUTPUT),
            qk_norms: (config.qk_norm).then(|| ["self_attn.q_norm", "self_attn.k_norm"].map(norm)),
            post_attention_layernorm: norm("post_attention_layernorm"),
            gate_up_proj: linear(stacks::GATE_UP),
            down_proj: linear(stacks::DOWN),
            heads: [config.heads, config.kv_heads, config.kv_heads],
            head_dim: config.head_dim,
        }
    }

    /// Rounds each weight that can be rounded.
    pub(crate) fn round_to_int8(&mut self) {
        [
            &mut self.qkv_proj,
            &mut self.o_proj,
            &mut self.gate_up_proj,
            &mut self.down_proj,
        ]
        .into_iter()
        .for_each(Linear::round_to_int8);
    }

    /// `hidden` is `[tokens, hidden]`. `attend` decides what each token sees: it takes queries,
    /// `[heads, tokens, head_dim]`, with the same tokens' keys and values, and returns that shape.
    pub(crate) fn forward(
        &self,
        hidden: &Tensor,
        rotation: &Rotation,
        attend: impl FnOnce(&Tensor, KeysValues) -> Tensor,
    ) -> Tensor {
        self.mlp(
            self.attention(None, hidden, rotation, attend),
            Output::Computed,
        )
    }

    /// The first half of [`Self::forward`]. Given `rows`, `attend` returns just those tokens, and
    /// so does this.
    pub(crate) fn attention(
        &self,
        rows: Option<&Tensor>,
        hidden: &Tensor,
        rotation: &Rotation,
        attend: impl FnOnce(&Tensor, KeysValues) -> Tensor,
    ) -> Tensor {
        let [queries, keys, values] = self
            .heads(hidden, rotation)
            .map(|heads| heads.transpose(0, 1));
        let attended = attend(&queries, KeysValues { keys, values });
        let hidden = rows.map_or(hidden.shallow_clone(), |rows| hidden.index_select(0, rows));
        self.o_proj
            .forward(&attended.transpose(0, 1).flatten(1, 2), Some(&hidden))
    }

    /// Queries, keys and values, each `[tokens, heads, head_dim]`.
    fn heads(&self, hidden: &Tensor, rotation: &Rotation) -> [Tensor; 3] {
        let input = self.input_layernorm.forward(hidden);
        let mut heads = self
            .qkv_proj
            .forward(&input, None)
            .unflatten(1, [-1, self.head_dim]);
        if let Some([q_norm, k_norm]) = &self.qk_norms {
            let parts = heads.split_with_sizes(self.heads, 1);
            heads = Tensor::cat(
                &[
                    &q_norm.forward(&parts[0]),
                    &k_norm.forward(&parts[1]),
                    &parts[2],
                ],
                1,
            );
        }
        rotation.split(&heads, self.heads)
    }

    /// The second half. It may overwrite `hidden`.
    pub(crate) fn mlp(&self, hidden: Tensor, wanted: Output) -> Tensor {
        let input = self.post_attention_layernorm.forward(&hidden);
        let gate_up = self.gate_up_proj.forward(&input, None);
        self.down_proj.add_gated(hidden, &gate_up, wanted)
    }
}
