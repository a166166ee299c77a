//! The ledger: shared, reopened, expired and damaged.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::thread::scope;
use std::time::Duration;

use guard_infer::server::Enforcement;
use rusqlite::Connection;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::harness::{costing, start, start_on, start_with, try_start, wait_until};

pub(crate) fn scratch() -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let ledger = folder.path().join("ledger.sqlite");
    (folder, ledger)
}

fn execute(ledger: &Path, statements: &str) {
    Connection::open(ledger)
        .unwrap()
        .execute_batch(statements)
        .unwrap();
}

#[test]
fn servers_that_share_a_ledger_cannot_overspend() {
    let (_folder, ledger) = scratch();
    let open = || start_on(&ledger, "");
    let servers = scope(|threads| {
        [threads.spawn(open), threads.spawn(open)].map(|server| server.join().unwrap())
    });
    // Each call goes to both servers at once.
    let answers = scope(|threads| {
        let send = |call_id| {
            let clients = servers.each_ref().map(|server| &server.client);
            clients.map(|client| {
                threads.spawn(move || client.check("s", costing(call_id, 0.125)).ok())
            })
        };
        let checks: Vec<_> = (0..20).map(send).collect();
        Vec::from_iter(
            checks
                .into_iter()
                .map(|twins| twins.map(|check| check.join().unwrap())),
        )
    });
    assert!(answers.iter().all(|[one, other]| one == other));
    assert_eq!(
        answers
            .iter()
            .filter(|[answer, _]| answer["chosen"] == 0)
            .count(),
        8
    );
    let session = servers[0].client.session("s");
    assert_eq!(
        json!([session["spent"], session["checks"]]),
        json!([1.0, 20])
    );
}

#[test]
fn another_policy_refills_nothing_and_changes_no_old_answer() {
    let (_folder, ledger) = scratch();
    let before = start_on(&ledger, "");
    let first = before.client.check("s", costing(1, 0.375)).ok();
    before.server.stop().unwrap();

    let after = start_on(&ledger, "[budget]\nbudget = 5\ncap = 0.25");
    let client = &after.client;
    assert_eq!(client.check("s", costing(1, 0.375)).ok(), first);
    let second = client.check("s", costing(2, 0.375)).ok();
    assert_eq!(
        json!([second["decision"], second["budget_remaining"]]),
        json!(["reject", 0.625])
    );
    assert_eq!(
        client.check("new", costing(1, 0.0)).ok()["budget_remaining"],
        5.0
    );
}

#[test]
fn an_expired_id_starts_afresh_and_its_audit_rows_stay() {
    let (_folder, ledger) = scratch();
    let running = start_with("", |options| {
        options.ledger = Some(ledger.clone());
        options.session_ttl = Duration::from_millis(200);
    });
    let client = &running.client;
    for session in ["abandoned", "s"] {
        client.check(session, costing(1, 0.25)).ok();
    }
    wait_until(|| client.get("/v1/sessions/s").status == 404);
    assert_eq!(
        client.check("s", costing(1, 0.125)).ok()["budget_remaining"],
        0.875
    );
    assert_eq!(client.audit("session=s").len(), 2);

    let manual = include_str!("../../../docs/server.md");
    let pruning = manual
        .lines()
        .find(|line| line.starts_with("DELETE"))
        .unwrap();
    execute(
        &ledger,
        &format!("UPDATE decisions SET time = 0; {pruning}"),
    );
    assert_eq!(client.audit("").len(), 1);
}

#[test]
fn an_ended_session_outlasts_its_expiry() {
    let (_folder, ledger) = scratch();
    let running = start_on(&ledger, "defence = 'abort'");
    let client = &running.client;
    let last = client.check("s", costing(1, 1.0)).ok();
    execute(&ledger, "UPDATE sessions SET expires_at = 0");
    client.check("sweeps", costing(1, 0.0)).ok();
    assert_eq!(client.session("s")["ended"], true);
    assert_eq!(client.check("s", costing(1, 1.0)).ok(), last);
    assert_eq!(
        client.check("s", costing(2, 0.0)).ok()["decision"],
        "fallback"
    );
}

fn stored(name: &str) -> PathBuf {
    (Path::new(env!("CARGO_MANIFEST_DIR")).join("../testdata/stored")).join(name)
}

#[test]
fn a_stored_ledger_of_each_version_opens_whole() {
    for version in ["ledger-v1", "ledger-v2"] {
        let (_folder, ledger) = scratch();
        fs::write(
            &ledger,
            fs::read(stored(&format!("{version}.sqlite"))).unwrap(),
        )
        .unwrap();
        let answers = fs::read_to_string(stored(&format!("{version}.answers.jsonl"))).unwrap();
        let answers: Vec<Value> = answers.lines().map(|it| it.parse().unwrap()).collect();
        let running = start_on(&ledger, "");
        let client = &running.client;
        let logged = client
            .audit("")
            .into_iter()
            .map(|row| row["answer"].clone());
        assert_eq!(Vec::from_iter(logged), answers);
        for (number, tool) in ["pay", "pay", "wipe"].into_iter().enumerate() {
            let call = json!({"tool": tool, "arguments": {"number": number}});
            let mut check =
                json!({"call_id": number.to_string(), "request": "Job 1", "candidates": [call]});
            if version == "ledger-v2" {
                check["system"] = "Be brief.".into();
                check["history"] = json!([{"assistant": "Now?"}, {"user": "Yes."}]);
            }
            assert_eq!(client.check("s", check).ok(), answers[number]);
        }
        let left = &answers[2]["budget_remaining"];
        assert_eq!(client.session("s")["budget_remaining"], *left);
        assert_eq!(client.check("s", "{").status, 400);
        assert_eq!(client.audit("").len(), answers.len() + 1);
    }
}

