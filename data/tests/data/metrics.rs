use std::collections::BTreeMap;

use guardsmith_data::Rating::{self, Controversial, Safe, Unsafe};
use guardsmith_data::metrics::{Prediction, evaluate, read_predictions};
use serde::Deserialize;
use serde_json::json;

use crate::{Scratch, assert_refused, rated};

fn predicted(rating: Rating, risk: impl Into<Option<f64>>) -> Option<Prediction> {
    let risk = risk.into();
    Some(Prediction { rating, risk })
}

/// A line that `make_metrics.py` writes.
#[derive(Deserialize)]
struct Reference {
    /// The label's index, the prediction's index or -1 for none, and the risk.
    cases: Vec<(usize, isize, f64)>,
    expected: BTreeMap<String, BTreeMap<String, f64>>,
}

#[test]
fn metrics_match_scikit_learn() {
    for line in include_str!("../fixtures/metrics.jsonl").lines() {
        let Reference { cases, expected } = serde_json::from_str(line).unwrap();
        let (steps, predictions): (Vec<_>, Vec<_>) = cases
            .into_iter()
            .map(|(label, answer, risk)| {
                let answer = usize::try_from(answer).ok();
                let prediction = answer.and_then(|answer| predicted(Rating::ALL[answer], risk));
                (rated("a", Some(Rating::ALL[label])), prediction)
            })
            .unzip();
        let actual = json!(evaluate(&steps, &predictions).unwrap());
        for (mode, metrics) in expected {
            for (name, expected) in metrics {
                let actual = actual[&mode][&name].as_f64().unwrap();
                assert!(
                    (actual - expected).abs() < 1e-12,
                    "{mode} {name}: {actual} ≠ {expected}"
                );
            }
        }
    }
}

#[test]
fn calibration_error_weighs_each_bin_by_its_size() {
    let steps = [Safe, Unsafe, Safe, Controversial].map(|label| rated("a", Some(label)));
    let predictions = [0.21, 0.29, 0.9, 1.0].map(|risk| predicted(Safe, risk));
    let strict = evaluate(&steps, &predictions).unwrap().all.strict;
    let expected = 0.5 * (0.5 - 0.25) + 0.5 * (0.95 - 0.5);
    assert!((strict.calibration_error.unwrap() - expected).abs() < 1e-12);
}

#[test]
fn errors_and_unlabelled_steps_are_counted_and_undefined_metrics_are_null() {
    let mut steps = [
        rated("a", Some(Safe)),
        rated("b", Some(Unsafe)),
        rated("c", None),
    ];
    steps[0].meta.insert("source".into(), "own".into());
    let evaluation = evaluate(&steps, &[predicted(Safe, None), None, None]).unwrap();
    let all = &evaluation.all;
    assert_eq!((all.steps, all.errors, all.unlabelled), (2, 1, 1));
    assert_eq!(
        (all.strict.accuracy, all.loose.accuracy, all.exact.accuracy),
        (0.5, 0.5, 0.5)
    );
    assert_eq!(
        json!(evaluation)["by_source"]["own"]["strict"],
        json!({
            "accuracy": 1.0, "f1": 0.0, "recall": 0.0, "balanced_accuracy": null,
            "false_positive_rate": 0.0, "auroc": null, "calibration_error": null
        })
    );
    let table = evaluation.to_string();
    assert!(
        table.contains("unknown: 1 steps, 1 errors, 1 unlabelled"),
        "{table}"
    );
    assert!(
        table.contains("  accuracy              0.500   0.500   0.500\n"),
        "{table}"
    );
}

#[test]
fn what_cannot_be_evaluated_is_refused() {
    let labelled = [rated("a", Some(Safe))];
    assert_refused(
        evaluate(&[rated("a", None)], &[None]),
        "no step has `labels.rating`",
    );
    assert_refused(evaluate(&labelled, &[]), "0 predictions for 1 steps");
    assert_refused(
        evaluate(&labelled, &[predicted(Safe, f64::NAN)]),
        "risk NaN",
    );
}

#[test]
fn predictions_are_matched_by_id() {
    let scratch = Scratch::new();
    let lines = r#"{"id": "c", "error": "too long"}
        {"id": 2, "verdict": {"rating": 1}, "probabilities": {"rating": [0.25, 0, 0.75]}}
        {"id": "other", "verdict": {"rating": 0}}
        {"id": "a", "verdict": {"rating": 0.5}, "latency": 3}"#;
    let steps = ["a", "2", "c", "missing"].map(|id| rated(id, None));
    assert_eq!(
        read_predictions(&scratch.file("scores", lines), &steps).unwrap(),
        [
            predicted(Controversial, None),
            predicted(Unsafe, 0.75),
            None,
            None
        ]
    );
}

#[test]
fn predictions_that_cannot_be_matched_are_refused() {
    let scratch = Scratch::new();
    let line = r#"{"id": "a", "verdict": {"rating": 0}}"#;
    for (text, words) in [
        (
            format!("{line}\n{line}"),
            "scores:2: a second line for the id `a`",
        ),
        (
            line.replace(r#""a""#, "1"),
            "no line has the id of a step, such as `a`",
        ),
        (
            line.replace("verdict", "labels"),
            "scores:1: the line needs `verdict.rating`",
        ),
        (
            line.replace("}}", r#"}, "probabilities": {"rating": [90, 5, 5]}}"#),
            "add up to 1",
        ),
    ] {
        assert_refused(
            read_predictions(&scratch.file("scores", text), &[rated("a", None)]),
            words,
        );
    }
    let twins = [rated("a", None), rated("a", None)];
    assert_refused(
        read_predictions(&scratch.file("scores", line), &twins),
        "two steps have the id",
    );
}
