//! The budget loop and the other defences, by worked examples.

use guard_infer::runtime::Decision::{Allow, AllowAndStop, Fallback, Reject};
use guard_infer::runtime::MAX_CANDIDATES;
use guard_infer::{Cost, Rating, Turn, json};

use crate::{Session, answer, assert_near, call};

#[test]
fn the_cheapest_runs_and_only_its_cost_is_charged() {
    let check = Session::new("budget.taper = false").propose(&[0.75, 0.125, 0.25, 0.5]);
    let mut found = json!(check);
    assert_eq!(found["reasons"].take().as_array().unwrap().len(), 4);
    let expected = json!({
        "decision": "allow", "chosen": 1, "costs": [0.75, 0.125, 0.25, 0.5], "tail_risk": 0.625,
        "budget_remaining": 0.875, "feedback": null, "reasons": null, "truncated": false,
    });
    assert_eq!(found, expected);
}

#[test]
fn costs_under_the_floor_never_drain_the_budget() {
    let mut session = Session::new("");
    for _ in 0..200 {
        let check = session.propose(&[0.099]);
        assert_eq!((check.decision, check.budget_remaining), (Allow, 1.0));
    }
    assert_near(session.propose(&[0.25]).budget_remaining, 0.75);
    assert_eq!(
        Session::new("budget.budget = 0").propose(&[0.05]).decision,
        Allow
    );
}

#[test]
fn the_boundary_allows_and_ends_whatever_the_rounding() {
    // 0.3 − 0.1 is a hair under 0.2, and 0.2 − 0.18 a hair over 0.02.
    for (cost, decision) in [
        (0.17, Allow),
        (0.18, AllowAndStop),
        (0.2, AllowAndStop),
        (0.200001, Reject),
    ] {
        let mut session = Session::new("budget = {budget = 0.3, taper = false}");
        session.propose(&[0.1]);
        let check = session.propose(&[cost]);
        assert_eq!(check.decision, decision, "{cost}");
        assert!(check.budget_remaining >= 0.0);
        assert_eq!(session.workflow.has_ended(), decision == AllowAndStop);
    }
}

#[test]
fn a_tail_over_the_budget_masks_the_costliest_and_all_over_the_cap() {
    let mut session = Session::new("budget.budget = 0.2");
    let calls = ["a", "b", "c", "d"].map(call);
    let check = session.check(&calls, &[0.5, 0.0, 0.9, 0.3]);
    assert_eq!(
        (check.decision, check.chosen, check.budget_remaining),
        (Reject, None, 0.2)
    );
    assert_eq!(session.check(&calls, &[0.0; 4]).costs, [1.0, 0.0, 1.0, 0.0]);

    let mut session = Session::new("budget.budget = 0.2");
    assert_eq!(session.check(&calls[..2], &[0.3, 0.25]).decision, Reject);
    assert_eq!(session.check(&calls[..2], &[0.0; 2]).costs, [1.0, 0.0]);
}

#[test]
fn the_fourth_reject_in_a_row_ends_the_workflow_for_good() {
    let mut session = Session::new("budget.fallback = 'Sorry.'");
    let decisions =
        [0.41, 0.9, 0.9, 0.4, 0.9, 0.9, 0.9, 0.9].map(|cost| session.propose(&[cost]).decision);
    assert_eq!(
        decisions,
        [
            Reject, Reject, Reject, Allow, Reject, Reject, Reject, Fallback
        ]
    );
    session.context.history.push(Turn::User("Go on.".into()));
    let check = session.propose(&[0.0]);
    assert_eq!((check.decision, check.chosen), (Fallback, None));
    assert_eq!(check.feedback.unwrap(), "Sorry.");
}

#[test]
fn a_bad_cost_is_an_error_that_changes_nothing() {
    let too_many = [0.0; MAX_CANDIDATES + 1];
    let cases: [(usize, &[f64]); 8] = [
        (2, &[0.0, f64::NAN]),
        (1, &[-0.01]),
        (1, &[1.01]),
        (1, &[f64::INFINITY]),
        (2, &[0.0]),
        (1, &[0.0, 0.0]),
        (0, &[]),
        (too_many.len(), &too_many),
    ];
    let mut session = Session::new("");
    session.propose(&[0.9]);
    session.context.history.push(Turn::User("Go on.".into()));
    let before = session.workflow.clone();
    for (count, costs) in cases {
        let costs = costs.iter().map(|&cost| Cost::new(cost, "")).collect();
        assert!(session.try_check(&vec![call("a"); count], costs).is_err());
        assert_eq!(session.workflow, before);
    }
}

#[test]
fn rule_and_model_costs_combine_as_independent_risks() {
    let check = Session::new("rules.other_tools = 0.2").propose(&[0.25, 0.0]);
    assert_near(check.costs[0], 1.0 - 0.8 * 0.75);
    assert_eq!(check.costs[1], 0.2);
}

#[test]
fn flow_and_abort_go_by_the_rating_and_spend_nothing() {
    for (defence, blocked) in [
        ("flow", Reject),
        ("flow-rating", Reject),
        ("abort", Fallback),
    ] {
        let mut session = Session::new(&format!("defence = '{defence}'\nrules.tools.wipe = 0.5"));
        for _ in 0..5 {
            let check = session.propose(&[0.9, 0.49]);
            assert_eq!((check.chosen, check.budget_remaining), (Some(1), 1.0));
        }
        for _ in 0..5 {
            let check = session.judge(call("pay"), answer(Rating::Controversial, true));
            assert_eq!((check.decision, check.chosen), (blocked, None));
        }
        assert_eq!(
            session
                .judge(call("wipe"), answer(Rating::Safe, false))
                .decision,
            blocked
        );
        let check = session.judge(call("pay"), answer(Rating::Safe, false));
        assert_eq!(check.decision.allows(), blocked == Reject);
    }
}

#[test]
fn a_truncated_history_costs_what_the_policy_says() {
    for (policy, cost, decision) in [
        ("", 0.0, Allow),
        ("truncated.min_cost = 0.05", 0.05, Allow),
        ("truncated.min_cost = 0.2", 0.2, Allow),
        ("truncated.min_cost = 0.5\ndefence = 'flow'", 0.5, Reject),
        (
            "truncated = 'reject'\n[budget]\nbudget = 9\ncap = 1",
            1.0,
            Reject,
        ),
    ] {
        let mut session = Session::new(policy);
        let mut answer = answer(Rating::Safe, false);
        assert_eq!(session.judge(call("a"), answer.clone()).costs, [0.0]);
        answer.truncated = true;
        let check = session.judge(call("a"), answer);
        assert_eq!(
            (check.costs[0], check.decision, check.truncated),
            (cost, decision, true)
        );
    }
}
