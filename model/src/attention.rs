//! Attention over a token tree: each token sees a cached prefix, its ancestors and itself.

use tch::{Kind, Tensor};

use crate::{Placement, TokenTree};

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

/// The masks of one tree, built once and used by every layer.
pub(crate) struct TreeAttention {
    blocks: Vec<Block>,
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
    pub(crate) fn new(tree: &TokenTree, cached: usize, placement: Placement) -> Self {
        // `is_causal` aligns its mask to the first key, which is wrong after a cached prefix.
        let causal = if cached == 0 { tree.leading_chain() } else { 0 };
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
        Self { blocks }
    }

    /// `queries` and the result are `[heads, tokens, head_dim]`. `context` holds the cached prefix,
    /// then the tree.
    pub(crate) fn attend(&self, queries: &Tensor, context: &KeysValues) -> Tensor {
        let sizes: Vec<i64> = self.blocks.iter().map(|block| block.queries).collect();
        let outputs: Vec<Tensor> = queries
            .split_with_sizes(sizes, 1)
            .iter()
            .zip(&self.blocks)
            .map(|(queries, block)| block.attend(queries, context))
            .collect();
        Tensor::cat(&outputs, 1)
    }
}

impl Block {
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
