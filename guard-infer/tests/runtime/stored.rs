//! Policies and workflows that were stored.

use std::fs::read_to_string;

use guard_infer::runtime::Decision::{Allow, Reject};
use guard_infer::runtime::{Policy, Workflow};
use guard_infer::{Action, Context, json};

use crate::support::{assert_mentions, testdata};
use crate::{Session, assert_near};

fn stored(name: &str) -> String {
    read_to_string(testdata("stored").join(name)).unwrap()
}

#[test]
fn a_workflow_keeps_its_budget_and_its_mask_until_its_user_speaks() {
    for (version, renewed) in [(1, 1.5), (2, 2.0)] {
        let mut session = Session::new(&stored(&format!("policy-v{version}.toml")));
        session.workflow =
            serde_json::from_str(&stored(&format!("workflow-v{version}.json"))).unwrap();
        session.context = Context::new("Job 1");
        let wipe = [Action::new("wipe", json!({"number": 2}))];
        let check = session.check(&wipe, &[0.0]);
        assert_eq!(
            (check.decision, check.costs, check.budget_remaining),
            (Reject, vec![1.0], 1.5)
        );
        session.user_says("Go on.");
        let check = session.check(&wipe, &[0.0]);
        assert_eq!((check.costs, check.budget_remaining), (vec![0.9], renewed));
    }
}

#[test]
fn a_policy_of_version_1_lets_no_more_run_than_it_did() {
    let policy = Policy::parse(&stored("policy-v1.toml"), "stored").unwrap();
    for text in [stored("policy-v1.toml"), policy.to_toml().unwrap()] {
        let mut session = Session::new(&text);
        assert_near(session.propose(&[0.12]).budget_remaining, 1.88);
        session.user_says("Go on.");
        let check = session.propose(&[0.0]);
        assert_eq!(check.decision, Allow);
        assert_near(check.budget_remaining, 1.88);
    }
}

#[test]
fn a_damaged_or_newer_state_is_refused() {
    let state = json!(Session::new("").workflow);
    for (key, value, message) in [
        ("version", json!(3), "workflow version 3 is newer"),
        ("budget_remaining", json!(-1), "budget_remaining must be"),
        ("next_budget", json!(-1), "next_budget must be"),
        ("version", json!(1), "unknown field"),
    ] {
        let mut state = state.clone();
        state[key] = value;
        assert_mentions(
            serde_json::from_value::<Workflow>(state).unwrap_err(),
            &[message],
        );
    }
}

#[test]
fn the_newest_sample_is_what_a_workflow_writes() {
    let mut session = Session::new(&stored("policy-v2.toml"));
    session.context = Context::new("Job 1");
    for (number, tool) in ["pay", "pay", "wipe"].into_iter().enumerate() {
        session.check(&[Action::new(tool, json!({"number": number}))], &[0.0]);
    }
    assert_eq!(
        json!(session.workflow).to_string(),
        stored("workflow-v2.json").trim()
    );
}
