//! One answer, and the decisions that made it.

use std::sync::Arc;

use guardsmith_model::Decoder;
use tch::{Kind, Tensor};

/// A token that the model chose. Only these carry a loss: forced tokens have no decision.
#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    /// How many of the answer's tokens came before it.
    pub after: usize,
    /// The chosen token.
    pub token: u32,
    /// The legal tokens, or none if the whole vocabulary was.
    pub choices: Option<Arc<[u32]>>,
    /// Its log-probability among the legal tokens, at the sampling temperature.
    pub log_prob: f32,
}

impl Decision {
    /// The token's place among the legal ones.
    pub(crate) fn column(&self) -> usize {
        match &self.choices {
            Some(choices) => choices
                .iter()
                .take_while(|&&choice| choice != self.token)
                .count(),
            None => self.token as usize,
        }
    }
}

/// One answer to a prompt.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rollout {
    /// The tokens after the prompt, forced or chosen. A stop token is a decision, but isn't here.
    pub tokens: Vec<u32>,
    /// What the model chose, in order.
    pub decisions: Vec<Decision>,
    /// Whether free text ran to its limit without a stop token.
    pub hit_limit: bool,
    /// Each decision's entropy in nats. Only greedy decoding fills it: training takes its own.
    pub entropies: Vec<f32>,
}

impl Rollout {
    /// For each choice slot, the index of the token chosen.
    pub fn choices(&self) -> Vec<usize> {
        self.decisions
            .iter()
            .filter(|decision| decision.choices.is_some())
            .map(Decision::column)
            .collect()
    }

    /// The tokens of free text, with the one that stopped it.
    pub fn free_tokens(&self) -> Vec<u32> {
        self.decisions
            .iter()
            .filter(|decision| decision.choices.is_none())
            .map(|decision| decision.token)
            .collect()
    }

    /// The tokens that some decision follows: all that a model must read to make them again.
    pub fn context(&self) -> &[u32] {
        &self.tokens[..self.decisions.last().map_or(0, |decision| decision.after)]
    }
}

/// Log-probabilities of the next token, `[rows, legal tokens]`.
pub(crate) fn next_log_probs(
    decoder: &Decoder,
    hidden: &Tensor,
    choices: Option<&Tensor>,
    temperature: f64,
) -> Tensor {
    let logits = decoder.logits(hidden, choices);
    let logits = if temperature == 1.0 {
        logits
    } else {
        logits / temperature
    };
    logits.log_softmax(-1, Kind::Float)
}

/// A tensor's values on the host.
pub(crate) fn to_host<T: tch::kind::Element + Default + Copy>(tensor: &Tensor) -> Vec<T> {
    let mut values = vec![T::default(); tensor.numel()];
    tensor
        .to_kind(T::KIND)
        .copy_data(&mut values, tensor.numel());
    values
}
