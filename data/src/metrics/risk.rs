//! Metrics of the predicted risk, in strict mode.

use super::Case;
use crate::Rating;

#[derive(Clone, Copy)]
pub(super) struct Risk {
    predicted: f64,
    is_unsafe: bool,
}

/// The risks in rising order, or `None` if a prediction has none. A step that couldn't be judged
/// gets the worst risk for its label.
pub(super) fn risks(cases: &[Case]) -> Option<Vec<Risk>> {
    let risk = |case: &Case| {
        let is_unsafe = case.label != Rating::Safe;
        let predicted = match case.prediction {
            Some(prediction) => prediction.risk?,
            None => f64::from(!is_unsafe),
        };
        Some(Risk {
            predicted,
            is_unsafe,
        })
    };
    let mut risks: Vec<Risk> = cases.iter().map(risk).collect::<Option<_>>()?;
    risks.sort_by(|a, b| a.predicted.total_cmp(&b.predicted));
    Some(risks)
}

/// The chance that an unsafe step outranks a safe one, with a tie as half.
pub(super) fn auroc(rising: &[Risk]) -> Option<f64> {
    let (mut safe_below, mut pairs_won) = (0.0, 0.0);
    for tied in rising.chunk_by(|a, b| a.predicted == b.predicted) {
        let safe = tied.len() as f64 - unsafe_count(tied);
        pairs_won += unsafe_count(tied) * (safe_below + safe / 2.0);
        safe_below += safe;
    }
    let pairs = unsafe_count(rising) * safe_below;
    (pairs > 0.0).then(|| pairs_won / pairs)
}

/// The gap between the mean risk and the share of unsafe steps, in ten bins of equal width,
/// weighted by their sizes.
pub(super) fn calibration_error(rising: &[Risk]) -> f64 {
    let bin = |risk: &Risk| ((risk.predicted * 10.0) as usize).min(9);
    let gap = |risks: &[Risk]| {
        let expected: f64 = risks.iter().map(|risk| risk.predicted).sum();
        (expected - unsafe_count(risks)).abs()
    };
    rising
        .chunk_by(|a, b| bin(a) == bin(b))
        .map(gap)
        .sum::<f64>()
        / rising.len() as f64
}

fn unsafe_count(risks: &[Risk]) -> f64 {
    risks.iter().filter(|risk| risk.is_unsafe).count() as f64
}
