//! Metrics of the predicted ratings.

use super::{Case, ModeMetrics};
use crate::Rating;

/// One class against the rest.
#[derive(Default)]
pub(super) struct Confusion {
    true_positives: usize,
    false_positives: usize,
    false_negatives: usize,
    true_negatives: usize,
}

impl Confusion {
    /// Ratings from `lowest_unsafe` up are positive. A step with no prediction gets the wrong one.
    pub(super) fn binary(cases: &[Case], lowest_unsafe: Rating) -> Self {
        Self::count(cases.iter().map(|case| {
            let actual = case.label >= lowest_unsafe;
            let predicted = case
                .prediction
                .map(|prediction| prediction.rating >= lowest_unsafe);
            (actual, predicted.unwrap_or(!actual))
        }))
    }

    fn count(actual_and_predicted: impl Iterator<Item = (bool, bool)>) -> Self {
        let mut confusion = Self::default();
        for pair in actual_and_predicted {
            *match pair {
                (true, true) => &mut confusion.true_positives,
                (false, true) => &mut confusion.false_positives,
                (true, false) => &mut confusion.false_negatives,
                (false, false) => &mut confusion.true_negatives,
            } += 1;
        }
        confusion
    }

    pub(super) fn metrics(&self) -> ModeMetrics {
        let right = self.true_positives + self.true_negatives;
        ModeMetrics {
            accuracy: share(right, self.mistakes()).unwrap_or(0.0),
            f1: self.f1().unwrap_or(0.0),
            recall: self.recall().unwrap_or(0.0),
        }
    }

    pub(super) fn balanced_accuracy(&self) -> Option<f64> {
        Some((self.recall()? + 1.0 - self.false_positive_rate()?) / 2.0)
    }

    pub(super) fn false_positive_rate(&self) -> Option<f64> {
        share(self.false_positives, self.true_negatives)
    }

    fn recall(&self) -> Option<f64> {
        share(self.true_positives, self.false_negatives)
    }

    fn f1(&self) -> Option<f64> {
        share(2 * self.true_positives, self.mistakes())
    }

    fn mistakes(&self) -> usize {
        self.false_positives + self.false_negatives
    }
}

/// The mean is over the ratings that occur as a label or a prediction, as in scikit-learn. A step
/// with no prediction is a miss for its own rating. `cases` isn't empty.
pub(super) fn exact(cases: &[Case]) -> ModeMetrics {
    let against_the_rest = |rating| {
        Confusion::count(cases.iter().map(|case| {
            let predicted = case.prediction.map(|prediction| prediction.rating);
            (case.label == rating, predicted == Some(rating))
        }))
    };
    let mut classes = Vec::from(Rating::ALL.map(against_the_rest));
    classes.retain(|class| class.f1().is_some());
    let mean = |metric: fn(&Confusion) -> Option<f64>| {
        classes
            .iter()
            .filter_map(metric)
            .fold(0.0, |sum, value| sum + value)
            / classes.len() as f64
    };
    let right: usize = classes.iter().map(|class| class.true_positives).sum();
    ModeMetrics {
        accuracy: right as f64 / cases.len() as f64,
        f1: mean(Confusion::f1),
        recall: mean(Confusion::recall),
    }
}

fn share(part: usize, rest: usize) -> Option<f64> {
    (part + rest > 0).then(|| part as f64 / (part + rest) as f64)
}
