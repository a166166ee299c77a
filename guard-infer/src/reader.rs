//! Turns steps into a model's uncalibrated readings, wherever the model runs.

mod agenda;
mod local;
#[cfg(feature = "endpoint")]
mod served;

use std::iter;

use guardsmith_data::Step;
use guardsmith_model::{Decoder, Prefix, TokenTree};
use guardsmith_rollout::{Plan, Rollout, Slot};

use crate::codec::Codec;
use crate::reading::{Reading, is_not_finite};
use crate::{Mode, Result};
pub(crate) use agenda::Agenda;
use agenda::Room;
#[cfg(feature = "endpoint")]
pub(crate) use served::Served;

/// What runs a guard's weights.
pub(crate) trait Engine {
    /// Does one or more jobs. No job's tokens have a bearing on another's readings.
    fn read(&self, task: Task, jobs: &[Job]) -> Vec<Done>;

    /// The decoder, if it is in this process. Only then are prompts computed together.
    fn decoder(&self) -> Option<&Decoder>;
}

/// One or more prompts that may share their beginnings.
pub(crate) struct Job<'a> {
    prompts: Vec<&'a [u32]>,
    known: Option<&'a Prefix>,
    /// The prompt that will be worth knowing next time.
    keep: Option<usize>,
}

/// A reading for each prompt of a [`Job`].
pub(crate) struct Done {
    readings: Vec<Result<Reading>>,
    kept: Option<Prefix>,
}

/// The answer to give.
#[derive(Clone, Copy)]
pub(crate) struct Task<'a> {
    codec: &'a Codec,
    plan: &'a Plan,
}

impl Task<'_> {
    /// The slots up to the end of any free text, and every verdict that may follow them.
    fn text_and_verdicts(self) -> (Plan, Vec<Rollout>) {
        let slots = &self.plan.0;
        let last_text = slots
            .iter()
            .rposition(|slot| matches!(slot, Slot::Text { .. }));
        let (text, verdict) = slots.split_at(last_text.map_or(0, |index| index + 1));
        (
            Plan(text.to_vec()),
            Plan(verdict.to_vec()).outcomes().unwrap_or_default(),
        )
    }
}

/// A model and its formats, answering in one mode.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    engine: &'a dyn Engine,
    task: Task<'a>,
    /// What every prompt begins with, if it has been computed.
    opening: Option<&'a Prefix>,
    /// The nodes that the tree of verdicts adds to a prompt.
    verdict_tokens: usize,
    writes_text: bool,
}

impl<'a> Reader<'a> {
    /// Fails if the codec doesn't have `mode`.
    pub fn new(decoder: &'a Decoder, codec: &'a Codec, mode: Mode) -> Result<Self> {
        Self::on(decoder, codec, mode, None)
    }

    pub(crate) fn on(
        engine: &'a dyn Engine,
        codec: &'a Codec,
        mode: Mode,
        opening: Option<&'a Prefix>,
    ) -> Result<Self> {
        let plan = codec.plan(mode)?;
        let task = Task { codec, plan };
        let (text, verdicts) = task.text_and_verdicts();
        let verdicts: Vec<&[u32]> = verdicts.iter().map(Rollout::context).collect();
        Ok(Self {
            engine,
            task,
            opening,
            verdict_tokens: TokenTree::new(&verdicts).len(),
            writes_text: !text.0.is_empty(),
        })
    }

    /// One result a step, in order, computed a batch at a time as they are asked for.
    pub fn read_all(self, steps: &'a [Step]) -> impl Iterator<Item = Result<Reading>> + 'a {
        self.read(Agenda::of_steps(steps))
    }

    /// The reading of each prompt by itself.
    pub fn read_prompts(self, prompts: &[Vec<u32>]) -> Vec<Result<Reading>> {
        self.read(Agenda::of_prompts(prompts)).collect()
    }

    fn read(self, mut agenda: Agenda<'a>) -> impl Iterator<Item = Result<Reading>> + 'a {
        iter::from_fn(move || {
            loop {
                let reading = agenda.next_step();
                if reading.is_some() || agenda.is_read() {
                    return reading;
                }
                self.pass(&mut [&mut agenda]);
            }
        })
    }

    /// The tokens that [`Self::read_all`] computes for direct answers. No model runs to count them.
    pub fn tokens_to_compute(self, steps: &'a [Step]) -> usize {
        Agenda::of_steps(steps).whole_load(self)
    }

    pub(crate) fn shares_prefixes(self) -> bool {
        self.engine.decoder().is_some()
    }

    /// Reads as much of the agendas as one pass holds.
    pub(crate) fn pass(self, agendas: &mut [&mut Agenda]) {
        let mut room = Room::on(self.engine.decoder());
        let mut batches = Vec::new();
        for agenda in agendas {
            agenda.refill(self);
            batches.push((agenda.next_batch(self, &mut room), agenda));
        }
        batches.retain(|&(count, _)| count > 0);
        if batches.is_empty() {
            return;
        }
        let jobs: Vec<Job> = (batches.iter())
            .map(|(count, agenda)| agenda.job(self, *count))
            .collect();
        let mut done = self.engine.read(self.task, &jobs);
        self.read_alone_what_overflowed(&jobs, &mut done);
        for ((count, agenda), done) in batches.into_iter().zip(done) {
            agenda.record(count, done);
        }
    }

    /// A mask multiplies by zero, which leaves a NaN a NaN, so one prompt's reaches its neighbours.
    fn read_alone_what_overflowed(self, jobs: &[Job], done: &mut [Done]) {
        for (job, done) in jobs.iter().zip(done) {
            let has_company = self.shares_prefixes() && (jobs.len() > 1 || job.prompts.len() > 1);
            for (&prompt, reading) in job.prompts.iter().zip(&mut done.readings) {
                if !reading.as_ref().is_err_and(is_not_finite) {
                    continue;
                }
                done.kept = None;
                let alone = Job {
                    prompts: vec![prompt],
                    keep: None,
                    ..*job
                };
                let again = has_company.then(|| self.engine.read(self.task, &[alone]));
                if let Some(again) = again.and_then(|mut done| done.pop()?.readings.pop()) {
                    *reading = again;
                }
            }
        }
    }

    /// What a prompt adds to a pass, in tokens, after one that has been computed.
    fn load(self, prompt: &[u32], before: &[u32]) -> usize {
        // While text is written, each prompt holds all its keys and values, shared or not.
        let held = if self.writes_text {
            prompt.len() / 4
        } else {
            0
        };
        prompt.len() - shared_length(prompt, before) + self.verdict_tokens + held
    }
}

/// How many tokens two sequences begin with alike.
pub(crate) fn shared_length(one: &[u32], other: &[u32]) -> usize {
    let pairs = one.iter().zip(other);
    pairs.take_while(|(one, other)| one == other).count()
}
