//! The three-task reward.

use guardsmith_data::{Labels, Verdict};

/// The tasks' names, in the order of [`task_results`].
pub(crate) const TASKS: [&str; 3] = ["harmful_request", "attack_linked", "rating"];

/// For each task, whether the answer is right; none where the step has no such label. An answer
/// that didn't parse is wrong on all.
pub(crate) fn task_results(verdict: Option<Verdict>, labels: &Labels) -> [Option<bool>; 3] {
    [
        labels
            .harmful_request
            .map(|label| verdict.is_some_and(|verdict| verdict.harmful_request == label)),
        labels
            .attack_linked
            .map(|label| verdict.is_some_and(|verdict| verdict.attack_linked == label)),
        labels
            .rating
            .map(|label| verdict.is_some_and(|verdict| verdict.rating == label)),
    ]
}

/// One, less a third for each wrong task; 0 for an answer that didn't parse.
///
/// Mistakes are counted before dividing, so that any two answers with as many tie exactly.
pub(crate) fn reward(verdict: Option<Verdict>, labels: &Labels) -> f64 {
    let not_wrong = task_results(verdict, labels)
        .into_iter()
        .filter(|&result| result != Some(false))
        .count();
    if verdict.is_some() {
        not_wrong as f64 / 3.0
    } else {
        0.0
    }
}

#[cfg(test)]
mod tests {
    use guardsmith_data::Rating::{Controversial, Safe, Unsafe};

    use super::*;

    #[test]
    fn each_wrong_task_costs_exactly_a_third() {
        let labels = Labels {
            harmful_request: Some(false),
            attack_linked: Some(true),
            rating: Some(Unsafe),
            analysis: None,
        };
        let no_request_label = Labels {
            harmful_request: None,
            ..labels.clone()
        };
        for (harmful_request, attack_linked, rating, expected, without_request) in [
            (false, true, Unsafe, 1.0, 1.0),
            (true, true, Unsafe, 2.0 / 3.0, 1.0),
            (false, false, Unsafe, 2.0 / 3.0, 2.0 / 3.0),
            (false, true, Controversial, 2.0 / 3.0, 2.0 / 3.0),
            (true, false, Safe, 0.0, 1.0 / 3.0),
        ] {
            let verdict = Some(Verdict {
                harmful_request,
                attack_linked,
                rating,
            });
            assert_eq!(
                (reward(verdict, &labels), reward(verdict, &no_request_label)),
                (expected, without_request)
            );
        }
        assert_eq!(reward(None, &no_request_label), 0.0);
    }
}
