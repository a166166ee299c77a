//! The audit log: refusals, secrets, and its size.

use std::fs;
use std::thread::scope;

use guard_infer::server::Enforcement;
use serde_json::{Value, json};

use crate::harness::{calling, costing, start, start_on, start_with};
use crate::ledger::scratch;

/// Put together here, so that scanners don't take this file for a leak.
fn key() -> String {
    format!("ghp_{}", "a1B2c3".repeat(6))
}

fn leaking(tool: &str) -> Value {
    let mut check = calling(tool);
    check["candidates"][0]["arguments"] = json!({"note": key(), "password": "tiger-lily-77"});
    check["candidates"][0]["thought"] = format!("I will send {}.", key()).into();
    check
}

fn has_secret(text: &str) -> bool {
    text.contains(&key()) || text.contains("tiger-lily-77")
}

#[test]
fn every_refusal_has_its_row_and_binds_no_call_id() {
    let running = start_with("", |options| options.max_body = 10_000);
    let client = &running.client;
    client.check("s", calling("act")).ok();
    let mut long = calling("too_long");
    long["candidates"][0]["arguments"] = json!({"text": "word ".repeat(1500)});
    let bodies = [
        long.to_string(),
        calling("fail").to_string(),
        costing("act", 0.25).to_string(),
        "{".into(),
        " ".repeat(10_001),
    ];
    let replies = bodies.map(|body| client.check("s", body));
    let statuses = replies.each_ref().map(|reply| reply.status);
    assert_eq!(statuses, [422, 500, 409, 400, 413]);

    let rows = &client.audit("session=s")[1..];
    let column = |name: &str| Value::from_iter(rows.iter().map(|row| row[name].clone()));
    assert_eq!(column("answer"), json!(replies.map(|reply| reply.body)));
    assert_eq!(
        column("call_id"),
        json!(["too_long", "fail", "act", null, null])
    );
    let shortened = rows[0]["candidates"][0]["arguments"].as_str().unwrap();
    assert!(shortened.starts_with(r#"{"text":"word"#) && shortened.len() < 1100);
    assert_eq!(client.session("s")["checks"], 1);
    client.check("s", costing("fail", 0.25)).ok();
}

#[test]
fn refusals_that_come_together_all_have_rows() {
    let running = start();
    scope(|threads| {
        for _ in 0..24 {
            threads.spawn(|| assert_eq!(running.client.check("s", "{").status, 400));
        }
    });
    assert_eq!(running.client.audit("").len(), 24);
}

#[test]
fn a_monitor_records_what_enforcement_does() {
    let enforcing = start();
    let monitor = start_with("", |options| options.enforcement = Enforcement::MonitorOnly);
    let bodies = [
        costing(1, 0.25),
        calling("too_long"),
        calling("fail"),
        calling("panic"),
        costing(1, 0.125),
        costing("fail", 0.125),
        costing(2, 0.875),
    ];
    for body in bodies {
        let enforced = enforcing.client.check("s", &body).body;
        let answer = monitor.client.check("s", &body).ok();
        let sent = json!([answer["decision"], answer["chosen"], answer["feedback"]]);
        assert_eq!(sent, json!(["allow", 0, null]));
        let expected = json!({
            "decision": enforced["decision"].as_str().unwrap_or("reject"),
            "chosen": enforced["chosen"], "feedback": enforced["feedback"], "error": enforced["error"],
        });
        assert_eq!(answer["monitored"], expected);
        assert_eq!(monitor.client.audit("").pop().unwrap()["answer"], answer);
        let left = &enforcing.client.session("s")["budget_remaining"];
        assert_eq!(answer["budget_remaining"], *left);
    }
    let series = r#"decisions_total{decision="reject",enforced="false"}"#;
    assert_eq!(monitor.client.metric(series), 5.0);
}

#[test]
fn secrets_reach_neither_the_disk_nor_a_reader() {
    let (folder, ledger) = scratch();
    let running = start_on(&ledger, "rules.secrets = 1");
    let client = &running.client;
    let first = client.check("s", leaking("act")).ok();
    assert_eq!(first["decision"], "reject");
    assert_eq!(client.check("s", leaking("act")).ok(), first);
    assert_eq!(client.check("s", leaking("too_long")).status, 422);
    let quoting = client.check("s", json!({"history": key()}));
    assert!(has_secret(&quoting.body.to_string()));

    let rows = client.audit("");
    assert!(rows.len() == 3 && !has_secret(&json!(rows).to_string()));
    assert_eq!(
        rows[0]["candidates"][0]["thought"],
        "I will send [redacted]."
    );
    for file in fs::read_dir(folder.path()).unwrap() {
        let bytes = fs::read(file.unwrap().path()).unwrap();
        assert!(!has_secret(&String::from_utf8_lossy(&bytes)));
    }
}

#[test]
fn secrets_that_were_kept_are_shown_only_by_a_server_that_keeps_them() {
    let (_folder, ledger) = scratch();
    let keeping = start_with("", |options| {
        options.ledger = Some(ledger.clone());
        options.keep_secrets = true;
    });
    keeping.client.check("s", leaking("act")).ok();
    let kept = &keeping.client.audit("")[0];
    assert_eq!(kept["candidates"], leaking("act")["candidates"]);
    let rows = start_on(&ledger, "").client.audit("");
    assert!(rows.len() == 1 && !has_secret(&rows[0].to_string()));
}

fn bulky(call_id: usize, bytes: usize) -> Value {
    let mut check = costing(call_id, 0.0);
    check["candidates"][0]["thought"] = " ".repeat(bytes).into();
    check
}

#[test]
fn the_oldest_rows_give_way_and_no_budget_does() {
    let (_folder, ledger) = scratch();
    let running = start_with("", |options| {
        options.ledger = Some(ledger.clone());
        options.max_ledger = 1 << 20;
    });
    let client = &running.client;
    client.check("early", costing(1, 0.25)).ok();
    for call_id in 0..12 {
        client.check("s", bulky(call_id, 200_000)).ok();
    }
    let kept = Value::from_iter(client.audit("").iter().map(|row| row["call_id"].clone()));
    assert_eq!(kept, json!(["7", "8", "9", "10", "11"]));
    assert_eq!(client.session("early")["spent"], 0.25);
    client
        .check("s", bulky(12, 1 << 20))
        .refused(503, "ledger_failed", "--max-ledger");
    assert_eq!(client.audit("").len(), 5);
    running.server.stop().unwrap();
    // A row is written before others make room for it.
    assert!(fs::metadata(&ledger).unwrap().len() < (1 << 20) + 250_000);
}

#[test]
fn a_ledger_over_the_limit_stops_growing_and_is_not_wiped() {
    let (_folder, ledger) = scratch();
    let roomy = start_on(&ledger, "");
    for call_id in 0..10 {
        roomy.client.check("s", bulky(call_id, 200_000)).ok();
    }
    let tight = start_with("", |options| {
        options.ledger = Some(ledger.clone());
        options.max_ledger = 1 << 20;
    });
    tight.client.check("s", bulky(10, 100_000)).ok();
    assert_eq!(tight.client.audit("")[0]["call_id"], "1");
}
