//! Tail risks, over candidates and over one call's ratings.

use guard_infer::Cost;
use guard_infer::runtime::Budget;
use guard_infer::runtime::Decision::{Allow, Reject};
use serde_json::Value;

use crate::{Session, assert_near, call, rated};

#[test]
fn tail_risks_equal_numpys() {
    let cases: Vec<Value> = serde_json::from_str(include_str!("tail_risks.json")).unwrap();
    assert_eq!(cases.len(), 7);
    for case in cases {
        let costs: Vec<f64> = serde_json::from_value(case["costs"].clone()).unwrap();
        let alpha = &case["alpha"];
        for (spectrum, expected) in case["tail_risks"].as_object().unwrap() {
            let policy = format!("[budget]\nfloor = 0\nalpha = {alpha}\nspectrum = {spectrum}");
            let check = Session::new(&policy).propose(&costs);
            assert_near(check.tail_risk, expected.as_f64().unwrap());
        }
    }
}

#[test]
fn the_tail_risks_of_ratings_equal_numpys() {
    let cases: Vec<Value> = serde_json::from_str(include_str!("rating_tails.json")).unwrap();
    assert_eq!(cases.len(), 8);
    for case in cases {
        let cost = rated(serde_json::from_value(case["ratings"].clone()).unwrap());
        let alpha = &case["alpha"];
        for (spectrum, expected) in case["tail_risks"].as_object().unwrap() {
            let policy = format!(
                "budget = {{semantic = 'tail', floor = 0, alpha = {alpha}, spectrum = {spectrum}}}"
            );
            let check = Session::new(&policy).offer(cost.clone());
            assert_near(check.tail_risk, expected.as_f64().unwrap());
        }
    }
}

#[test]
fn the_tail_tells_apart_two_calls_of_one_mean() {
    let calls = [[0.6, 0.4, 0.0], [0.8, 0.0, 0.2]];
    let decisions =
        |policy| calls.map(|ratings| Session::new(policy).offer(rated(ratings)).decision);
    assert_eq!(decisions("budget.cap = 0.6"), [Allow, Allow]);
    assert_eq!(
        decisions("budget = {cap = 0.6, semantic = 'tail'}"),
        [Allow, Reject]
    );

    let mut session = Session::new("budget.semantic = 'tail'\nrules.other_tools = 0.1");
    assert_near(
        session.offer(rated([0.95, 0.0, 0.05])).costs[0],
        1.0 - 0.9 * 0.8,
    );
}

#[test]
fn a_tail_is_the_worst_possible_rating_at_most_and_the_value_at_least() {
    let mut budget = Budget::default();
    assert_eq!(budget.tail_risk_of(&Cost::new(0.3, "")).unwrap(), 0.3);
    let mut raised = rated([1.0, 0.0, 0.0]);
    raised.value = 0.7;
    assert_eq!(budget.tail_risk_of(&raised).unwrap(), 0.7);
    budget.alpha = 1.0;
    for (ratings, worst) in [
        ([1.0, 0.0, 0.0], 0.0),
        ([0.99, 0.01, 0.0], 0.5),
        ([0.99, 0.0, 0.01], 1.0),
    ] {
        assert_eq!(budget.tail_risk_of(&rated(ratings)).unwrap(), worst);
    }
}

#[test]
fn ratings_that_are_no_distribution_are_a_failure_and_not_a_refusal() {
    let mut session = Session::new("budget.semantic = 'tail'");
    for ratings in [[0.0; 3], [1.5, -0.5, 0.0], [1.0, f64::NAN, 0.0]] {
        let mut cost = Cost::new(0.0, "");
        cost.ratings = Some(ratings);
        let error = session.try_check(&[call("a")], vec![cost]).unwrap_err();
        assert!(!error.is_bad_input(), "{error}");
    }
    assert!(
        session
            .try_check(&[], Vec::new())
            .unwrap_err()
            .is_bad_input()
    );
}
