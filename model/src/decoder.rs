//! The decoder: embedding, layers, norm and output head.

mod continuation;

use std::ops::Range;

use tch::{Kind, Tensor};

use crate::attention::TreeAttention;
use crate::flash::Attended;
use crate::layer::{Layer, RmsNorm};
use crate::linear::{Linear, Output, Plain};
use crate::rope::Rotation;
use crate::stacks::Stacked;
use crate::weights::{self, Change, EMBEDDING, FINAL_NORM, HEAD};
use crate::{
    Branches, Error, Lora, ModelConfig, ModelFolder, NamedTensors, Placement, Precision, Prefix,
    Result, TokenTree, Upload,
};
pub use continuation::{Continuation, Continued};

/// A causal language model.
///
/// Its methods take token ids below [`ModelConfig::vocab_size`], and at least one of them.
pub struct Decoder {
    config: ModelConfig,
    placement: Placement,
    pub(crate) weights: Stacked,
    lora: Option<Lora>,
    /// RoPE's.
    frequencies: Tensor,
    pub(crate) layers: Vec<Layer>,
    pub(crate) norm: RmsNorm,
    head: Linear,
}

/// A forward pass stopped below the first trained weight. A policy and its reference agree up to
/// there, so both [`Decoder::finish`] the same trunk.
pub struct Trunk<'a> {
    tokens: Tensor,
    rotation: Rotation,
    attention: TreeAttention,
    prefix: Option<&'a Prefix>,
    /// The next layer and its input. None if the embedding itself is trained.
    frozen: Option<(usize, Tensor)>,
}

impl Decoder {
    /// Loads a model with every weight frozen, and any adapter merged in.
    pub fn load(folder: &ModelFolder, placement: Placement) -> Result<Self> {
        let adapter = match folder.is_adapter() {
            true => folder.adapter(placement)?,
            false => None,
        };
        let change = adapter.as_ref().map_or(Change::None, Change::Merge);
        let weights = weights::load(folder, placement, change)?;
        Ok(Self::assemble(
            folder.config().clone(),
            placement,
            weights,
            None,
        ))
    }

    /// Loads a model that is only to be run. In bf16 its adapter stays apart, or is taken out of
    /// the merged weights again: rounding those would lose most of what a small learning rate taught.
    pub fn load_for_serving(folder: &ModelFolder, placement: Placement) -> Result<Self> {
        let adapter = match placement.kind {
            Kind::BFloat16 => folder.adapter(placement)?,
            _ => None,
        };
        let Some(adapter) = adapter else {
            return Self::load(folder, placement);
        };
        let change = match folder.is_adapter() {
            true => Change::None,
            false => Change::Unmerge(&adapter),
        };
        let base = weights::load(folder, placement, change)?;
        let weights =
            base.with(Stacked::from(adapter.weights).map(|one| one.to_kind(placement.kind)));
        Ok(Self::assemble(
            folder.config().clone(),
            placement,
            weights,
            Some(adapter.lora),
        ))
    }

    /// A model with random weights, for measuring speed and memory.
    pub fn random(config: ModelConfig, placement: Placement) -> Self {
        let weights = weights::random(&config, placement);
        Self::assemble(config, placement, weights, None)
    }

    fn assemble(
        config: ModelConfig,
        placement: Placement,
        weights: Stacked,
        lora: Option<Lora>,
    ) -> Self {
        let layer = |index| Layer::new(&weights.tensors, index, &config, lora.as_ref());
        Self {
            frequencies: config.rope.frequencies(config.head_dim, placement.device),
            layers: (0..config.layers).map(layer).collect(),
            norm: RmsNorm::new(&weights.tensors, FINAL_NORM, &config),
            head: Linear::Plain(Plain {
                weight: weights.tensors[head_name(&config)].shallow_clone(),
                bias: None,
                adapters: None,
            }),
            config,
            placement,
            weights,
            lora,
        }
    }

    /// Ends the loading of a model placed by [`Placement::for_serving`]. Only int8 changes it, and
    /// it can then only be run: a call that needs its weights, such as [`Self::trainable`], panics.
    pub fn rounded_to(mut self, precision: Precision) -> Result<Self> {
        if precision != Precision::Int8 {
            return Ok(self);
        }
        self.head.round_to_int8();
        if !self.is_int8() {
            return Err(Error::Input("int8 needs a CPU with AVX2, and a hidden size that is a multiple of 8; use the precision f32".into()));
        }
        (self.weights.tensors).retain(|name, _| name == EMBEDDING || name == HEAD);
        self.layers.iter_mut().for_each(Layer::round_to_int8);
        Ok(self)
    }

    /// A trainable model that starts equal to this one. With `lora` it shares these weights and
    /// trains adapters; without, it trains a copy of them all.
    pub fn trainable(&self, lora: Option<Lora>, seed: u64) -> Self {
        let trained = match &lora {
            Some(lora) => lora
                .initial_weights(&self.config, self.placement, seed)
                .into(),
            None => self.weights.map(|weight| weight.detach().copy()),
        };
        let weights =
            (self.detached_weights()).with(trained.map(|weight| weight.set_requires_grad(true)));
        Self::assemble(self.config.clone(), self.placement, weights, lora)
    }

    /// A frozen view of the same weights, which sees their later updates.
    pub fn view(&self) -> Self {
        Self::assemble(
            self.config.clone(),
            self.placement,
            self.detached_weights(),
            self.lora.clone(),
        )
    }

    fn is_int8(&self) -> bool {
        matches!(self.head, Linear::Int8(..))
    }

    fn detached_weights(&self) -> Stacked {
        assert!(!self.is_int8(), "an int8 model can only be run");
        self.weights.map(Tensor::detach)
    }

