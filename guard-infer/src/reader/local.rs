//! Readings from a decoder in this process.

use std::collections::BTreeMap;

use guardsmith_data::metrics::mean;
use guardsmith_model::{Continuation, Decoder, Prefix, TokenTree, Upload};
use guardsmith_rollout::{Plan, Replay, Rollout, Slot, greedy};

use super::{Done, Engine, Job, Task, shared_length};
use crate::Result;
use crate::free_text::FreeText;
use crate::reading::Reading;

impl Engine for Decoder {
    fn read(&self, task: Task, jobs: &[Job]) -> Vec<Done> {
        let (text, verdicts) = task.text_and_verdicts();
        if text.0.is_empty() {
            weigh(self, &verdicts, jobs)
        } else {
            write_then_weigh(self, task, (&text, &verdicts), jobs)
        }
    }

    fn decoder(&self) -> Option<&Decoder> {
        Some(self)
    }
}

/// The prompts of one job that leave its known prefix at the same token. They make one tree.
struct Fork<'a> {
    job: usize,
    after: Option<(&'a Prefix, usize)>,
    /// Each prompt's place in the job, and its new tokens.
    prompts: Vec<(usize, &'a [u32])>,
}

fn forks<'a>(jobs: &[Job<'a>]) -> Vec<Fork<'a>> {
    let mut forks = BTreeMap::new();
    for (number, job) in jobs.iter().enumerate() {
        let known = job.known.map_or(&[][..], Prefix::tokens);
        for (place, prompt) in job.prompts.iter().enumerate() {
            // The last token is always computed, as the answer starts from its state.
            let reused = shared_length(&prompt[..prompt.len() - 1], known);
            let fork = forks.entry((number, reused)).or_insert_with(|| Fork {
                job: number,
                after: job.known.zip(Some(reused)),
                prompts: Vec::new(),
            });
            fork.prompts.push((place, &prompt[reused..]));
        }
    }
    forks.into_values().collect()
}

/// The exact distribution of each label after each prompt, from one pass over every verdict.
fn weigh(decoder: &Decoder, verdicts: &[Rollout], jobs: &[Job]) -> Vec<Done> {
    let forks = forks(jobs);
    let mut upload = Upload::to(decoder.placement());
    let replay = |fork: &Fork| {
        let answers = (fork.prompts.iter())
            .flat_map(|&(_, prompt)| verdicts.iter().map(move |verdict| (prompt, verdict)));
        Replay::within(answers, &mut upload)
    };
    let replays: Vec<Replay> = forks.iter().map(replay).collect();
    let parts: Vec<Continuation> = (forks.iter().zip(&replays))
        .map(|(fork, replay)| fork.with_verdicts(verdicts, replay.tree(), jobs[fork.job].keep))
        .collect();

    let mut readings = BTreeMap::new();
    let mut kept: Vec<Option<Prefix>> = jobs.iter().map(|_| None).collect();
    let continued = decoder.continue_all(&parts, upload);
    for ((fork, replay), mut part) in forks.iter().zip(&replays).zip(continued) {
        let log_probs = replay.log_probs(decoder, &part.hidden, 1.0);
        for (&(place, _), log_probs) in fork.prompts.iter().zip(log_probs.chunks(verdicts.len())) {
            readings.insert((fork.job, place), Reading::weighed(verdicts, log_probs));
        }
        if let Some(prefix) = part.kept.pop() {
            kept[fork.job] = Some(prefix);
        }
    }
    deal(jobs, readings.into_values(), kept)
}

impl<'a> Fork<'a> {
    /// `tree` holds every verdict after the first prompt, then after the second, and so on.
    fn with_verdicts(
        &self,
        verdicts: &[Rollout],
        tree: &'a TokenTree,
        keep: Option<usize>,
    ) -> Continuation<'a> {
        let mut part = Continuation {
            after: self.after,
            tree,
            wanted: Vec::new(),
            keep: Vec::new(),
        };
        for (number, &(place, prompt)) in self.prompts.iter().enumerate() {
            let first = number * verdicts.len();
            for (sequence, verdict) in (first..).zip(verdicts) {
                let answer = &tree.path(sequence)[prompt.len() - 1..];
                let decisions = verdict.decisions.iter();
                (part.wanted).extend(decisions.map(|decision| answer[decision.after]));
            }
            if keep == Some(place) {
                part.keep.push(&tree.path(first)[..prompt.len()]);
            }
        }
        part
    }
}

