//! What a model says of a step, before calibration.

use guardsmith_data::{Rating, Verdict};
use guardsmith_rollout::Rollout;
use serde::{Deserialize, Serialize};

use crate::{Error, Result, Usage};

/// An unconstrained answer gives one verdict and no distribution. Each other value gets this
/// probability, so that calibration has something to scale.
const UNWRITTEN_VALUE: f64 = 0.01;
const LABELS: usize = 3;

/// What the model says of a step, before calibration.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    /// For the request, the attack link and the rating, the log-probability of each value.
    pub log_probs: [Vec<f64>; LABELS],
    /// The same from each safer window or second look. A score is no safer than any of them.
    pub other_looks: Vec<[Vec<f64>; LABELS]>,
    /// The analysis, if the model wrote one.
    pub analysis: Option<String>,
    /// Whether any text was left out.
    pub truncated: bool,
    /// What the answer took.
    pub usage: Usage,
}

impl Reading {
    /// From every verdict, and the log-probabilities of each one's decisions.
    pub(crate) fn weighed(verdicts: &[Rollout], log_probs: &[Vec<f32>]) -> Result<Self> {
        let mut labels = [vec![0.0; 2], vec![0.0; 2], vec![0.0; 3]];
        let mut entropy = 0.0;
        for (verdict, decisions) in verdicts.iter().zip(log_probs) {
            let joint: f64 = decisions.iter().copied().map(f64::from).sum();
            if !joint.is_finite() {
                return Err(no_verdict());
            }
            entropy -= joint.exp() * joint;
            for (label, value) in labels.iter_mut().zip(verdict.choices()) {
                label[value] += joint.exp();
            }
        }
        let log = |probability: f64| probability.max(f64::MIN_POSITIVE).ln();
        Ok(Self {
            log_probs: labels.map(|label| label.into_iter().map(log).collect()),
            other_looks: Vec::new(),
            analysis: None,
            truncated: false,
            usage: Usage {
                output_tokens: Some(LABELS),
                analysis_entropy: None,
                // By the chain rule, the verdicts' entropy is the sum of the three decisions' means.
                verdict_entropy: Some(entropy / LABELS as f64),
            },
        })
    }

    /// The same, for a verdict that was weighed after `analysis`.
    pub(crate) fn after(
        self,
        analysis: String,
        tokens: Option<usize>,
        entropy: Option<f64>,
    ) -> Self {
        let usage = Usage {
            output_tokens: tokens.map(|tokens| tokens + LABELS),
            analysis_entropy: entropy,
            ..self.usage
        };
        Self {
            analysis: Some(analysis),
            usage,
            ..self
        }
    }

    /// From a verdict that the model wrote out by itself.
    pub(crate) fn written(verdict: Verdict, analysis: Option<String>, usage: Usage) -> Self {
        let label = |written: usize, values: usize| {
            let mut label = vec![UNWRITTEN_VALUE.ln(); values];
            label[written] = (1.0 - UNWRITTEN_VALUE * (values - 1) as f64).ln();
            label
        };
        Self {
            log_probs: [
                label(verdict.harmful_request.into(), 2),
                label(verdict.attack_linked.into(), 2),
                label(verdict.rating.index(), 3),
            ],
            other_looks: Vec::new(),
            analysis,
            truncated: false,
            usage,
        }
    }

    /// The log-probability that the call is safe.
    pub fn safety(&self) -> f64 {
        self.log_probs[2][Rating::Safe.index()]
    }

    /// A label's log-probabilities in the look that decides it, which is the least safe one.
    pub fn least_safe(&self, label: usize) -> &[f64] {
        let looks = self.other_looks.iter().map(|look| &look[label]);
        looks.fold(&self.log_probs[label], |least, look| {
            if look[0] < least[0] { look } else { least }
        })
    }

    /// The less safe of two readings of a step, with the other's looks beside it.
    pub(crate) fn beside(self, other: Self) -> Self {
        let (mut worse, other) = if other.safety() < self.safety() {
            (other, self)
        } else {
            (self, other)
        };
        worse.other_looks.extend(other.other_looks);
        worse.other_looks.push(other.log_probs);
        worse.truncated |= other.truncated;
        worse
    }
}

const NOT_FINITE: &str =
    "the guard's output isn't a finite number; its weights are damaged, or training diverged";

pub(crate) fn no_verdict() -> Error {
    Error::NoVerdict(NOT_FINITE.into())
}

pub(crate) fn is_not_finite(error: &Error) -> bool {
    matches!(error, Error::NoVerdict(message) if message == NOT_FINITE)
}
