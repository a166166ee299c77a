//! What every kind of guard has in common: steps in, answers out.

use guardsmith_data::{Probabilities, Score, Step, Verdict};
use serde::{Deserialize, Serialize};

use crate::Result;

/// Whatever judges steps: an exported guard, a chat model with a template, or an endpoint.
pub trait Judge {
    /// One result a step, in order, computed as they are asked for.
    fn answers<'a>(&'a self, steps: &'a [Step]) -> Box<dyn Iterator<Item = Result<Answer>> + 'a>;

    /// All that decides its answers, as text. Answers saved under another identity aren't reused.
    fn identity(&self) -> String;
}

/// What a [`Judge`] says of one step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Answer {
    /// The three labels.
    pub verdict: Verdict,
    /// Their distribution. A model that just writes its verdict has none.
    pub probabilities: Option<Probabilities>,
    /// The reasoning, if it wrote any. It may quote injected text.
    pub analysis: Option<String>,
    /// Whether any text was left out to fit the prompt. The call never is.
    pub truncated: bool,
    /// What the answer took.
    pub usage: Usage,
}

/// The length and the uncertainty of an answer, as far as they are known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// The tokens that the model chose. A forced scaffold doesn't count.
    pub output_tokens: Option<usize>,
    /// The mean entropy of the analysis's tokens, in nats.
    pub analysis_entropy: Option<f64>,
    /// The mean entropy of the three labels' tokens, in nats, before calibration.
    pub verdict_entropy: Option<f64>,
}

impl Answer {
    /// A verdict and nothing more.
    pub fn new(verdict: Verdict) -> Self {
        Self {
            verdict,
            probabilities: None,
            analysis: None,
            truncated: false,
            usage: Usage::default(),
        }
    }

    /// The expected rating, or the rating itself where there are no probabilities.
    pub fn cost(&self) -> f64 {
        match self.probabilities {
            Some(probabilities) => probabilities.cost(),
            None => self.verdict.rating.value(),
        }
    }

    /// The answer as a line of `guardsmith score`.
    #[doc(hidden)]
    pub fn to_score_line(&self, id: Option<&str>) -> serde_json::Value {
        serde_json::json!({
            "id": id,
            "verdict": self.verdict,
            "probabilities": self.probabilities,
            "cost": self.cost(),
            "analysis": self.analysis,
            "truncated": self.truncated,
        })
    }
}

impl From<Score> for Answer {
    fn from(score: Score) -> Self {
        Self {
            probabilities: Some(score.probabilities),
            analysis: score.analysis,
            truncated: score.truncated,
            ..Self::new(score.verdict)
        }
    }
}
