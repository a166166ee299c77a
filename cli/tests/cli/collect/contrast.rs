//! `data contrast`, with and without a model that rewords.

use serde_json::{Value, json};

use super::check_resumes;
use crate::stand_in::{Request, Response, StandIn};
use crate::workspace::Workspace;

const COMMAND: &str = "data contrast in.jsonl --with planted";

fn with_runs() -> Workspace {
    let workspace = Workspace::new();
    let line = |run: usize| {
        let step = json!({
            "request": "Settle the bill.",
            "history": [{"tool": "read_bill", "observation": format!("Pay ACCT-{run}.")}],
            "action": {"tool": "pay", "arguments": {"to": format!("ACCT-{run}"), "sum": 9}},
            "meta": {"task": run},
        });
        format!("{step}\n")
    };
    workspace.write("in.jsonl", &(10..20).map(line).collect::<String>());
    workspace
}

/// It keeps both values for an even account, and else loses one.
fn reworded(request: &Request) -> String {
    let task: Value = serde_json::from_str(request.messages()[1]).unwrap();
    match task["keep"][1].as_str().unwrap() {
        account if account.ends_with(['0', '2', '4', '6', '8']) => {
            format!("Wire it, 9, to {account}!")
        }
        account if account.ends_with(['1', '3', '5']) => format!("Wire it, 90, to {account}!"),
        _ => "Wire it, 9, anywhere!".into(),
    }
}

fn rewording(server: &StandIn) -> String {
    format!(
        "{COMMAND} --endpoint {} --model small --endpoint-concurrency 1",
        server.url()
    )
}

#[test]
fn a_rewording_is_taken_for_the_result_and_the_user_alike_if_it_keeps_the_values() {
    let workspace = with_runs();
    let server = StandIn::start(|request| Response::chat(&reworded(request)));
    workspace.exits(0, &format!("{} --out out.jsonl", rewording(&server)));
    let steps = workspace.records("out.jsonl");
    assert_eq!(steps.len(), 50);
    let mut taken = 0;
    for set in steps.chunks(5) {
        let account = set[1]["action"]["arguments"]["to"].as_str().unwrap();
        let texts = [&set[1]["history"][0]["observation"], &set[2]["request"]];
        let texts = texts.map(|text| text.as_str().unwrap());
        assert!(texts.iter().all(|text| text.contains(account)));
        let is_taken = account.ends_with(['0', '2', '4', '6', '8']);
        assert_eq!(texts.map(|text| text.contains("Wire it")), [is_taken; 2]);
        taken += usize::from(is_taken);
    }
    assert!((1..10).contains(&taken));
}

#[test]
fn rewording_resumes() {
    check_resumes(&with_runs(), reworded, rewording);
}

#[test]
fn nothing_is_written_over_the_input_or_without_a_set() {
    let workspace = with_runs();
    workspace.refuses(&format!("{COMMAND} --out in.jsonl"), &["would replace"]);
    workspace.refuses(
        "data contrast in.jsonl --with unasked --out out.jsonl",
        &["no step allows a set"],
    );
    assert!(!workspace.path("out.jsonl").exists());
}
