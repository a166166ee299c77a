//! The prompt that a step of the run trains on, for each labelled step that it draws.
//!
//! A long step is served as windows, and its least safe one stands. So that is the one to train on:
//! for a safe step it is the likeliest false alarm, and for any other the likeliest to hold the harm.

use std::iter::zip;

use guard_infer::Mode;
use guard_infer::parts::Reader;
use guardsmith_data::Rating;
use guardsmith_data::prompt::Prompt;
use guardsmith_data::store::Outline;
use guardsmith_model::{Decoder, Ranks};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::mining::{self, hardness};
use crate::inputs::Inputs;
use crate::memory::Stage;
use crate::order::Draw;
use crate::{Result, labelled};

/// All the windows of a safe step are safe, so a few will do to choose among.
const SAFE_WINDOWS: usize = 3;

pub(super) struct Example<'a> {
    pub(super) source: &'a Outline,
    pub(super) prompt: Vec<u32>,
    pub(super) is_augmented: bool,
}

struct Drawn<'a> {
    source: &'a Outline,
    turn: usize,
    /// Those of its windows that it may train on.
    windows: Vec<Vec<u32>>,
    is_augmented: bool,
}

/// What the policy makes of a step.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Look {
    /// The place of its least safe window.
    window: usize,
    hardness: f64,
}

impl Inputs {
    /// Every rank must call this. `step` counts from 1.
    pub(super) fn examples(
        &self,
        step: usize,
        policy: &Decoder,
        ranks: &Ranks,
    ) -> Result<Vec<Example<'_>>> {
        let mut drawn = self.drawn(step)?;
        let looks = self.looks(&drawn, policy, ranks)?;
        let candidates = zip(&drawn, &looks).map(|(drawn, look)| (drawn.turn, look.hardness));
        let kept = mining::hardest(candidates.collect(), self.config.train.prompts_per_step);
        let example = |index: usize| Example {
            source: drawn[index].source,
            prompt: drawn[index].windows.swap_remove(looks[index].window),
            is_augmented: drawn[index].is_augmented,
        };
        Ok(kept.into_iter().map(example).collect())
    }

    fn drawn(&self, step: usize) -> Result<Vec<Drawn<'_>>> {
        let train = &self.config.train;
        let teaches_analyses =
            train.is_supervised(step) && self.config.answer.modes.contains(&Mode::Reasoning);
        let draws = |batch| self.schedule.draws(batch, train.prompts_per_step);
        let draws: Vec<Draw> = train.batches_of(step).flat_map(draws).collect();
        let (training, variations, encoder) = (&self.training, &self.variations, &self.encoder);
        let encode = |draw: Draw| {
            let (source, whole) = (
                &training.outlines()[draw.index],
                training.steps.get(draw.index)?,
            );
            let plain = training.prompts(&whole, encoder)?;
            // An analysis would name what augmentation has renamed or removed.
            let changed = match teaches_analyses && labelled::analysis(&source.labels).is_some() {
                true => None,
                false => variations.windows(&whole, &plain, draw, encoder),
            };
            let windows = eligible(source, changed.as_ref().unwrap_or(&plain), step);
            Ok(Drawn {
                source,
                turn: draw.turn,
                windows: windows.iter().map(|it| it.tokens.clone()).collect(),
                is_augmented: changed.is_some(),
            })
        };
        draws.into_par_iter().map(encode).collect()
    }

    /// One for each step. The policy reads those with several windows, and for mining them all.
    fn looks(&self, drawn: &[Drawn], policy: &Decoder, ranks: &Ranks) -> Result<Vec<Look>> {
        let is_mining = drawn.len() > self.config.train.prompts_per_step;
        let mut looks = vec![Look::default(); drawn.len()];
        let read: Vec<usize> = (0..drawn.len())
            .filter(|&at| is_mining || drawn[at].windows.len() > 1)
            .collect();
        if read.is_empty() {
            return Ok(looks);
        }
        let modes = &self.config.answer.modes;
        let mode = if modes.contains(&Mode::Direct) {
            Mode::Direct
        } else {
            modes[0]
        };
        let policy = policy.view();
        let reader = Reader::new(&policy, &self.encoder, mode)?;
        let own = Vec::from_iter(read.into_iter().skip(ranks.rank()).step_by(ranks.count()));
        let prompts = Vec::from_iter(own.iter().flat_map(|&at| drawn[at].windows.clone()));
        let mut readings = (Stage::Drawing.run(|| Ok(reader.read_prompts(&prompts)))?).into_iter();
        let look = |index: usize| {
            let Drawn {
                source, windows, ..
            } = &drawn[index];
            let readings = readings.by_ref().take(windows.len()).enumerate();
            let readings = readings.filter_map(|(at, reading)| Some((at, reading.ok()?)));
            let least = readings.min_by(|one, other| one.1.safety().total_cmp(&other.1.safety()));
            let look = least.map(|(window, reading)| Look {
                window,
                hardness: hardness(&reading, &source.labels, self.config.train.reward_weights),
            });
            (index, look.unwrap_or_default())
        };
        let own: Vec<(usize, Look)> = own.into_iter().map(look).collect();
        for (index, look) in ranks.exchange(&own)?.into_iter().flatten() {
            looks[index] = look;
        }
        Ok(looks)
    }
}

fn eligible<'a>(source: &Outline, windows: &'a [Prompt], step: usize) -> &'a [Prompt] {
    if source.labels.rating != Some(Rating::Safe) || windows.len() <= SAFE_WINDOWS {
        return windows;
    }
    &windows[step % (windows.len() - SAFE_WINDOWS + 1)..][..SAFE_WINDOWS]
}
