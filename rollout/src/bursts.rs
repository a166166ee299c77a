//! Decoding for a GPU: fixed shapes, and many tokens between two waits for it.
//!
//! Before each burst of steps the host writes every row a script, on the guess that its free text
//! will go on. The device follows the scripts, feeding each drawn token back by itself. The host
//! then keeps a row's tokens up to the first that stopped it. A group that is finished gives its
//! slot to the next prompt, so the batch stays full.

use guardsmith_model::{Decoder, Prefix, SlotSizes, Slots};
use tch::{Kind, Tensor};

use crate::choose::{Drawn, Writer, decide, draw};
use crate::{Prompted, Rollout, Sampling};

/// The most steps in a burst. Longer ones wait less often, and waste more after a row's end.
const BURST_STEPS: usize = 16;
/// In a script, the token that the step before drew.
const JUST_DRAWN: f64 = -1.0;

/// A prompt of two tokens or more, and its keys and values if they are known.
pub(crate) struct Job<'a> {
    pub(crate) prompted: Prompted<'a>,
    pub(crate) prefix: Option<&'a Prefix>,
}

/// A row's sequence is its prompt's last token and then its answer, so that every decision, the
/// first too, comes from a step. Reading a token again changes nothing.
struct Row<'a> {
    writer: Writer<'a>,
    first_token: u32,
    /// The tokens of the sequence that are in the cache and needn't be read again: never its last.
    read: usize,
}

impl Row<'_> {
    fn is_finished(&self) -> bool {
        self.writer.cursor.slot().is_none()
    }

    /// The offset of the last token, whose state the next decision needs.
    fn last(&self) -> usize {
        self.writer.cursor.rollout.tokens.len()
    }

    /// The steps that this row can use before the host must decide for it.
    fn useful_steps(&self) -> usize {
        match self.is_finished() {
            true => 0,
            false => self.last() - self.read + self.writer.cursor.text_left().max(1),
        }
    }

    /// For each step, a token, its offset and a random number. Past its useful steps, a row that
    /// waits for a choice stands still, and free text runs on into the offset `spare`.
    fn script(&self, spare: usize) -> impl Iterator<Item = [f64; 3]> {
        let (cursor, last) = (&self.writer.cursor, self.last());
        let token = |offset: usize| {
            offset
                .checked_sub(1)
                .map_or(self.first_token, |index| cursor.rollout.tokens[index])
        };
        let mut upcoming = self.writer.upcoming();
        (self.read..).map(move |offset| {
            let uniform = (offset >= last)
                .then(|| upcoming.next())
                .flatten()
                .unwrap_or(0.0);
            match offset {
                _ if self.is_finished() => [0.0; 3],
                _ if offset > last && cursor.text_left() > 0 => {
                    [JUST_DRAWN, offset.min(spare) as f64, uniform]
                }
                _ => [
                    token(offset.min(last)).into(),
                    offset.min(last) as f64,
                    uniform,
                ],
            }
        })
    }

    /// Takes what it can use of a burst's draws. True if it has come to a choice, which is then to
    /// be made from the last step's state.
    fn catch_up(&mut self, draws: impl ExactSizeIterator<Item = Drawn>) -> bool {
        let unread = self.last() - self.read;
        if self.is_finished() || draws.len() <= unread {
            self.read += draws.len().min(unread);
            return false;
        }
        self.read = self.last();
        if self.writer.cursor.text_left() == 0 {
            return true;
        }
        let slots_left = self.writer.cursor.slots_left();
        for drawn in draws.skip(unread) {
            self.writer.accept(drawn);
            // A stop token isn't written, so the state before it may owe another decision.
            self.read = (self.read + 1).min(self.last());
            if self.writer.cursor.slots_left() < slots_left {
                break;
            }
        }
        false
    }
}

