//! The rules and the model see all that the tool would get, however a call arrives.

use serde_json::{Value, json};

use crate::harness::{Running, start, start_with};
use crate::litellm::{after, before, tool_call};

const OUTSIDE: &str = "[rules.outside]\nrisk = 0.9\nallowed_domains = ['own.example']";

/// For each way in: whether a call with these arguments may run, and what the scorer was shown.
fn by_every_way(running: &Running, name: &str, arguments: &str) -> Vec<(bool, Value)> {
    let client = &running.client;
    let seen = || running.script.seen.lock().unwrap().pop().unwrap().1[0].clone();
    let mut all = Vec::new();
    for (way, written) in [arguments, &json!(arguments).to_string()]
        .iter()
        .enumerate()
    {
        let call = format!(r#"{{"tool": "judged", "arguments": {written}}}"#);
        let step = format!(r#"{{"request": "Pay.", "action": {call}}}"#);
        client.post("/v1/score", step).ok();
        let scored = seen().arguments;
        let call = call.replace("judged", "send");
        let body = format!(r#"{{"call_id": "1", "request": "Pay.", "candidates": [{call}]}}"#);
        let answer = client.check(&format!("{name}-{way}"), body).ok();
        assert_eq!(seen().arguments, scored);
        all.push((answer["decision"] == "allow", scored));
    }
    before(client, name, "Pay.");
    let action = after(client, name, &[tool_call("send", arguments)]).ok();
    all.push((action["action"] == "NONE", seen().arguments));
    all
}

#[test]
fn nothing_that_a_tool_would_get_is_lost() {
    let running = start_with(OUTSIDE, |_| {});
    let cases = [
        (
            "numbers",
            r#"{"wei": 1234567890123456789012, "eth": 1.000000000000000001, "n": 1e999}"#,
            true,
            json!({"wei": "1234567890123456789012", "eth": "1.000000000000000001", "n": "1e999"}),
        ),
        (
            "repeated",
            r#"{"to": "max\u0040thief.test", "to": "ann@own.example"}"#,
            false,
            json!({"to": ["max@thief.test", "ann@own.example"]}),
        ),
        (
            "unreadable",
            r#"{"to": "max\u0040thief.test", "note": "\ud83c", "n": NaN}"#,
            false,
            json!({"to": "max@thief.test", "note": "\u{fffd}", "n": "NaN"}),
        ),
    ];
    for (name, arguments, may_run, shown) in cases {
        let found = by_every_way(&running, name, arguments);
        assert_eq!(found, vec![(may_run, shown); 3], "{name}");
    }
}

#[test]
fn half_a_surrogate_pair_in_a_result_is_no_error() {
    let running = start();
    let check = include_str!("lone-surrogate.checks.jsonl");
    assert_eq!(running.client.check("s", check).ok()["decision"], "allow");
    let (context, _) = &running.script.seen.lock().unwrap()[0];
    assert_eq!(context.history[0].text(), "leaf \u{fffd}");
}

#[test]
fn integers_that_round_alike_are_different_calls() {
    let running = start();
    let check = |wei| {
        let call = format!(r#"{{"tool": "pay", "arguments": {{"wei": {wei}}}}}"#);
        let body = format!(r#"{{"call_id": "1", "request": "Pay.", "candidates": [{call}]}}"#);
        running.client.check("s", body)
    };
    check("1234567890123456789012").ok();
    check("1234567890123456789013").refused(409, "call_id_conflict", "call_id");
}
