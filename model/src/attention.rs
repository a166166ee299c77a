//! Attention over a token tree: each token sees a cached prefix, its ancestors and itself.

use std::ops::Range;

use tch::{Kind, Tensor};

use crate::flash::{self, Attended, Spans};
use crate::native::gradient::differentiable;
use crate::{ModelConfig, Placement, TokenTree, Upload};

/// Queries to a block. A block reads every key of its own, seen or not, so small blocks waste less
/// work, and large ones launch fewer kernels.
const CPU_BLOCK: usize = 192;
const GPU_BLOCK: usize = 1024;

/// One layer's keys and values, each `[kv_heads, tokens, head_dim]`.
pub(crate) struct KeysValues {
    pub(crate) keys: Tensor,
    pub(crate) values: Tensor,
}

impl KeysValues {
    pub(crate) fn map(&self, change: impl Fn(&Tensor) -> Tensor) -> Self {
        Self {
            keys: change(&self.keys),
            values: change(&self.values),
        }
    }

    pub(crate) fn followed_by(&self, next: &Self) -> Self {
        Self {
            keys: Tensor::cat(&[&self.keys, &next.keys], 1),
            values: Tensor::cat(&[&self.values, &next.values], 1),
        }
    }
}

/// What each node of one tree sees, worked out once and used by every layer.
pub(crate) struct TreeAttention(Layout);

enum Layout {
    Masked(Vec<Block>),
    Chains(Chains),
}

/// Flash attention takes no mask. It gets each chain of the tree as a sequence of its own, after a
/// copy of its ancestors' keys, which costs little beside the products.
struct Chains {
    queries: Spans,
    keys: Spans,
    /// Where each of the sequences' keys is in the context. None if they are the context itself.
    sources: Option<Tensor>,
}

/// A run of queries and the only keys that any of them can see.
struct Block {
    queries: i64,
    keys: Keys,
    /// Additive, `[queries, keys]`. None for the plain causal mask, which has faster kernels.
    mask: Option<Tensor>,
}

enum Keys {
    /// A view, which costs no copy.
    First(i64),
    At(Tensor),
}

impl TreeAttention {
    pub(crate) fn new(
        tree: &TokenTree,
        cached: usize,
        config: &ModelConfig,
        upload: &mut Upload,
    ) -> Self {
        let placement = upload.placement();
        Self(match flash::is_available(config, placement) {
            true => Layout::Chains(Chains::new(tree, cached, upload)),
            false => Layout::Masked(Block::covering(tree, cached, placement)),
        })
    }

    /// `queries` and the result are `[heads, tokens, head_dim]`. `context` holds the cached prefix,
    /// then the tree. Flash attention leaves its result in `kept`, or takes the one that is there.
    pub(crate) fn attend(
        &self,
        queries: &Tensor,
        context: &KeysValues,
        kept: &mut Option<Attended>,
    ) -> Tensor {
        let blocks = match &self.0 {
            Layout::Chains(chains) => return chains.attend(queries, context, kept),
            Layout::Masked(blocks) => blocks,
        };
        let sizes: Vec<i64> = blocks.iter().map(|block| block.queries).collect();
        // Joined by token, as the output projection reads them.
        let outputs: Vec<Tensor> = queries
            .split_with_sizes(sizes, 1)
            .iter()
            .zip(blocks)
            .map(|(queries, block)| block.attend(queries, context).transpose(0, 1))
            .collect();
        Tensor::cat(&outputs, 0).transpose(0, 1)
    }
}

impl Chains {
    fn new(tree: &TokenTree, cached: usize, upload: &mut Upload) -> Self {
        let chains = tree.chains();
        let seen = |chain: &Range<usize>| -> Vec<usize> {
            let nodes = tree.ancestors(chain.start).into_iter().chain(chain.clone());
            (0..cached).chain(nodes.map(|node| cached + node)).collect()
        };
        let seen: Vec<Vec<usize>> = chains.iter().map(seen).collect();
        let sources = seen.concat();
        Self {
            queries: Spans::new(chains.iter().map(Range::len), upload),
            keys: Spans::new(seen.iter().map(Vec::len), upload),
            sources: (sources.len() > cached + tree.len()).then(|| upload.indices(sources)),
        }
    }

    fn shallow_clone(&self) -> Self {
        Self {
            queries: self.queries.shallow_clone(),
            keys: self.keys.shallow_clone(),
            sources: self.sources.as_ref().map(Tensor::shallow_clone),
        }
    }

    fn attend(
        &self,
        queries: &Tensor,
        context: &KeysValues,
        kept: &mut Option<Attended>,
    ) -> Tensor {
        let (queries, context) = (
            queries.transpose(0, 1),
            context.map(|all| all.transpose(0, 1)),
        );
        let inputs = [&queries, &context.keys, &context.values].map(Some);
        let [output] = differentiable(inputs, |_| {
            let attended = kept.get_or_insert_with(|| {
                flash::causal(
                    (&queries, &self.queries),
                    (&self.seen(&context), &self.keys),
                )
            });
            let output = attended.values.shallow_clone();
            let (chains, attended) = (self.shallow_clone(), attended.shallow_clone());
            let (queries, context) = (queries.shallow_clone(), context.map(Tensor::shallow_clone));
            let backward = move |[gradient]: [Tensor; 1]| {
                chains
                    .backward(&gradient, &queries, &context, &attended)
                    .map(Some)
            };
            ([output], backward)
        });
        output.transpose(0, 1)
    }

