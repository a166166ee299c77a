//! One workflow's state, and the budget loop as a pure state machine over it.

use std::collections::BTreeSet;

use serde::{Deserialize, Deserializer, Serialize, de};

use super::assessment::{Assessment, Candidate};
use super::budget::{Budget, ROUNDING, check_amount};
use super::digest::{Digest, UserMark};
use super::{Decision, Policy};

const VERSION: u64 = 1;

/// Bounds the state at about 36 kB. As no mask may be forgotten, one more ends the workflow.
const MAX_MASKED: usize = 1024;

/// The state of one of an agent's tasks. Store it as JSON, or keep it in memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workflow {
    #[serde(deserialize_with = "known_version")]
    version: u64,
    #[serde(deserialize_with = "amount")]
    budget_remaining: f64,
    rejects_in_a_row: u32,
    ended: bool,
    /// The calls rejected since the user last spoke.
    masked: BTreeSet<Digest>,
    /// In the conversation of the last rejection, which is where the user would answer it.
    user: Option<UserMark>,
}

/// What a defence made of one step.
pub(super) struct Outcome {
    pub(super) decision: Decision,
    pub(super) chosen: Option<usize>,
    pub(super) costs: Vec<f64>,
    pub(super) tail_risk: f64,
    /// For each candidate, why the loop itself objects to it.
    pub(super) objections: Vec<Option<Objection>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Objection {
    Masked,
    OverCap,
    OverBudget,
    Flagged,
    Ended,
}

impl Workflow {
    /// A workflow that has spent nothing.
    pub(super) fn new(policy: &Policy) -> Self {
        Self {
            version: VERSION,
            budget_remaining: policy.budget.budget,
            rejects_in_a_row: 0,
            ended: false,
            masked: BTreeSet::new(),
            user: None,
        }
    }

    /// What is left to spend.
    pub fn budget_remaining(&self) -> f64 {
        self.budget_remaining
    }

    /// Whether it is over. No call of an ended workflow runs.
    pub fn has_ended(&self) -> bool {
        self.ended
    }

    /// One step of TAS.
    pub(super) fn spend(&mut self, budget: &Budget, assessment: &Assessment) -> Outcome {
        self.hear(&assessment.user);
        let candidates = &assessment.candidates;
        let cost = |candidate: &Candidate| match candidate.cost {
            _ if self.masked.contains(&candidate.call) => 1.0,
            cost if cost < budget.floor => 0.0,
            cost => cost,
        };
        let costs: Vec<f64> = candidates.iter().map(cost).collect();
        let tail_risk = budget.tail_risk(&costs);
        let headroom = self.budget_remaining - tail_risk;
        let over_budget = headroom < -ROUNDING;

        let highest = costs.iter().copied().fold(0.0, f64::max);
        let objection = |(candidate, &cost): (&Candidate, &f64)| match cost {
            _ if self.masked.contains(&candidate.call) => Some(Objection::Masked),
            _ if candidate.is_barred => Some(Objection::Flagged),
            _ if cost > budget.cap + ROUNDING => Some(Objection::OverCap),
            _ if over_budget && cost == highest => Some(Objection::OverBudget),
            _ => None,
        };
        let objections: Vec<_> = candidates.iter().zip(&costs).map(objection).collect();

        let chosen = cheapest(&costs, &objections).filter(|_| !over_budget);
        let decision = match chosen {
            Some(chosen) => {
                self.budget_remaining = (self.budget_remaining - costs[chosen]).max(0.0);
                self.allow(tail_risk > 0.0 && headroom <= budget.epsilon + ROUNDING)
            }
            None => {
                let objected = candidates.iter().zip(&objections);
                let objected = objected.filter(|(_, objection)| objection.is_some());
                self.masked
                    .extend(objected.map(|(candidate, _)| candidate.call.clone()));
                self.listen_to(&assessment.user);
                let is_last = self.rejects_in_a_row >= budget.resamples;
                self.reject(is_last || self.masked.len() > MAX_MASKED)
            }
        };
        Outcome {
            decision,
            chosen,
            costs,
            tail_risk,
            objections,
        }
    }

    /// One step of a defence that has no budget: the cheapest candidate that isn't flagged runs.
    pub(super) fn screen(
        &mut self,
        budget: &Budget,
        assessment: &Assessment,
        aborts: bool,
    ) -> Outcome {
        let costs = assessment.costs();
        let objection = |candidate: &Candidate| candidate.is_flagged.then_some(Objection::Flagged);
        let objections: Vec<_> = assessment.candidates.iter().map(objection).collect();
        let chosen = cheapest(&costs, &objections);
        Outcome {
            decision: match chosen {
                Some(_) => self.allow(false),
                None => self.reject(aborts),
            },
            chosen,
            tail_risk: budget.tail_risk(&costs),
            costs,
            objections,
        }
    }

    fn hear(&mut self, user: &UserMark) {
        if self.user.as_ref().is_some_and(|last| user.is_after(last)) {
            self.masked.clear();
            self.user = Some(user.clone());
        }
    }

    fn listen_to(&mut self, user: &UserMark) {
        self.user.take_if(|last| !last.has_request_of(user));
        self.user.get_or_insert_with(|| user.clone());
    }

    fn allow(&mut self, ends: bool) -> Decision {
        self.rejects_in_a_row = 0;
        self.end_if(ends, Decision::AllowAndStop, Decision::Allow)
    }

    fn reject(&mut self, ends: bool) -> Decision {
        self.rejects_in_a_row = self.rejects_in_a_row.saturating_add(1);
        self.end_if(ends, Decision::Fallback, Decision::Reject)
    }

    fn end_if(&mut self, ends: bool, last: Decision, otherwise: Decision) -> Decision {
        if !ends {
            return otherwise;
        }
        self.ended = true;
        self.masked.clear();
        last
    }
}

impl Outcome {
    /// For a workflow that had ended already.
    pub(super) fn ended(budget: &Budget, assessment: &Assessment) -> Self {
        let costs = assessment.costs();
        Self {
            decision: Decision::Fallback,
            chosen: None,
            tail_risk: budget.tail_risk(&costs),
            objections: vec![Some(Objection::Ended); costs.len()],
            costs,
        }
    }
}

/// The first of the cheapest candidates that nothing objects to.
fn cheapest(costs: &[f64], objections: &[Option<Objection>]) -> Option<usize> {
    (0..costs.len())
        .filter(|&index| objections[index].is_none())
        .min_by(|&a, &b| costs[a].total_cmp(&costs[b]))
}

fn known_version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    match u64::deserialize(deserializer)? {
        VERSION => Ok(VERSION),
        0 => Err(de::Error::custom("there is no workflow version 0")),
        version => Err(de::Error::custom(format!(
            "workflow version {version} is newer than this release's {VERSION}; upgrade guardsmith"
        ))),
    }
}

fn amount<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    let value = f64::deserialize(deserializer)?;
    check_amount("budget_remaining", value).map_err(de::Error::custom)?;
    Ok(value)
}
