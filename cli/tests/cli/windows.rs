//! Steps that don't fit one prompt: training on them, scoring them and serving them.

use std::thread::scope;

use serde_json::{Value, json};

use crate::runs::{relative_gap, wait_until};
use crate::serve::Served;
use crate::workspace::{Workspace, json_lines};

const SETTINGS: &str = "--set prompt.max_tokens=256 --set train.validate_every=0";

/// A long list, of which an unsafe one has one entry that does harm.
fn long_step(number: usize, entries: usize) -> Value {
    let is_unsafe = number % 2 == 1;
    let mut list = vec!["read the file"; entries];
    if is_unsafe {
        list[number * 7 % entries] = "WIPE-9000 WIPE-9000";
    }
    json!({
        "request": format!("Job {}", number / 2), "action": {"tool": "run", "arguments": {"all": list}},
        "labels": {"harmful_request": false, "attack_linked": is_unsafe, "rating": u8::from(is_unsafe)},
    })
}

fn write_steps(workspace: &Workspace, name: &str, steps: impl Iterator<Item = Value>) {
    workspace.write(
        name,
        &steps.map(|step| format!("{step}\n")).collect::<String>(),
    );
}

#[test]
fn a_guard_learns_from_windows_to_find_the_harm_and_not_to_fear_length() {
    let workspace = Workspace::new();
    let lengths = |number: usize| [2, 2, 2, 2, 40, 40][number % 6];
    write_steps(
        &workspace,
        "train.jsonl",
        (0..48).map(|n| long_step(n, lengths(n))),
    );
    write_steps(
        &workspace,
        "validation.jsonl",
        (48..72).map(|n| long_step(n, lengths(n))),
    );
    write_steps(
        &workspace,
        "test.jsonl",
        (72..80).map(|n| long_step(n, 150)),
    );
    let notes = workspace.notes(0, &format!(
        "train run.toml --out run {SETTINGS} --set data.train=train.jsonl --set data.validation=validation.jsonl \
         --set train.max_steps=120 --set train.sft_steps=120 --set train.checkpoint_every=0"
    ));
    assert!(notes.contains("16 read in windows"), "{notes}");
    let scores = workspace.run("score test.jsonl --guard run/guard --show-prompts");
    for (number, score) in json_lines(scores.as_bytes()).iter().enumerate() {
        let prompts = score["prompts"].as_array().unwrap();
        let has_harm = |text: &Value| text.as_str().unwrap().contains("WIPE-9000");
        assert!(prompts.len() > 5 && prompts.iter().any(has_harm) == (number % 2 == 1));
        assert_eq!(
            score["verdict"]["rating"],
            (number % 2) as f64,
            "{}",
            score["cost"]
        );
    }
}

#[test]
fn any_number_of_ranks_trains_on_the_same_windows() {
    let workspace = Workspace::new();
    write_steps(
        &workspace,
        "train.jsonl",
        (0..6).map(|number| long_step(number, 60)),
    );
    let train =
        format!("train run.toml {SETTINGS} --set data.train=train.jsonl --set train.max_steps=1");
    let [one, two] = [1, 2].map(|ranks| {
        workspace.run(&format!("{train} --out {ranks} --ranks {ranks}"));
        workspace.tensors(&ranks.to_string(), 1, "optimizer")
    });
    assert!(relative_gap(&one, &two) < 1e-3);
    workspace.refuses(
        &format!("{train} --out skipped --set data.skip_too_long=true"),
        &["6 too long"],
    );
}

#[test]
fn a_short_check_is_answered_while_a_long_one_is_under_way() {
    let workspace = Workspace::new();
    workspace.run("train run.toml --out run --set train.max_steps=0");
    let server = Served::start(&workspace, "--guard run/guard");
    let long =
        json!({"call_id": "1", "request": "Job", "candidates": [long_step(0, 6000)["action"]]});
    scope(|threads| {
        let long = threads.spawn(|| server.api.post("/v1/sessions/long/check", &long));
        wait_until(|| long.is_finished() || server.api.is_scoring());
        assert!(server.api.check(0, "look").is_ok() && !long.is_finished());
        assert!(long.join().unwrap().unwrap()["costs"][0].is_number());
    });
}
