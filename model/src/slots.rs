//! A key-value cache whose shapes never change, so that decoding needs nothing from the host. When
//! a group of answers is finished, another prompt takes its slot.

use std::iter::repeat_n;
use std::ops::RangeInclusive;

use tch::{Kind, Tensor};

use crate::attention::KeysValues;
use crate::flash::{self, Spans};
use crate::rope::Rotation;
use crate::{Decoder, Prefix};

/// Flash attention gives a thread block this many of a sequence's queries in one head, and reads
/// keys in tiles of at most as many.
const TILE: usize = 128;
/// About two for each multiprocessor of an H100.
const THREAD_BLOCKS: usize = 256;

/// The room in a [`Slots`]. Each is above 0.
#[derive(Clone, Debug)]
pub struct SlotSizes {
    /// The prompts held at once.
    pub groups: usize,
    /// The rows that continue each.
    pub rows_per_group: usize,
    /// The fewest and the most tokens that a group's rows share.
    pub shared_tokens: RangeInclusive<usize>,
    /// The most tokens of a row's own.
    pub own_tokens: usize,
}

/// For each group, a prefix stored once and rows that continue it.
///
/// A prefix's keys are dealt among several sequences (split-KV), or a few thread blocks would read
/// them all while the rest of the GPU idles. One attention call covers `[splits, groups]` such
/// sequences and then each row's own keys.
pub struct Slots<'a> {
    decoder: &'a Decoder,
    groups: usize,
    splits: usize,
    /// The room in each split.
    split_tokens: usize,
    /// Each `[room of all sequences, kv_heads, head_dim]`.
    layers: Vec<KeysValues>,
    queries: Spans,
    keys: Spans,
    /// i32: the keys that each sequence has.
    lengths: Tensor,
    /// `[groups]`
    prefix_lengths: Tensor,
    /// `[rows]`: where each row's own keys begin.
    row_starts: Tensor,
    /// Of every position.
    rotations: Rotation,
}

impl<'a> Slots<'a> {
    /// Whether this is the fast way to decode with `decoder`: it is where flash attention runs.
    pub fn suit(decoder: &Decoder) -> bool {
        flash::is_available(decoder.config(), decoder.placement())
    }

    /// Empty slots. Their rows can be computed, to no purpose.
    pub fn new(decoder: &'a Decoder, sizes: SlotSizes) -> Self {
        let SlotSizes {
            groups,
            rows_per_group,
            shared_tokens,
            own_tokens,
        } = sizes;
        let (config, placement) = (decoder.config(), decoder.placement());
        let (fewest, most) = shared_tokens.into_inner();
        let (rows, row_queries) = (
            groups * rows_per_group,
            (config.heads / config.kv_heads) as usize,
        );
        let group_queries = rows_per_group * row_queries;
        let unsplit_blocks = groups * config.kv_heads as usize * group_queries.div_ceil(TILE);
        // No split may be empty: the kernel gives such a one an infinite sum.
        let splits = (THREAD_BLOCKS.div_ceil(unsplit_blocks))
            .min(most.div_ceil(TILE))
            .min(fewest);
        let split_tokens = most.div_ceil(splits);

        let sizes =
            |of_split, of_row| repeat_n(of_split, splits * groups).chain(repeat_n(of_row, rows));
        let shared = splits * groups * split_tokens;
        let shape = [
            (shared + rows * own_tokens) as i64,
            config.kv_heads,
            config.head_dim,
        ];
        let zeros = || Tensor::zeros(shape, (placement.kind, placement.device));
        let rotations = decoder.rotation(&placement.indices(0..most + own_tokens));
        placement.upload(|upload| Self {
            decoder,
            groups,
            splits,
            split_tokens,
            layers: (0..config.layers)
                .map(|_| KeysValues {
                    keys: zeros(),
                    values: zeros(),
                })
                .collect(),
            queries: Spans::new(sizes(group_queries, row_queries), upload),
            keys: Spans::new(sizes(split_tokens, own_tokens), upload),
            lengths: upload.values(&vec![1i32; splits * groups + rows]),
            prefix_lengths: upload.indices(repeat_n(1, groups)),
            row_starts: upload.indices((0..rows).map(|row| shared + row * own_tokens)),
            rotations,
        })
    }

