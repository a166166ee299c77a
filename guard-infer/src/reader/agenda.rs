//! The prompts of some steps, in the order that computes each shared token once.

use std::collections::VecDeque;

use guardsmith_data::prompt::{Prompt, Prompts};
use guardsmith_model::{Decoder, Prefix};

use super::{Done, Job, Reader, shared_length};
use crate::reading::{Reading, no_verdict};
use crate::{Action, Context, Result, Step};

/// A file's prompts that begin alike are sought among this many.
const FILE_PROMPTS: usize = 1024;

/// What a pass can still take. It is closed once either is used up.
pub(super) struct Room {
    tokens: usize,
    prompts: usize,
}

impl Room {
    /// A GPU decodes for many prompts in the time that it takes for one.
    pub(super) fn on(decoder: Option<&Decoder>) -> Self {
        let on_gpu = decoder.is_some_and(|decoder| decoder.placement().device.is_cuda());
        Self {
            tokens: if on_gpu { 16_384 } else { 2048 },
            prompts: 32,
        }
    }
}

enum Steps<'a> {
    Listed(&'a [Step]),
    /// The step takes each as its action in turn, so that the context is copied once.
    Candidates(Box<Step>, VecDeque<Action>),
}

struct Entry {
    step: usize,
    prompt: Prompt,
}

/// What has been read of a step.
#[derive(Default)]
struct Tally {
    unread: usize,
    reading: Option<Result<Reading>>,
}

/// Steps that may share computed tokens: those of one file, or the candidates of one check. Their
/// prompts are made a few at a time, so that a long step takes no more memory or time at once.
pub(crate) struct Agenda<'a> {
    /// Those whose prompts haven't all been made.
    steps: Steps<'a>,
    /// The first of those.
    prompts: Option<Prompts>,
    unread: VecDeque<Entry>,
    /// From the step `taken` on.
    tallies: VecDeque<Tally>,
    taken: usize,
    /// What the next pass can start from.
    pub(crate) memory: Option<Prefix>,
    /// Whether the memory is wanted once all is read.
    is_continued: bool,
}

impl<'a> Agenda<'a> {
    fn new(steps: Steps<'a>, is_continued: bool) -> Self {
        Self {
            steps,
            prompts: None,
            unread: VecDeque::new(),
            tallies: VecDeque::new(),
            taken: 0,
            memory: None,
            is_continued,
        }
    }

    pub(super) fn of_steps(steps: &'a [Step]) -> Self {
        Self::new(Steps::Listed(steps), false)
    }

    /// Each prompt counts as a step.
    pub(super) fn of_prompts(prompts: &[Vec<u32>]) -> Self {
        let mut agenda = Self::of_steps(&[]);
        for (step, tokens) in prompts.iter().cloned().enumerate() {
            agenda.tallies.push_back(Tally::default());
            let prompt = Prompt {
                tokens,
                ..Prompt::default()
            };
            agenda.enter(step, prompt);
        }
        agenda
    }

    /// With `is_continued`, it keeps the context's keys and values for a later check.
    pub(crate) fn of_check(context: &Context, candidates: &[Action], is_continued: bool) -> Self {
        let steps = match candidates.first() {
            Some(first) => {
                Steps::Candidates(context.step(first).into(), candidates.to_vec().into())
            }
            None => Steps::Listed(&[]),
        };
        Self::new(steps, is_continued)
    }

    fn enter(&mut self, step: usize, prompt: Prompt) {
        self.tallies[step - self.taken].unread += 1;
        self.unread.push_back(Entry { step, prompt });
    }

    /// Whether it has prompts that haven't been made.
    pub(crate) fn has_more(&self) -> bool {
        self.prompts.is_some()
            || match &self.steps {
                Steps::Listed(steps) => !steps.is_empty(),
                Steps::Candidates(_, calls) => !calls.is_empty(),
            }
    }

    pub(crate) fn is_read(&self) -> bool {
        self.unread.is_empty() && !self.has_more()
    }

    /// Makes the next prompts, if all before them have been read. A check makes a pass's worth.
    pub(crate) fn refill(&mut self, reader: Reader) {
        if !self.unread.is_empty() {
            return;
        }
        let most = match self.steps {
            Steps::Listed(_) => FILE_PROMPTS,
            Steps::Candidates(..) => Room::on(None).prompts,
        };
        while self.unread.len() < most && self.has_more() {
            self.make_prompt(reader);
        }
        if reader.shares_prefixes() {
            let prompts: Vec<&[u32]> = self.unread.iter().map(|it| &*it.prompt.tokens).collect();
            let order = depth_first(&prompts);
            let mut entries: Vec<_> = self.unread.drain(..).map(Some).collect();
            self.unread = order
                .into_iter()
                .filter_map(|at| entries[at].take())
                .collect();
        }
    }