    /// Views of the weights that take gradients, to read or to overwrite.
    pub fn trained_weights(&self) -> NamedTensors {
        self.weights.apart(self.weights.trained())
    }

    /// The weights of a plain model that computes the same, with any adapters merged in.
    pub fn merged_weights(&self) -> NamedTensors {
        let mut weights = self.weights.apart(&self.detached_weights().tensors);
        if let Some(lora) = &self.lora {
            lora.merge(&mut weights);
        }
        weights
    }

    /// The architecture.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// Where the weights are.
    pub fn placement(&self) -> Placement {
        self.placement
    }

    /// The name of its number format.
    pub fn format(&self) -> String {
        match self.is_int8() {
            true => "Int8".into(),
            false => format!("{:?}", self.placement.kind),
        }
    }

    /// The final state of each node, `[nodes, hidden]`. Every sequence continues `prefix`, if given.
    pub fn forward(&self, tree: &TokenTree, prefix: Option<&Prefix>) -> Tensor {
        self.finish(&self.trunk(tree, prefix))
    }

    /// The first part of [`Self::forward`].
    pub fn trunk<'a>(&self, tree: &TokenTree, prefix: Option<&'a Prefix>) -> Trunk<'a> {
        let cached = prefix.map_or(0, |prefix| prefix.tokens.len());
        let (tokens, positions, attention) = self.placement.upload(|upload| {
            (
                upload.token_ids(&tree.tokens),
                upload.indices(tree.depths.iter().map(|depth| cached + depth)),
                TreeAttention::new(tree, cached, &self.config, upload),
            )
        });
        let mut trunk = Trunk {
            tokens,
            rotation: self.rotation(&positions),
            attention,
            prefix,
            frozen: None,
        };
        if let Some(&first_adapted) = self.lora.as_ref().and_then(|lora| lora.layers.iter().min()) {
            trunk.frozen = Some((
                first_adapted,
                self.run(0..first_adapted, self.embed(&trunk.tokens), &trunk),
            ));
        }
        trunk
    }

    /// The rest of [`Self::forward`].
    pub fn finish(&self, trunk: &Trunk) -> Tensor {
        let (first, hidden) = self.above(trunk);
        self.norm
            .forward(&self.run(first..self.layers.len(), hidden, trunk))
    }

    /// The first layer that a trunk leaves to do, and its input.
    pub(crate) fn above(&self, trunk: &Trunk) -> (usize, Tensor) {
        match &trunk.frozen {
            Some((first, hidden)) => (*first, hidden.shallow_clone()),
            None => (0, self.embed(&trunk.tokens)),
        }
    }

    fn run(&self, layers: Range<usize>, hidden: Tensor, trunk: &Trunk) -> Tensor {
        layers.fold(hidden, |hidden, index| {
            self.run_layer(index, &hidden, trunk, &mut None, Output::Computed)
        })
    }

    /// `attended` is where flash attention keeps its result for a second run of the layer.
    pub(crate) fn run_layer(
        &self,
        index: usize,
        hidden: &Tensor,
        trunk: &Trunk,
        attended: &mut Option<Attended>,
        wanted: Output,
    ) -> Tensor {
        let layer = &self.layers[index];
        let hidden = layer.attention(None, hidden, &trunk.rotation, |queries, own| {
            let context = match trunk.prefix {
                Some(prefix) => prefix.layers[index].followed_by(&own),
                None => own,
            };
            trunk.attention.attend(queries, &context, attended)
        });
        layer.mlp(hidden, wanted)
    }

    /// Computes a prompt and keeps its keys and values.
    pub fn prefill(&self, tokens: &[u32]) -> Prefix {
        let tree = TokenTree::new(&[tokens]);
        let whole = Continuation {
            after: None,
            tree: &tree,
            wanted: Vec::new(),
            keep: vec![tree.path(0)],
        };
        let mut parts = self.continue_all(&[whole], Upload::to(self.placement));
        parts.remove(0).kept.remove(0)
    }

    /// Appends a token to each branch and returns their states, `[rows, hidden]`.
    pub fn extend(&self, branches: &mut Branches, tokens: &[u32]) -> Tensor {
        let _no_grad = tch::no_grad_guard();
        let rotation = self.rotation(&self.placement.indices(branches.positions()));
        let mut hidden = self.embed(&self.placement.token_ids(tokens));
        for (index, layer) in self.layers.iter().enumerate() {
            hidden = layer.forward(&hidden, &rotation, |queries, new| {
                branches.attend(index, queries, &new)
            });
        }
        branches.length += 1;
        self.norm.forward(&hidden)
    }

    /// f32 logits of the next token for each row of `hidden`: over the token ids `choices`, or else
    /// over the whole vocabulary.
    pub fn logits(&self, hidden: &Tensor, choices: Option<&Tensor>) -> Tensor {
        let Some(choices) = choices else {
            return self.head.forward(hidden, None).to_kind(Kind::Float);
        };
        // A bf16 logit near 20 moves in steps of 0.125, too coarse for a cost; a few rows are cheap in f32.
        let rows = self.weights.tensors[head_name(&self.config)].index_select(0, choices);
        hidden
            .to_kind(Kind::Float)
            .mm(&rows.to_kind(Kind::Float).tr())
    }

    pub(crate) fn embed(&self, tokens: &Tensor) -> Tensor {
        Tensor::embedding(&self.weights.tensors[EMBEDDING], tokens, -1, false, false)
    }

    pub(crate) fn rotation(&self, positions: &Tensor) -> Rotation {
        (self.config.rope).at(positions, &self.frequencies, self.placement.kind)
    }
}

pub(crate) fn head_name(config: &ModelConfig) -> &'static str {
    if config.tied_embeddings {
        EMBEDDING
    } else {
        HEAD
    }
}
