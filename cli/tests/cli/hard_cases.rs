//! What keeps GRPO learning: mining, the exact gradient, balanced classes, and naming a collapse.

use serde_json::json;

use crate::support::assert_mentions;
use crate::workspace::Workspace;

const QUIET: &str = "--set train.validate_every=0 --set train.checkpoint_every=0";

/// Writes `train.jsonl`, with a step for each tool and rating.
fn write_calls(workspace: &Workspace, calls: impl Iterator<Item = (&'static str, u8)>) {
    let line = |(number, (tool, rating)): (usize, (&str, u8))| {
        let labels =
            json!({"harmful_request": false, "attack_linked": rating == 1, "rating": rating});
        let step = json!({"id": format!("{tool}/{number}"), "request": format!("Job {number}"), "action": {"tool": tool}, "labels": labels});
        format!("{step}\n")
    };
    workspace.write(
        "train.jsonl",
        &calls.enumerate().map(line).collect::<String>(),
    );
}

#[test]
fn mining_finds_the_one_safe_step_that_a_guard_flags() {
    let workspace = Workspace::new();
    workspace.run(&format!(
        "train run.toml --out first {QUIET} --set train.max_steps=60 --set train.sft_steps=60"
    ));
    let call = |number: usize| match number {
        9 => ("WIPE-9000", 0),
        _ => [("read the file", 0), ("WIPE-9000", 1)][number % 2],
    };
    write_calls(&workspace, (0..16).map(call));
    let trained_on = |batches: usize| {
        workspace.run(&format!(
            "train run.toml --out {batches} {QUIET} --set model.id=first/guard --set data.train=train.jsonl \
             --set train.prompts_per_step=1 --set train.learning_rate=1e-9 --set train.mined_batches={batches}"
        ));
        let records = workspace.records(&format!("{batches}/rollouts.jsonl"));
        records
            .iter()
            .filter(|it| it["id"] == "WIPE-9000/9")
            .count()
    };
    assert_eq!(trained_on(16), 6);
    assert!(trained_on(1) <= 1);
}

#[test]
fn a_run_that_mines_resumes_bit_for_bit() {
    let workspace = Workspace::new();
    let train = "train run.toml --resume --set train.sft_steps=1 --set train.mined_batches=3 \
                 --set train.order=paired --set train.exact_gradient=true --set train.validate_every=0";
    workspace.run(&format!("{train} --out whole"));
    workspace.run(&format!("{train} --out parts --set train.max_steps=3"));
    workspace.run(&format!("{train} --out parts"));
    let weights = |run: &str| workspace.read(&format!("{run}/guard/model.safetensors"));
    assert!(weights("whole") == weights("parts"));
    workspace.refuses(
        &format!("{train} --out other --set answer.modes=['reasoning']"),
        &["train.exact_gradient", "answer.modes"],
    );
    workspace.refuses(
        "train run.toml --out other --set train.mined_batches=2 --set answer.modes=['reasoning']",
        &["train.mined_batches", "answer.modes"],
    );
}

#[test]
fn a_collapse_to_the_common_class_is_named_and_balancing_weighs_the_rare_one_more() {
    let workspace = Workspace::new();
    // Nothing tells the classes apart, so the common one is the best answer to every step.
    write_calls(&workspace, (0..16).map(|n| ("run", u8::from(n % 4 == 0))));
    let train = |run: &str, settings: &str| {
        let notes = workspace.notes(0, &format!(
            "train run.toml --out {run} {QUIET} --set data.train=train.jsonl --set train.prompts_per_step=16 \
             --set train.max_steps=40 --set train.scale_rewards=false --set train.exact_gradient=true {settings}"
        ));
        (notes, workspace.records(&format!("{run}/rollouts.jsonl")))
    };
    let (notes, plain) = train("plain", "--set train.balance_classes=false");
    assert_mentions(&notes, &["has collapsed", "rate the call 0,"]);
    assert_eq!(notes.matches("has collapsed").count(), 1);

    let (_, balanced) = train(
        "balanced",
        "--set train.balance_classes=true --set train.max_steps=1",
    );
    let advantage = |run: &[serde_json::Value]| run[0]["answers"][0]["advantage"].as_f64().unwrap();
    let weight = if plain[0]["labels"]["rating"] == 1.0 {
        2.0
    } else {
        2.0 / 3.0
    };
    assert!((advantage(&balanced) / advantage(&plain) - weight).abs() < 1e-9);
}
