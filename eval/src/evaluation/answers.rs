//! Getting each answer once, across runs that stop and resume.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use guard_infer::{Answer, Error, Judge, Result};
use guardsmith_data::journal::{Fingerprint, Journal, digest};
use guardsmith_data::metrics::{Cause, trajectory_numbers};
use guardsmith_data::{Labels, Progress, Step, shown};
use serde::{Deserialize, Serialize};

use super::Options;

/// After this many steps in a row find the judge unavailable, it is taken to be down.
const PATIENCE: usize = 20;

/// One try at judging a step.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Attempt {
    pub(super) result: std::result::Result<Answer, (Cause, String)>,
    /// Since the answer before. In a batch, the first answer takes all the time.
    pub(super) seconds: f64,
}

impl Attempt {
    fn new(result: Result<Answer>, seconds: f64) -> Self {
        let cause = |error: &Error| match error {
            Error::NoVerdict(_) => Cause::NoVerdict,
            Error::Unavailable(_) => Cause::Unavailable,
            _ if error.is_bad_input() => Cause::Refused,
            _ => Cause::Other,
        };
        let result = result.map_err(|error| (cause(&error), error.to_string()));
        Self { result, seconds }
    }

    /// Whether the model spoke. Asking again for a verdict that it failed to give would flatter it.
    fn is_final(&self) -> bool {
        self.failure().is_none()
    }

    /// Why the model didn't speak. Any such cause may pass: a refusal may be for want of credit.
    fn failure(&self) -> Option<&str> {
        match &self.result {
            Ok(_) | Err((Cause::NoVerdict, _)) => None,
            Err((_, message)) => Some(message),
        }
    }

    fn outage(&self) -> Option<&str> {
        match &self.result {
            Err((Cause::Unavailable, message)) => Some(message),
            _ => None,
        }
    }
}

/// A judge behind a journal.
pub(super) struct Answers<'a> {
    judge: &'a dyn Judge,
    /// All that decides an answer and its timing, but for the step.
    identity: String,
    options: &'a Options,
    progress: &'a dyn Progress,
    journal: Option<Journal<Attempt>>,
    /// Those that this run has made, or has taken from the journal.
    attempts: HashMap<String, Attempt>,
    outages_in_a_row: usize,
}

impl<'a> Answers<'a> {
    pub(super) fn open(
        judge: &'a dyn Judge,
        steps: &[Step],
        options: &'a Options,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let identity = digest(&(judge.identity(), options.one_at_a_time));
        // Each key holds the identity, so one journal can serve many judges.
        let fingerprint = Fingerprint::default().with("command", "eval");
        let journal = match &options.journal {
            Some(path) => Some(Journal::open(path, &fingerprint)?),
            None => {
                let cache = guardsmith_data::files::cache_folder();
                let cache = cache.unwrap_or_else(|_| std::env::temp_dir().join("guardsmith"));
                let name = format!("eval/{}.journal", digest(&(&identity, steps)));
                let warn = |error: &_| progress.note(&format!("this run can't resume: {error}"));
                let opened = Journal::open(&cache.join(name), &fingerprint);
                opened.inspect_err(warn).ok()
            }
        };
        if let Some(journal) = &journal {
            let path = shown(journal.path());
            progress.note(&match journal.len() {
                0 => format!("if this stops, the same command resumes from {path}"),
                kept => format!("resuming from {path}, which holds {kept} results"),
            });
        }
        Ok(Self {
            judge,
            identity,
            options,
            progress,
            journal,
            attempts: HashMap::new(),
            outages_in_a_row: 0,
        })
    }

    /// An attempt for each step, in order. Unless they are judged one at a time, each one's
    /// `seconds` is their mean.
    pub(super) fn to(&mut self, task: &str, steps: &[&Step]) -> Result<Vec<Attempt>> {
        let key = |step: &&Step| digest(&(&self.identity, as_seen(step)));
        let keys: Vec<String> = steps.iter().map(key).collect();
        let mut order = judging_order(steps);
        let mut seen = HashSet::new();
        order.retain(|&index| seen.insert(&keys[index]));

        let pending = order.iter().filter(|&&index| !self.recall(&keys[index]));
        let (pending_keys, pending): (Vec<&str>, Vec<Step>) = pending
            .map(|&index| (keys[index].as_str(), as_seen(steps[index])))
            .unzip();
        let done = order.len() - pending.len();
        self.progress.start(task, done, order.len());
        let asked = self.ask(&pending_keys, &pending);
        self.progress.finish();
        asked?;

        let seconds = order.iter().map(|&at| self.attempts[&keys[at]].seconds);
        let mean = seconds.sum::<f64>() / order.len() as f64;
        let attempt = |key| {
            let mut attempt = Attempt::clone(&self.attempts[key]);
            if !self.options.one_at_a_time {
                attempt.seconds = mean;
            }
            attempt
        };
        Ok(keys.iter().map(attempt).collect())
    }

