//! One pass, without a gradient, over trees that each continue a prefix of their own.

use tch::{Kind, Tensor};

use super::Decoder;
use crate::attention::{KeysValues, TreeAttention};
use crate::linear::Output;
use crate::{Prefix, TokenTree, Upload};

/// One part of a pass. Parts share the matrix products, and no token of one sees another's.
pub struct Continuation<'a> {
    /// A prefix, and how many of its first tokens come before the tree.
    pub after: Option<(&'a Prefix, usize)>,
    /// The new tokens.
    pub tree: &'a TokenTree,
    /// The nodes whose final states are needed. The last layer computes no others.
    pub wanted: Vec<usize>,
    /// Paths from a root, each to be kept as a prefix.
    pub keep: Vec<&'a [usize]>,
}

/// What a pass made of a [`Continuation`].
pub struct Continued {
    /// `[nodes, hidden]`: the final state of each wanted node, and zeros for the rest.
    pub hidden: Tensor,
    /// A prefix for each path that was to be kept.
    pub kept: Vec<Prefix>,
}

/// A continuation on its way through the layers.
struct Part<'a> {
    of: &'a Continuation<'a>,
    known: &'a [u32],
    attention: TreeAttention,
    /// The wanted nodes and the ends of kept paths, in order.
    outputs: Vec<usize>,
    /// For each kept path, its places among the keys, and its layers so far.
    kept: Vec<(Tensor, Vec<KeysValues>)>,
    /// On the device: `outputs`, every node, and where each node's descendants end.
    output_nodes: Tensor,
    nodes: Tensor,
    subtree_ends: Tensor,
}

impl Decoder {
    /// Computes one or more continuations together. Each must want a node or keep a path. Their
    /// layout goes to the device with whatever `upload` holds.
    pub fn continue_all(
        &self,
        continuations: &[Continuation],
        mut upload: Upload,
    ) -> Vec<Continued> {
        let _no_grad = tch::no_grad_guard();
        let part = |continuation| Part::new(continuation, self, &mut upload);
        let mut parts: Vec<Part> = continuations.iter().map(part).collect();
        let (mut tokens, mut positions, mut outputs) = (Vec::new(), Vec::new(), Vec::new());
        for part in &parts {
            let tree = part.of.tree;
            outputs.extend(part.outputs.iter().map(|node| tokens.len() + node));
            positions.extend(tree.depths.iter().map(|depth| part.known.len() + depth));
            tokens.extend(&tree.tokens);
        }
        let tokens = upload.token_ids(&tokens);
        let [positions, outputs] = [positions, outputs].map(|indices| upload.indices(indices));
        upload.send();

        let (rotation, mut hidden) = (self.rotation(&positions), self.embed(&tokens));
        for (index, layer) in self.layers.iter().enumerate() {
            let rows = (index + 1 == self.layers.len()).then_some(&outputs);
            hidden = layer.attention(rows, &hidden, &rotation, |queries, own| {
                let mut start = 0;
                let attended = parts.iter_mut().map(|part| {
                    let nodes = part.of.tree.len() as i64;
                    let of_part = |all: &Tensor| all.narrow(1, start, nodes);
                    let (queries, context) = (of_part(queries), part.see(index, own.map(of_part)));
                    start += nodes;
                    match rows {
                        Some(_) => part.attend_from_outputs(&queries, &context),
                        None => part.attention.attend(&queries, &context, &mut None),
                    }
                });
                joined(attended.collect())
            });
            hidden = layer.mlp(hidden, Output::Computed);
        }
        let sizes: Vec<i64> = parts.iter().map(|part| part.outputs.len() as i64).collect();
        let states = self.norm.forward(&hidden).split_with_sizes(sizes, 0);
        let finish = |(part, states): (Part, &Tensor)| part.finish(states);
        parts.into_iter().zip(&states).map(finish).collect()
    }
}