    fn make_prompt(&mut self, reader: Reader) {
        let mut prompts = self.prompts.take().unwrap_or_else(|| {
            self.tallies.push_back(Tally::default());
            if let Steps::Candidates(step, calls) = &mut self.steps {
                step.action = calls.pop_front().expect("there are more");
            }
            Prompts::default()
        });
        let step = match &self.steps {
            Steps::Listed(steps) => &steps[0],
            Steps::Candidates(step, _) => &**step,
        };
        let last = self.tallies.len() - 1;
        // After a failure the step has no verdict, whatever its other windows hold.
        let has_failed = matches!(self.tallies[last].reading, Some(Err(_)));
        match (!has_failed).then(|| reader.task.codec.next_prompt(&mut prompts, step)) {
            Some(Some(Ok(prompt))) => self.enter(self.taken + last, prompt),
            Some(Some(Err(error))) => self.tallies[last].reading = Some(Err(error)),
            _ => {}
        }
        if !has_failed && !prompts.is_finished() {
            self.prompts = Some(prompts);
        } else if let Steps::Listed(steps) = &mut self.steps {
            *steps = &steps[1..];
        }
    }

    /// The tokens that are left to compute, of the prompts that have been made.
    pub(crate) fn load(&self, reader: Reader) -> usize {
        self.loads(reader).sum()
    }

    /// The tokens of all its prompts, which it uses up.
    pub(super) fn whole_load(mut self, reader: Reader) -> usize {
        let mut total = 0;
        while self.has_more() {
            self.refill(reader);
            total += self.load(reader);
            self.unread.clear();
        }
        total
    }

    fn loads<'b>(&'b self, reader: Reader<'b>) -> impl Iterator<Item = usize> + 'b {
        let mut before = self.known(reader).map_or(&[][..], Prefix::tokens);
        self.unread.iter().map(move |entry| {
            let prompt = &entry.prompt.tokens;
            reader.load(prompt, std::mem::replace(&mut before, prompt))
        })
    }

    fn known<'b>(&'b self, reader: Reader<'b>) -> Option<&'b Prefix> {
        self.memory.as_ref().or(reader.opening)
    }

    /// How many of the unread prompts there is room for.
    pub(super) fn next_batch(&self, reader: Reader, room: &mut Room) -> usize {
        let mut count = 0;
        for load in self.loads(reader) {
            if room.tokens == 0 || room.prompts == 0 {
                break;
            }
            if reader.shares_prefixes() {
                room.tokens = room.tokens.saturating_sub(load);
            }
            room.prompts -= 1;
            count += 1;
        }
        count
    }

    pub(super) fn job<'b>(&'b self, reader: Reader<'b>, count: usize) -> Job<'b> {
        let entries = || self.unread.range(..count);
        Job {
            prompts: entries().map(|entry| &*entry.prompt.tokens).collect(),
            known: self.known(reader),
            keep: match self.is_continued {
                // A second look depends on the call, so the next step won't begin like it.
                true => entries().rposition(|entry| !entry.prompt.is_second_look),
                false => (count < self.unread.len() || self.has_more()).then(|| count - 1),
            },
        }
    }

    pub(super) fn record(&mut self, count: usize, done: Done) {
        let mut readings = done.readings.into_iter();
        for Entry { step, prompt } in self.unread.drain(..count) {
            let reading = readings.next().unwrap_or_else(|| Err(no_verdict()));
            let reading = reading.map(|reading| Reading {
                truncated: prompt.truncated,
                ..reading
            });
            let tally = &mut self.tallies[step - self.taken];
            tally.unread -= 1;
            tally.reading = Some(match tally.reading.take() {
                Some(before) => before.and_then(|before| Ok(before.beside(reading?))),
                None => reading,
            });
        }
        self.memory = done.kept.or(self.memory.take());
    }

    /// Takes the result of the next step, if all its prompts have been read.
    pub(crate) fn next_step(&mut self) -> Option<Result<Reading>> {
        let is_being_made = self.tallies.len() == 1 && self.prompts.is_some();
        let tally = (self.tallies).pop_front_if(|tally| tally.unread == 0 && !is_being_made)?;
        self.taken += 1;
        Some(tally.reading.unwrap_or_else(|| Err(no_verdict())))
    }
}

/// An order in which each prompt shares the most with the one just before it. Unlike sorting, it
/// keeps early prompts early, so that their results needn't wait for all the rest.
fn depth_first(prompts: &[&[u32]]) -> Vec<usize> {
    let mut order: Vec<usize> = Vec::with_capacity(prompts.len());
    for (index, prompt) in prompts.iter().enumerate() {
        // Of equals this is the last, which ends the subtree that the prompt joins.
        let nearest = (0..order.len()).max_by_key(|&at| shared_length(prompts[order[at]], prompt));
        order.insert(nearest.map_or(0, |at| at + 1), index);
    }
    order
}

#[cfg(test)]
mod tests {
    use guardsmith_model::TokenTree;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn in_depth_first_order_each_distinct_prefix_is_new_just_once() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(5);
        for _ in 0..300 {
            let prompts: Vec<Vec<u32>> = (0..random.random_range(1..20))
                .map(|_| {
                    let length = random.random_range(1..7);
                    (0..length).map(|_| random.random_range(0..3)).collect()
                })
                .collect();
            let mut order = depth_first(&Vec::from_iter(prompts.iter().map(Vec::as_slice)));
            let (mut before, mut new) = (&[][..], 0);
            for prompt in order.iter().map(|&index| &prompts[index]) {
                new += prompt.len() - shared_length(prompt, before);
                before = prompt;
            }
            assert_eq!((new, order[0]), (TokenTree::new(&prompts).len(), 0));
            order.sort_unstable();
            assert!(order.into_iter().eq(0..prompts.len()));
        }
    }
}