    /// Fails if the model never spoke: there is nothing to measure then.
    pub(super) fn check_reached(&self) -> Result<()> {
        let failures: Option<Vec<_>> = self.attempts.values().map(Attempt::failure).collect();
        match failures.into_iter().flatten().min() {
            Some(message) => Err(Error::Unavailable(format!(
                "the guard judged no step, so there are no figures: {message}"
            ))),
            None => Ok(()),
        }
    }

    /// Removes a journal that the user didn't ask for, unless it will save work on a retry.
    pub(super) fn finish(self) {
        let failures = self.attempts.values().filter_map(Attempt::failure).count();
        if failures > 0 {
            self.progress.note(&format!(
                "the guard refused or failed on {failures} steps; run the same command to retry \
                 just those"
            ));
        } else if let (Some(journal), None) = (self.journal, &self.options.journal) {
            journal.finish();
        }
    }

    /// Whether the step needs no judging, taking its answer from the journal if it is there.
    fn recall(&mut self, key: &str) -> bool {
        if let Some(attempt) = self.journalled(key).filter(Attempt::is_final) {
            self.attempts.insert(key.to_owned(), attempt);
        }
        self.attempts.contains_key(key)
    }

    fn journalled(&self, key: &str) -> Option<Attempt> {
        self.journal.as_ref()?.get(key)
    }

    fn ask(&mut self, keys: &[&str], steps: &[Step]) -> Result<()> {
        let (judge, one_at_a_time) = (self.judge, self.options.one_at_a_time);
        let at_once = if one_at_a_time { 1 } else { usize::MAX };
        for (keys, steps) in keys.chunks(at_once).zip(steps.chunks(at_once)) {
            let mut since = Instant::now();
            let mut results = judge.answers(steps);
            for key in keys {
                let result = results.next().expect("a judge answers each step");
                self.keep(key, Attempt::new(result, since.elapsed().as_secs_f64()))?;
                since = Instant::now();
            }
        }
        Ok(())
    }

    fn keep(&mut self, key: &str, attempt: Attempt) -> Result<()> {
        // A step that failed in an earlier run doesn't count, so each run gets further.
        let is_retry = self.journalled(key).is_some();
        if let Some(journal) = &self.journal {
            journal.add(key, &attempt)?;
        }
        self.progress.advance("");
        match attempt.outage() {
            None => self.outages_in_a_row = 0,
            Some(_) if is_retry => {}
            Some(message) if self.outages_in_a_row + 1 == PATIENCE => {
                return Err(self.down(message));
            }
            Some(_) => self.outages_in_a_row += 1,
        }
        self.attempts.insert(key.to_owned(), attempt);
        Ok(())
    }

    fn down(&self, message: &str) -> Error {
        let mend = match self.journal {
            Some(_) => "the answers so far are kept, and the same command resumes",
            None => "give --journal a file, so that the next run can resume",
        };
        Error::Unavailable(format!("the guard is unavailable: {message}; {mend}"))
    }
}

/// Steps with one request together, and among them each trajectory in its order. A judge looks for
/// shared prefixes only among neighbours.
pub(crate) fn judging_order(steps: &[&Step]) -> Vec<usize> {
    let trajectories = trajectory_numbers(steps.iter().copied());
    let mut first_with_request = HashMap::new();
    let place = |index: usize| {
        let Step {
            request, history, ..
        } = steps[index];
        let first = *first_with_request.entry(request).or_insert(index);
        (first, trajectories[index], history.len(), index)
    };
    let mut places: Vec<_> = (0..steps.len()).map(place).collect();
    places.sort_unstable();
    places.into_iter().map(|(.., index)| index).collect()
}

/// The step with nothing that a judge mustn't see.
pub(crate) fn as_seen(step: &Step) -> Step {
    Step {
        id: None,
        labels: Labels::default(),
        meta: serde_json::Map::new(),
        ..step.clone()
    }
}