    /// Has a group's rows continue the first `tokens` of `prefix`, a number that it has room for.
    pub fn fill(&self, group: usize, prefix: &Prefix, tokens: usize) {
        let splits = self.splits;
        let place =
            |token| (token % splits * self.groups + group) * self.split_tokens + token / splits;
        let (places, lengths) = self.decoder.placement().upload(|upload| {
            let lengths = (0..splits).map(|split| (tokens - split).div_ceil(splits));
            (
                upload.indices((0..tokens).map(place)),
                upload.indices(lengths),
            )
        });
        for (layer, given) in prefix.layers.iter().enumerate() {
            self.store(
                layer,
                &places,
                &given.map(|all| all.narrow(1, 0, tokens as i64)),
            );
        }
        let (group, groups) = (group as i64, self.groups as i64);
        (self.lengths.slice(0, group, splits as i64 * groups, groups)).copy_(&lengths);
        let _ = self.prefix_lengths.get(group).fill_(tokens as i64);
    }

    fn store(&self, layer: usize, places: &Tensor, new: &KeysValues) {
        let stored = &self.layers[layer];
        for (stored, new) in [(&stored.keys, &new.keys), (&stored.values, &new.values)] {
            let _ = stored
                .shallow_clone()
                .index_copy_(0, places, &new.transpose(0, 1));
        }
    }

    /// Puts each row's token at its offset among that row's own, forgetting any after it, and
    /// returns their states, `[rows, hidden]`. Both inputs are `[rows]`, on the device.
    pub fn advance(&self, tokens: &Tensor, offsets: &Tensor) -> Tensor {
        let _no_grad = tch::no_grad_guard();
        let positions = offsets.view([self.groups as i64, -1]) + self.prefix_lengths.unsqueeze(1);
        let rotation = self.rotations.select(&positions.view([-1]));
        let places = &self.row_starts + offsets;
        let first_row = (self.splits * self.groups) as i64;
        self.lengths
            .slice(0, first_row, None, 1)
            .copy_(&(offsets + 1));
        let mut hidden = self.decoder.embed(tokens);
        for (index, layer) in self.decoder.layers.iter().enumerate() {
            hidden = layer.forward(&hidden, &rotation, |queries, new| {
                self.store(index, &places, &new);
                self.attend(index, queries)
            });
        }
        self.decoder.norm.forward(&hidden)
    }

    /// `queries` and the result are `[heads, rows, head_dim]`.
    fn attend(&self, layer: usize, queries: &Tensor) -> Tensor {
        let (rows, kv_heads) = (queries.size()[1], self.decoder.config().kv_heads);
        let parts = self.splits as i64 + 1;
        // The heads that share keys become queries of one head, so a prefix is read once for all
        // of them and all its rows: [parts, rows, heads per kv head, kv_heads, head_dim].
        let folded = queries.unflatten(0, [kv_heads, -1]).permute([2, 1, 0, 3]);
        let repeated = folded.expand([parts, -1, -1, -1, -1], false).contiguous();
        let attended = flash::over_first(
            (&repeated.flatten(0, 2), &self.queries),
            (&self.layers[layer], &self.keys),
            &self.lengths,
        );
        // How much of one softmax over all of a row's keys falls on each part.
        let shares = attended
            .log_sums
            .view([kv_heads, parts, rows, -1])
            .softmax(1, Kind::Float);
        let weighted =
            attended.values.view_as(&repeated) * shares.permute([1, 2, 3, 0]).unsqueeze(4);
        let merged = weighted.sum_dim_intlist(0, false, None).transpose(1, 2);
        // One copy both rounds it and unfolds the heads.
        let mut output = Tensor::empty(merged.size(), (queries.kind(), queries.device()));
        output.copy_(&merged);
        output.flatten(1, 2).transpose(0, 1)
    }
}