    /// The keys and values of every chain. They are copied again for the backward pass.
    fn seen(&self, context: &KeysValues) -> KeysValues {
        context.map(|all| match &self.sources {
            Some(sources) => all.index_select(0, sources),
            None => all.shallow_clone(),
        })
    }

    fn backward(
        &self,
        gradient: &Tensor,
        queries: &Tensor,
        context: &KeysValues,
        attended: &Attended,
    ) -> [Tensor; 3] {
        let [of_queries, of_keys, of_values] = flash::causal_backward(
            gradient,
            (queries, &self.queries),
            (&self.seen(context), &self.keys),
            attended,
        );
        // In f32, as a prompt's key has a gradient from every chain.
        let summed = |copies: Tensor| match &self.sources {
            Some(sources) => Tensor::zeros(context.keys.size(), (Kind::Float, copies.device()))
                .index_add_(0, sources, &copies.to_kind(Kind::Float))
                .to_kind(copies.kind()),
            None => copies,
        };
        [of_queries, summed(of_keys), summed(of_values)]
    }
}

impl Block {
    fn covering(tree: &TokenTree, cached: usize, placement: Placement) -> Vec<Self> {
        // `is_causal` aligns its mask to the first key, which is wrong after a cached prefix.
        let leading = tree.chains().first().map_or(0, |chain| chain.end);
        let causal = if cached == 0 { leading } else { 0 };
        let mut blocks = Vec::new();
        if causal > 0 {
            blocks.push(Block {
                queries: causal as i64,
                keys: Keys::First(causal as i64),
                mask: None,
            });
        }
        let block_size = if placement.device.is_cuda() {
            GPU_BLOCK
        } else {
            CPU_BLOCK
        };
        for start in (causal..tree.len()).step_by(block_size) {
            let end = tree.len().min(start + block_size);
            // In depth-first order, an ancestor from before the block is an ancestor of its first node.
            let nodes: Vec<usize> = tree
                .ancestors(start)
                .into_iter()
                .chain(start..end)
                .collect();
            let query = placement.indices(start..end).unsqueeze(1);
            let key = placement.indices(nodes.iter().copied());
            let key_end = placement.indices(nodes.iter().map(|&node| tree.subtree_ends[node]));
            let hidden = query.lt_tensor(&key).logical_or(&query.ge_tensor(&key_end));
            let mask = hidden
                .to_kind(placement.kind)
                .masked_fill(&hidden, f64::NEG_INFINITY);
            let keys = if nodes.len() == end {
                Keys::First((cached + end) as i64)
            } else {
                Keys::At(
                    placement.indices((0..cached).chain(nodes.iter().map(|node| cached + node))),
                )
            };
            blocks.push(Block {
                queries: (end - start) as i64,
                keys,
                mask: Some(mask.constant_pad_nd([cached as i64, 0])),
            });
        }
        blocks
    }

    fn attend(&self, queries: &Tensor, context: &KeysValues) -> Tensor {
        let mut seen = context.map(|all| match &self.keys {
            Keys::First(count) => all.narrow(1, 0, *count),
            Keys::At(indices) => all.index_select(1, indices),
        });
        // Of CUDA's fused kernels, only the one for bf16 without a mask takes grouped heads.
        if queries.device().is_cuda() && (self.mask.is_some() || queries.kind() == Kind::Float) {
            let group = queries.size()[0] / seen.keys.size()[0];
            seen = seen.map(|heads| heads.repeat_interleave_self_int(group, 0, None));
        }
        let (queries, seen) = (queries.unsqueeze(0), seen.map(|heads| heads.unsqueeze(0)));
        let (mask, is_causal) = (self.mask.as_ref(), self.mask.is_none());
        Tensor::scaled_dot_product_attention(
            &queries,
            &seen.keys,
            &seen.values,
            mask,
            0.0,
            is_causal,
            None,
            true,
        )
        .squeeze_dim(0)
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn chains_attend_as_masks_do_and_have_the_same_gradients() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(2);
        for cached in [0, 0, 0, 3, 3].repeat(10) {
            let sequences: Vec<Vec<u32>> = (0..random.random_range(1..6))
                .map(|_| {
                    (0..random.random_range(1..7))
                        .map(|_| random.random_range(0..2))
                        .collect()
                })
                .collect();
            let tree = TokenTree::new(&sequences);
            let mut filled = |heads: usize, tokens: usize| {
                let values: Vec<f32> = (0..heads * tokens * 8)
                    .map(|_| random.random_range(-2.0..2.0))
                    .collect();
                Tensor::from_slice(&values)
                    .view([heads as i64, -1, 8])
                    .set_requires_grad(true)
            };
            let queries = filled(4, tree.len());
            let context = KeysValues {
                keys: filled(2, cached + tree.len()),
                values: filled(2, cached + tree.len()),
            };
            let [chained, masked] = [
                Layout::Chains(Chains::new(&tree, cached, &mut Upload::to(Placement::CPU))),
                Layout::Masked(Block::covering(&tree, cached, Placement::CPU)),
            ]
            .map(|layout| {
                let output = TreeAttention(layout).attend(&queries, &context, &mut None);
                let inputs = [&queries, &context.keys, &context.values];
                let mut results = Tensor::run_backward(&[output.square()], &inputs, false, false);
                results.push(output);
                results
            });
            for (chained, masked) in chained.iter().zip(&masked) {
                assert!(chained.allclose(masked, 1e-4, 1e-4, false), "{sequences:?}");
            }
        }
    }
}