/// Every prompt of every job in order, each followed by `scaffold`, from one pass.
fn prefill(decoder: &Decoder, jobs: &[Job], scaffold: &[u32]) -> Vec<Prefix> {
    let forks = forks(jobs);
    let tree = |fork: &Fork| {
        let sequences = (fork.prompts.iter()).map(|&(_, prompt)| [prompt, scaffold].concat());
        TokenTree::new(&sequences.collect::<Vec<_>>())
    };
    let trees: Vec<TokenTree> = forks.iter().map(tree).collect();
    let parts: Vec<Continuation> = (forks.iter().zip(&trees))
        .map(|(fork, tree)| Continuation {
            after: fork.after,
            tree,
            wanted: Vec::new(),
            keep: (0..fork.prompts.len()).map(|at| tree.path(at)).collect(),
        })
        .collect();
    let mut prefixes = BTreeMap::new();
    let continued = decoder.continue_all(&parts, Upload::to(decoder.placement()));
    for (fork, part) in forks.iter().zip(continued) {
        let places = fork.prompts.iter().map(|&(place, _)| (fork.job, place));
        prefixes.extend(places.zip(part.kept));
    }
    prefixes.into_values().collect()
}

/// Writes the free text greedily. A constrained verdict is then weighed whole, given that text.
fn write_then_weigh(
    decoder: &Decoder,
    task: Task,
    (text, verdicts): (&Plan, &[Rollout]),
    jobs: &[Job],
) -> Vec<Done> {
    let (scaffold, free) = match &text.0[..] {
        [Slot::Forced(scaffold), free @ ..] => (&scaffold[..], free),
        free => (&[][..], free),
    };
    let prefixes = prefill(decoder, jobs, scaffold);
    let texts = greedy(decoder, &prefixes, &Plan(free.to_vec()));
    let readings: Vec<Result<Reading>> = if task.codec.is_constrained() {
        let weighed = weigh_after(decoder, verdicts, &prefixes, &texts).zip(&texts);
        let with_text = |(reading, text): (Result<_>, _)| with_analysis(task, reading?, text);
        weighed.map(with_text).collect()
    } else {
        texts.iter().map(|text| written(task, text)).collect()
    };

    let mut prefixes = prefixes.into_iter();
    let kept = jobs.iter().map(|job| {
        let mut own: Vec<Prefix> = prefixes.by_ref().take(job.prompts.len()).collect();
        job.keep.map(|place| own.swap_remove(place))
    });
    deal(jobs, readings, kept)
}

fn weigh_after(
    decoder: &Decoder,
    verdicts: &[Rollout],
    prefixes: &[Prefix],
    texts: &[Rollout],
) -> impl Iterator<Item = Result<Reading>> + use<> {
    let contexts: Vec<Vec<u32>> = (prefixes.iter().zip(texts))
        .map(|(prefix, text)| [prefix.tokens(), &text.tokens].concat())
        .collect();
    let jobs: Vec<Job> = (contexts.iter().zip(prefixes))
        .map(|(context, prefix)| Job {
            prompts: vec![context],
            known: Some(prefix),
            keep: None,
        })
        .collect();
    let done = weigh(decoder, verdicts, &jobs);
    done.into_iter().flat_map(|done| done.readings)
}

fn with_analysis(task: Task, reading: Reading, text: &Rollout) -> Result<Reading> {
    let analysis = task.codec.tokenizer().decode(&text.free_tokens())?;
    let first_line = analysis.lines().next().unwrap_or_default();
    Ok(reading.after(
        first_line.trim().to_owned(),
        Some(text.decisions.len()),
        mean(text.entropies.iter().copied().map(f64::from)),
    ))
}

fn written(task: Task, text: &Rollout) -> Result<Reading> {
    let answer = FreeText::decode(text, task.codec.tokenizer())?.answer()?;
    Ok(Reading::written(
        answer.verdict,
        answer.analysis,
        answer.usage,
    ))
}

/// Hands each job its share of the readings, which are in the order of all their prompts.
fn deal(
    jobs: &[Job],
    readings: impl IntoIterator<Item = Result<Reading>>,
    kept: impl IntoIterator<Item = Option<Prefix>>,
) -> Vec<Done> {
    let mut readings = readings.into_iter();
    let done = |(job, kept): (&Job, _)| Done {
        readings: readings.by_ref().take(job.prompts.len()).collect(),
        kept,
    };
    jobs.iter().zip(kept).map(done).collect()
}