impl<'a> Part<'a> {
    fn new(of: &'a Continuation<'a>, decoder: &Decoder, upload: &mut Upload) -> Self {
        let known = (of.after).map_or(&[][..], |(prefix, count)| &prefix.tokens[..count]);
        let ends = of.keep.iter().filter_map(|path| path.last());
        let mut outputs: Vec<usize> = of.wanted.iter().chain(ends).copied().collect();
        outputs.sort_unstable();
        outputs.dedup();
        let places = |path: &&[usize]| {
            let own = path.iter().map(|node| known.len() + node);
            (upload.indices((0..known.len()).chain(own)), Vec::new())
        };
        Self {
            kept: of.keep.iter().map(places).collect(),
            attention: TreeAttention::new(of.tree, known.len(), &decoder.config, upload),
            output_nodes: upload.indices(outputs.iter().copied()),
            nodes: upload.indices(0..of.tree.len()),
            subtree_ends: upload.indices(of.tree.subtree_ends.iter().copied()),
            of,
            known,
            outputs,
        }
    }

    /// A layer's keys and values, the prefix's first. It copies out those that are to be kept.
    fn see(&mut self, layer: usize, own: KeysValues) -> KeysValues {
        let context = match self.of.after {
            Some((prefix, count)) if count > 0 => {
                let known = prefix.layers[layer].map(|all| all.narrow(1, 0, count as i64));
                known.followed_by(&own)
            }
            _ => own,
        };
        for (places, layers) in &mut self.kept {
            layers.push(context.map(|all| all.index_select(1, places)));
        }
        context
    }

    /// `queries` is `[heads, nodes, head_dim]`, and the result `[heads, outputs, head_dim]`. The
    /// outputs are few, so plain products do.
    fn attend_from_outputs(&self, queries: &Tensor, context: &KeysValues) -> Tensor {
        let query = self.output_nodes.unsqueeze(1);
        let is_hidden =
            (query.lt_tensor(&self.nodes)).logical_or(&query.ge_tensor(&self.subtree_ends));
        let is_hidden = is_hidden.constant_pad_nd([self.known.len() as i64, 0]);

        let (kv_heads, head_dim) = (context.keys.size()[0], context.keys.size()[2]);
        let context = context.map(|all| all.to_kind(Kind::Float));
        let asked = queries
            .index_select(1, &self.output_nodes)
            .to_kind(Kind::Float);
        // [kv_heads, group × outputs, keys]
        let scores = (asked.reshape([kv_heads, -1, head_dim]) * (head_dim as f64).powf(-0.5))
            .bmm(&context.keys.transpose(1, 2));
        let weights = (scores.unflatten(1, [-1, self.outputs.len() as i64]))
            .masked_fill(&is_hidden, f64::NEG_INFINITY)
            .softmax(-1, Kind::Float);
        let attended = weights.flatten(1, 2).bmm(&context.values);
        attended.view_as(&asked).to_kind(queries.kind())
    }

    /// `states` is `[outputs, hidden]`.
    fn finish(self, states: &Tensor) -> Continued {
        let tree = self.of.tree;
        let shape = [tree.len() as i64, states.size()[1]];
        let hidden = Tensor::zeros(shape, (states.kind(), states.device())).index_copy(
            0,
            &self.output_nodes,
            states,
        );
        let prefix = |(path, (_, layers)): (&&[usize], _)| {
            let own = path.iter().map(|&node| tree.tokens[node]);
            Prefix {
                layers,
                tokens: self.known.iter().copied().chain(own).collect(),
                // A view would keep every node's state alive.
                last_hidden: hidden.narrow(0, path[path.len() - 1] as i64, 1).copy(),
            }
        };
        let kept = self.of.keep.iter().zip(self.kept).map(prefix).collect();
        Continued { hidden, kept }
    }
}

fn joined(mut attended: Vec<Tensor>) -> Tensor {
    match attended.len() {
        1 => attended.remove(0),
        _ => Tensor::cat(&attended, 1),
    }
}