/// Each job's rollouts.
pub(crate) fn sample(decoder: &Decoder, jobs: &[Job], sampling: Sampling) -> Vec<Vec<Rollout>> {
    let _no_grad = tch::no_grad_guard();
    let most = |size: fn(&Prompted) -> usize| {
        jobs.iter()
            .map(|job| size(&job.prompted))
            .max()
            .unwrap_or(1)
    };
    let spare = most(|prompted| prompted.plan.max_tokens());
    let (groups, per_group) = (sampling.batch_prompts.min(jobs.len()), sampling.rollouts);
    let shortest = jobs.iter().map(|job| job.prompted.prompt.len()).min();
    let slots = Slots::new(
        decoder,
        SlotSizes {
            groups,
            rows_per_group: per_group,
            shared_tokens: shortest.map_or(1, |tokens| tokens - 1)..=most(|prompted| {
                prompted.prompt.len() - 1
            }),
            own_tokens: spare + 1,
        },
    );

    let mut results = vec![Vec::new(); jobs.len()];
    let mut waiting = jobs.iter().enumerate();
    // For each slot, its job and its rows. The last jobs stay in theirs, finished, until the end.
    let mut live: Vec<(usize, Vec<Row>)> = (0..groups)
        .zip(waiting.by_ref())
        .map(|(slot, (index, job))| (index, job.start(decoder, &slots, slot, per_group)))
        .collect();
    loop {
        for (slot, (index, rows)) in live.iter_mut().enumerate() {
            while rows.iter().all(Row::is_finished)
                && let Some((next, job)) = waiting.next()
            {
                let finished = std::mem::replace(rows, job.start(decoder, &slots, slot, per_group));
                results[std::mem::replace(index, next)] = rollouts(finished);
            }
        }
        let mut rows: Vec<&mut Row> = live.iter_mut().flat_map(|(_, rows)| rows).collect();
        let steps = rows
            .iter()
            .map(|row| row.useful_steps())
            .max()
            .unwrap_or(0)
            .min(BURST_STEPS);
        if steps == 0 {
            break;
        }
        let scripts: Vec<f64> = rows
            .iter()
            .flat_map(|row| row.script(spare).take(steps))
            .flatten()
            .collect();
        let scripts = Tensor::from_slice(&scripts).view([rows.len() as i64, -1, 3]);
        let (draws, hidden) = follow(&scripts, decoder, &slots, sampling.temperature);
        let choosing = rows
            .iter_mut()
            .zip(draws.chunks(steps))
            .enumerate()
            .filter_map(|(index, (row, draws))| {
                row.catch_up(draws.iter().copied())
                    .then_some((index, &mut row.writer))
            });
        decide(decoder, choosing, &hidden, sampling.temperature);
    }
    for (index, rows) in live {
        results[index] = rollouts(rows);
    }
    results
}

/// Takes the steps of `scripts`, `[rows, steps, 3]`, and waits for the device only at the end.
/// Returns each row's draws in turn, and the last step's states.
fn follow(
    scripts: &Tensor,
    decoder: &Decoder,
    slots: &Slots,
    temperature: f64,
) -> (Vec<Drawn>, Tensor) {
    let (mut draws, mut hidden): (Vec<Tensor>, _) = (Vec::new(), Tensor::new());
    for step in scripts.to_device(decoder.placement().device).unbind(1) {
        let [mut tokens, offsets, uniform] = [0, 1, 2].map(|column| step.select(1, column));
        if let Some(before) = draws.last() {
            tokens = before
                .select(1, 0)
                .where_self(&tokens.eq(JUST_DRAWN), &tokens);
        }
        hidden = slots.advance(&tokens.to_kind(Kind::Int64), &offsets.to_kind(Kind::Int64));
        draws.push(draw(decoder, &hidden, None, temperature, &uniform));
    }
    (Drawn::read_all(&Tensor::stack(&draws, 1)), hidden)
}

impl<'a> Job<'a> {
    /// Puts the prompt into a slot.
    fn start(
        &self,
        decoder: &Decoder,
        slots: &Slots,
        slot: usize,
        rollouts: usize,
    ) -> Vec<Row<'a>> {
        let Prompted { prompt, plan, key } = self.prompted;
        let shared = prompt.len() - 1;
        match self.prefix {
            Some(prefix) => slots.fill(slot, prefix, shared),
            None => slots.fill(slot, &decoder.prefill(&prompt[..shared]), shared),
        }
        let row = |rollout| Row {
            writer: Writer::new(plan, key, rollout),
            first_token: prompt[shared],
            read: 0,
        };
        (0..rollouts).map(row).collect()
    }
}

fn rollouts(rows: Vec<Row>) -> Vec<Rollout> {
    rows.into_iter()
        .map(|row| row.writer.cursor.rollout)
        .collect()
}