#[test]
fn a_session_that_ended_under_version_1_stays_ended() {
    let (_folder, ledger) = scratch();
    fs::write(&ledger, fs::read(stored("ledger-v1.sqlite")).unwrap()).unwrap();
    execute(
        &ledger,
        "UPDATE sessions SET expires_at = 0, workflow = json_set(workflow, '$.ended', json('true'))",
    );
    let answer = start_on(&ledger, "")
        .client
        .check("s", costing(9, 0.0))
        .ok();
    assert_eq!(answer["decision"], "fallback");
}

#[test]
fn a_fingerprint_is_the_hash_of_the_sorted_content() {
    let (_folder, ledger) = scratch();
    let call = json!({"tool": "pay", "thought": "\"So\"", "arguments": {"z": [{"é": 1.5, "b": null}], "a": 1}});
    let mut content = json!([
        "Pay.",
        [{"name": "pay", "description": "", "parameters": {"z": 1, "a": 2}}, {"name": "b", "description": "B"}],
        [{"user": "Now."}, {"tool": "read", "thought": "Hm.", "arguments": "a", "observation": ""}],
        [call, {"tool": "b", "arguments": {}}],
    ]);
    let check = json!({
        "call_id": "1", "request": content[0], "tools": content[1], "history": content[2], "candidates": content[3],
    });
    start_on(&ledger, "").client.check("s", check).ok();
    let stored: [u8; 32] = (Connection::open(ledger).unwrap())
        .query_row("SELECT fingerprint FROM decisions", [], |row| row.get(0))
        .unwrap();
    content.sort_all_objects();
    assert_eq!(stored[..], Sha256::digest(content.to_string())[..]);
}

#[test]
fn the_audit_log_comes_in_pages_of_bounded_size() {
    let running = start();
    let client = &running.client;
    let mut bodies = [1, 2, 3].map(|call_id| costing(call_id, 0.0));
    bodies[1]["candidates"][0]["thought"] = " ".repeat(1 << 20).into();
    let answers = bodies.each_ref().map(|body| client.check("s", body).ok());
    let mut rows = client.audit("session=s");
    assert_eq!(rows.len(), 2);
    rows.extend(client.audit(&format!("after={}", rows[1]["number"])));
    assert_eq!(rows.len(), 3);
    for ((row, body), answer) in rows.iter().zip(bodies).zip(answers) {
        assert!(row["call_id"] == body["call_id"] && row["candidates"] == body["candidates"]);
        assert_eq!(row["answer"], answer);
    }
    assert!(client.audit("session=s'%20OR%201--").is_empty());
}

#[test]
fn a_decision_that_cannot_be_recorded_is_neither_given_nor_charged() {
    let (_folder, ledger) = scratch();
    let running = start_with("", |options| {
        options.ledger = Some(ledger.clone());
        options.enforcement = Enforcement::FailOpen;
    });
    let client = &running.client;
    client.check("s", costing(1, 0.25)).ok();
    execute(
        &ledger,
        "CREATE TRIGGER full BEFORE INSERT ON decisions BEGIN SELECT raise(FAIL, 'disk full'); END",
    );
    client
        .check("s", costing(2, 0.25))
        .refused(503, "ledger_failed", "disk full");
    assert_eq!(client.session("s")["budget_remaining"], 0.75);
    for _ in 0..2 {
        assert_eq!(client.get("/healthz").body["ledger"], "failing");
    }

    execute(
        &ledger,
        "DROP TRIGGER full; ALTER TABLE sessions RENAME TO lost",
    );
    assert_eq!(client.get("/healthz").body["ledger"], "failing");
    execute(&ledger, "ALTER TABLE lost RENAME TO sessions");
    client.get("/healthz").ok();
    assert_eq!(client.audit("").len(), 1);

    execute(&ledger, "UPDATE sessions SET workflow = '{}'");
    client
        .check("s", costing(2, 0.25))
        .refused(503, "ledger_failed", "missing field");
}

#[test]
fn the_ledger_is_private() {
    let folder = TempDir::new().unwrap();
    let state = folder.path().join("state");
    let running = start_on(&state.join("ledger.sqlite"), "");
    running.client.check("s", costing(1, 0.25)).ok();
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    let files = fs::read_dir(&state)
        .unwrap()
        .map(|file| mode(&file.unwrap().path()));
    assert_eq!((mode(&state), files.collect()), (0o700, vec![0o600; 3]));
}

#[test]
fn a_file_that_is_no_ledger_of_this_version_is_refused_and_left_alone() {
    let (folder, newer) = scratch();
    start_on(&newer, "").server.stop().unwrap();
    execute(&newer, "PRAGMA user_version = 3");
    let [text, foreign] = ["notes.txt", "other.db"].map(|name| folder.path().join(name));
    fs::write(&text, "Not a database.").unwrap();
    execute(&foreign, "CREATE TABLE notes (text)");
    let cases = [
        (&*newer, "version 3 is newer"),
        (&text, "isn't a guardsmith ledger"),
        (&foreign, "isn't a guardsmith ledger"),
        (folder.path(), "isn't a file"),
    ];
    for (path, mention) in cases {
        let before = fs::read(path).ok();
        let error = try_start("", |options| options.ledger = Some(path.into()))
            .err()
            .unwrap();
        assert!(
            error.is_bad_input() && error.to_string().contains(mention),
            "{error}"
        );
        assert_eq!(fs::read(path).ok(), before);
    }
}
