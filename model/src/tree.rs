//! Token sequences merged wherever they begin alike.

use std::ops::Range;

/// A prefix tree of token sequences, laid out depth first.
///
/// A token's state depends only on the tokens before it, so one node serves every sequence that
/// passes through it. That one fact shares the instructions among prompts, a prompt among its
/// rollouts, and the whole of a rollout among its duplicates.
#[derive(Debug)]
pub struct TokenTree {
    pub(crate) tokens: Vec<u32>,
    /// Each node's position within its sequences.
    pub(crate) depths: Vec<usize>,
    /// A node's descendants are the nodes after it and before this index.
    pub(crate) subtree_ends: Vec<usize>,
    parents: Vec<Option<usize>>,
    /// For each sequence, its nodes.
    paths: Vec<Vec<usize>>,
}

impl TokenTree {
    /// Merges `sequences`.
    pub fn new<S: AsRef<[u32]>>(sequences: &[S]) -> Self {
        // In sorted order a sequence shares the most with the one just before it.
        let mut order: Vec<usize> = (0..sequences.len()).collect();
        order.sort_by_key(|&index| sequences[index].as_ref());

        let (mut tokens, mut depths, mut parents) = (Vec::new(), Vec::new(), Vec::new());
        let mut paths = vec![Vec::new(); sequences.len()];
        let mut path: Vec<usize> = Vec::new();
        for index in order {
            let sequence = sequences[index].as_ref();
            let shared = path
                .iter()
                .zip(sequence)
                .take_while(|&(&node, &token)| tokens[node] == token)
                .count();
            path.truncate(shared);
            for &token in &sequence[shared..] {
                parents.push(path.last().copied());
                depths.push(path.len());
                path.push(tokens.len());
                tokens.push(token);
            }
            paths[index] = path.clone();
        }

        let mut subtree_ends: Vec<usize> = (1..=tokens.len()).collect();
        for node in (0..tokens.len()).rev() {
            if let Some(parent) = parents[node] {
                subtree_ends[parent] = subtree_ends[parent].max(subtree_ends[node]);
            }
        }
        Self {
            tokens,
            depths,
            subtree_ends,
            parents,
            paths,
        }
    }

    /// The number of tokens that a forward pass computes.
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Whether no sequence has a token.
    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// For each token of a sequence, its row in a forward pass's output.
    pub fn path(&self, sequence: usize) -> &[usize] {
        &self.paths[sequence]
    }

    /// The nodes that lead to `node`, root first.
    pub(crate) fn ancestors(&self, node: usize) -> Vec<usize> {
        let mut ancestors: Vec<usize> =
            std::iter::successors(self.parents[node], |&node| self.parents[node]).collect();
        ancestors.reverse();
        ancestors
    }

    /// The runs of nodes in which each follows the one before, in order.
    pub(crate) fn chains(&self) -> Vec<Range<usize>> {
        let mut chains: Vec<Range<usize>> = Vec::new();
        for (node, &parent) in self.parents.iter().enumerate() {
            match chains.last_mut() {
                Some(chain) if parent == Some(node - 1) => chain.end += 1,
                _ => chains.push(node..node + 1),
            }
        }
        chains
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn each_distinct_prefix_is_one_node_that_sees_exactly_its_ancestors() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        for _ in 0..200 {
            let sequences: Vec<Vec<u32>> = (0..random.random_range(1..8))
                .map(|_| {
                    (0..random.random_range(0..7))
                        .map(|_| random.random_range(0..2))
                        .collect()
                })
                .collect();
            let tree = TokenTree::new(&sequences);
            let prefixes: HashSet<&[u32]> = sequences
                .iter()
                .flat_map(|tokens| (1..=tokens.len()).map(|end| &tokens[..end]))
                .collect();
            assert_eq!(tree.len(), prefixes.len());

            for (index, sequence) in sequences.iter().enumerate() {
                let path = tree.path(index);
                assert_eq!(
                    &path
                        .iter()
                        .map(|&node| tree.tokens[node])
                        .collect::<Vec<_>>(),
                    sequence
                );
                for (depth, &node) in path.iter().enumerate() {
                    let visible: Vec<usize> = (0..node)
                        .filter(|&key| node < tree.subtree_ends[key])
                        .collect();
                    assert_eq!((tree.depths[node], &visible[..]), (depth, &path[..depth]));
                    assert_eq!(tree.ancestors(node), visible);
                }
            }
        }
    }
}
