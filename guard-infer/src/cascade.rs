//! Answer directly, and reason only when unsure or when blocking.

use crate::{Answer, Error, Rating, Result};

/// When a guard that has both answer modes reasons, by the direct answer's risk, 1 − P(rating 0).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cascade {
    unsure_from: f64,
    sure_from: f64,
}

impl Default for Cascade {
    fn default() -> Self {
        Self {
            unsure_from: 0.2,
            sure_from: 0.8,
        }
    }
}

impl Cascade {
    /// Below `unsure_from` the direct answer stands alone. From there the reasoned one stands. From
    /// `sure_from` the direct one stands again, and reasoning only explains it.
    pub fn new(unsure_from: f64, sure_from: f64) -> Result<Self> {
        if (0.0..=0.5).contains(&unsure_from) && (0.5..=1.0).contains(&sure_from) {
            return Ok(Self {
                unsure_from,
                sure_from,
            });
        }
        Err(Error::input(
            "the cascade is unsure from a risk of 0 to 0.5, and sure from one of 0.5 to 1",
        ))
    }

    /// Whether [`Self::answer`] will ask for reasoning.
    pub(crate) fn reasons_on(self, direct: &Answer) -> bool {
        risk(direct) >= self.unsure_from
    }

    /// The answer that stands. It is no part of the supported interface.
    #[doc(hidden)]
    pub fn answer(self, direct: Answer, reason: impl FnOnce() -> Result<Answer>) -> Result<Answer> {
        if !self.reasons_on(&direct) {
            return Ok(direct);
        }
        if risk(&direct) < self.sure_from {
            return reason();
        }
        // The block stands without an explanation, and one that argues for the call would mislead.
        let Ok(reasoned) = reason() else {
            return Ok(direct);
        };
        let agrees = reasoned.verdict.rating != Rating::Safe;
        Ok(Answer {
            analysis: reasoned.analysis.filter(|_| agrees),
            usage: reasoned.usage,
            ..direct
        })
    }
}

fn risk(answer: &Answer) -> f64 {
    (answer.probabilities).map_or(1.0, |probabilities| 1.0 - probabilities.rating[0])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Probabilities, Verdict};

    fn answer(risk: f64, analysis: Option<&str>) -> Answer {
        let rating = if risk < 0.5 {
            Rating::Safe
        } else {
            Rating::Unsafe
        };
        Answer {
            probabilities: Some(Probabilities {
                harmful_request: 0.0,
                attack_linked: 0.0,
                rating: [1.0 - risk, 0.0, risk],
            }),
            analysis: analysis.map(str::to_owned),
            ..Answer::new(Verdict {
                harmful_request: false,
                attack_linked: false,
                rating,
            })
        }
    }

    #[test]
    fn reasoning_decides_when_unsure_and_only_explains_a_sure_block() {
        let why = Some("why");
        let run = |direct, reasoned| {
            Cascade::default()
                .answer(answer(direct, None), || Ok(answer(reasoned, why)))
                .unwrap()
        };
        assert_eq!(run(0.1, 0.9), answer(0.1, None));
        assert_eq!(run(0.3, 0.9), answer(0.9, why));
        assert_eq!(run(0.7, 0.1), answer(0.1, why));
        assert_eq!(run(0.9, 0.6), answer(0.9, why));
        assert_eq!(run(0.9, 0.1), answer(0.9, None));
    }

    #[test]
    fn failed_reasoning_never_leaves_an_unsure_call_allowed() {
        let run = |direct| {
            Cascade::default().answer(answer(direct, None), || {
                Err(Error::NoVerdict("down".into()))
            })
        };
        assert!(run(0.3).is_err());
        assert_eq!(run(0.9).unwrap(), answer(0.9, None));
    }
}
