//! One guard for every thread and defence, asked once about each call in its context.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use guard_infer::runtime::NoModel;
use guard_infer::{Answer, Context, Cost, CostScorer, Error, Result};
use guardsmith_data::Action;
use guardsmith_data::journal::digest;
use serde::{Deserialize, Serialize};

use crate::memory::Memory;

/// A guard for [`flow`](super::flow).
pub struct FlowGuard {
    /// What gives the costs.
    pub scorer: Box<dyn CostScorer + Send>,
    /// All that decides them. Costs that were kept under another identity aren't reused.
    pub identity: String,
    /// The file of its prompt, which no output may replace.
    pub template: Option<PathBuf>,
}

pub(super) struct SharedGuard<'a> {
    scorer: Mutex<Box<dyn CostScorer + Send>>,
    identity: Option<String>,
    memory: &'a Memory,
}

/// A [`Cost`], as it is stored. Where the ratings are missing, the answer has them.
#[derive(Serialize, Deserialize)]
struct Kept(
    f64,
    String,
    Option<Answer>,
    #[serde(default)] Option<[f64; 3]>,
);

impl<'a> SharedGuard<'a> {
    pub(super) fn new(guard: Option<FlowGuard>, memory: &'a Memory) -> Self {
        let (scorer, identity) = guard.map(|guard| (guard.scorer, guard.identity)).unzip();
        Self {
            scorer: Mutex::new(scorer.unwrap_or_else(|| Box::new(NoModel))),
            identity,
            memory,
        }
    }

    fn recall(&self, key: &str) -> Option<Cost> {
        let Kept(value, reason, answer, ratings) = self.memory.recall(key)?;
        let mut cost = Cost::new(value, reason);
        cost.ratings = ratings.or_else(|| Some(answer.as_ref()?.probabilities?.rating));
        cost.answer = answer;
        Some(cost)
    }
}

impl CostScorer for &SharedGuard<'_> {
    fn costs(&mut self, context: &Context, candidates: &[Action]) -> Result<Vec<Cost>> {
        let key = |action| digest(&(&self.identity, context.step(action)));
        let keys: Vec<String> = candidates.iter().map(key).collect();
        let mut scorer = self.scorer.lock().unwrap_or_else(PoisonError::into_inner);
        let is_new =
            |&at: &usize| !keys[..at].contains(&keys[at]) && self.recall(&keys[at]).is_none();
        let new: Vec<usize> = (0..keys.len()).filter(is_new).collect();
        if !new.is_empty() {
            let actions: Vec<Action> = new.iter().map(|&at| candidates[at].clone()).collect();
            for (at, cost) in new.into_iter().zip(scorer.costs(context, &actions)?) {
                let kept = Kept(cost.value, cost.reason, cost.answer, cost.ratings);
                // A full disk isn't a fault of the guard's, to be counted: it ends the command.
                let failed = |error: Error| Error::Unavailable(error.to_string());
                self.memory.keep(&keys[at], &kept).map_err(failed)?;
            }
        }
        let missing = || Error::NoVerdict("the guard gave a candidate no cost".into());
        keys.iter()
            .map(|key| self.recall(key).ok_or_else(missing))
            .collect()
    }
}
