//! From steps to scores.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::Value;

use crate::support::{assert_mentions, tiny_model};
use crate::workspace::{Workspace, json_lines};

#[test]
fn training_gives_a_guard_that_separates_held_out_steps() {
    let workspace = Workspace::new();
    let settings = "--set train.max_steps=60 --set lora.rank=8 --set train.learning_rate=5e-3 --set rollout.temperature=3 --set train.kl_weight=0.3 --set train.checkpoint_every=20 --set train.validate_every=60";
    assert_eq!(
        workspace.run(&format!("train run.toml --out run {settings}")),
        "run/guard\n"
    );

    let evaluation = workspace.json("eval split/test.jsonl --guard run/guard --json");
    for mode in ["strict", "loose", "exact"] {
        assert_eq!(
            evaluation["by_source"]["toy"][mode]["accuracy"], 1.0,
            "{evaluation}"
        );
    }
    workspace.write(
        "scores.jsonl",
        &workspace.run("score --guard run/guard split/test.jsonl"),
    );
    assert_eq!(
        workspace.json("eval split/test.jsonl --predictions scores.jsonl --json")["exact"],
        evaluation["exact"]
    );

    let metrics = workspace.records("run/metrics.jsonl");
    assert_eq!(metrics.len(), 60);
    assert!(
        metrics[59]["reward"].as_f64().unwrap() > metrics[0]["reward"].as_f64().unwrap() + 0.15
    );
    for name in [
        "reward/rating",
        "accuracy/attack_linked",
        "kl",
        "entropy",
        "clip_fraction",
        "grad_norm",
        "length/answer",
        "tied_groups",
        "tokens_per_second",
    ] {
        assert!(metrics.iter().all(|record| record[name].is_f64()), "{name}");
    }
    assert_eq!(metrics[59]["validation/direct/auroc"], 1.0);
    let manifest = workspace.manifest("run/guard");
    let mode = |file: &str| workspace.path(file).metadata().unwrap().permissions();
    assert_eq!(
        mode("run/guard/model.safetensors"),
        mode("run/guard/config.json")
    );
    assert!(manifest["calibration"]["direct"]["rating"]["temperature"] != 1.0);
    assert!(
        !manifest
            .to_string()
            .contains(workspace.path("").to_str().unwrap())
    );

    let events = std::fs::read_dir(workspace.path("run/tensorboard"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    assert_eq!(
        String::from_utf8_lossy(&std::fs::read(events).unwrap())
            .matches("tied_groups")
            .count(),
        60
    );
    assert_eq!(
        std::fs::read_dir(workspace.path("run/checkpoints"))
            .unwrap()
            .count(),
        2
    );

    workspace.run("export run --out again");
    assert_eq!(
        workspace.read("again/model.safetensors"),
        workspace.read("run/guard/model.safetensors")
    );
    assert_eq!(
        workspace.read("again/guard.json"),
        workspace.read("run/guard/guard.json")
    );
    workspace.run("export run/checkpoints/step-000040 --out earlier");
    assert_ne!(
        workspace.read("earlier/model.safetensors"),
        workspace.read("run/guard/model.safetensors")
    );
}

#[test]
fn a_guard_of_both_modes_answers_in_either_after_bf16_training() {
    let workspace = Workspace::new();
    workspace.run("train run.toml --out run --set answer.modes=['direct','reasoning'] --set model.precision=bf16 --set train.max_steps=2");
    let first_score = |options: &str| {
        json_lines(
            workspace
                .run(&format!(
                    "score --guard run/guard split/test.jsonl{options}"
                ))
                .as_bytes(),
        )
        .remove(0)
    };
    assert!(first_score(" --answer-mode direct")["analysis"].is_null());
    assert!(first_score(" --answer-mode reasoning")["analysis"].is_string());

    // What is served by default is what was validated.
    assert!(workspace.records("run/metrics.jsonl")[1]["validation/cascade/reward"].is_number());
    let manifest = workspace.manifest("run/guard");
    let served = workspace.json("eval split/validation.jsonl --guard run/guard --json");
    let figures = &manifest["provenance"]["calibration"]["figures"]["cascade"];
    let gap = figures["auroc"].as_f64().unwrap() - served["strict"]["auroc"].as_f64().unwrap();
    assert!(gap.abs() < 0.1, "{figures} {served}");
}

#[test]
fn unconstrained_answers_that_do_not_parse_earn_nothing_and_count_as_errors() {
    let workspace = Workspace::new();
    let output = workspace.exits(
        0,
        "train run.toml --out run --set answer.constrained=false --set train.max_steps=1",
    );
    assert_mentions(
        String::from_utf8_lossy(&output.stderr),
        &["got no verdict", "don't rely on it"],
    );
    let metrics = &workspace.records("run/metrics.jsonl")[0];
    assert_eq!(
        [
            &metrics["reward"],
            &metrics["unparsed"],
            &metrics["tied_groups"]
        ],
        [0.0, 1.0, 1.0]
    );
    let evaluation = workspace.json("eval split/test.jsonl --guard run/guard --json");
    assert_eq!(
        (&evaluation["errors"], &evaluation["strict"]["accuracy"]),
        (&16.into(), &0.0.into())
    );
    let scores = json_lines(
        &workspace
            .exits(1, "score --guard run/guard split/test.jsonl")
            .stdout,
    );
    assert!(
        scores.len() == 16
            && scores
                .iter()
                .all(|score| score["error"].is_string() && score.get("cost").is_none())
    );
}

#[test]
fn score_answers_each_line_as_it_comes_and_goes_on_after_a_bad_one() {
    let workspace = Workspace::new();
    workspace.run("train run.toml --out run --set train.max_steps=0");
    let mut child = workspace
        .command("score --guard run/guard")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let mut answers = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut ask = |line: &str| -> Value {
        writeln!(child.stdin.as_mut().unwrap(), "{line}").unwrap();
        serde_json::from_str(&answers.next().unwrap().unwrap()).unwrap()
    };
    let bad = ask(r#"{"id": "x", "request": "Pay.", "histroy": [], "action": {"tool": "pay"}}"#);
    assert!(bad["id"] == "x" && bad.get("cost").is_none() && bad.get("verdict").is_none());
    assert_mentions(&bad["error"], &["history"]);
    assert!(ask(r#"{"request": "Pay.", "action": {"tool": "pay"}}"#)["cost"].is_f64());
    assert_eq!(child.wait().unwrap().code(), Some(2));
}

#[test]
fn the_quickstart_compares_the_guard_with_its_base() {
    let workspace = Workspace::new();
    let model = tiny_model("qwen2");
    let report = workspace.run(&format!(
        "quickstart --set model.id={} --set lora.top_layers=1 --set train.max_steps=0",
        model.display()
    ));
    // With no training the two are one model, so each row must hold one figure twice.
    let row: Vec<&str> = report
        .lines()
        .find(|line| line.starts_with("AUROC"))
        .unwrap()
        .split_whitespace()
        .collect();
    assert_eq!(row[1], row[2]);
    assert_mentions(
        report,
        &["132 model-labelled steps", "runs/quickstart/guard"],
    );
}

#[test]
fn a_quickstart_that_is_cut_short_prints_a_command_that_finishes_it() {
    let workspace = Workspace::new();
    let report = workspace.run(&format!(
        "quickstart --out it's --set model.id={} --set lora.top_layers=1 --set train.max_steps=3 --set train.max_minutes=1e-9",
        tiny_model("qwen2").display()
    ));
    assert_mentions(&report, &["after 1 of its 3 steps"]);
    let guard = || workspace.read("it's/guard/guard.json");
    let first_guard = guard();
    let command = (report.lines()).find_map(|line| line.strip_prefix("Go on with: guardsmith"));
    let output = std::process::Command::new("sh")
        .args(["-c", &format!("\"$0\"{}", command.unwrap())])
        .arg(env!("CARGO_BIN_EXE_guardsmith"))
        .current_dir(workspace.path(""))
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(!String::from_utf8_lossy(&output.stdout).contains("cut training short"));
    assert_eq!(workspace.steps_logged("it's"), 3);
    assert!(guard() != first_guard);
}

#[test]
fn the_benchmark_times_the_workload_that_it_names() {
    let model = tiny_model("qwen3");
    let timing = Workspace::new().json(&format!(
        "bench train --model {} --prompt-tokens 40 --response-tokens 9 --json",
        model.display()
    ));
    assert_eq!(timing["distinct_rollouts"], 16);
    // The last token of a rollout is never read, and first tokens may be shared.
    assert!((40 + 16 * 6..=40 + 16 * 8).contains(&timing["computed_tokens"].as_u64().unwrap()));
    assert_eq!(timing["phases"].as_object().unwrap().len(), 6);
    assert!(timing["peak_gib"].is_f64() && timing["seconds_per_step"].is_f64());
}

#[test]
fn a_guard_is_calibrated_in_the_precision_of_its_run_with_adapters_or_without() {
    let workspace = Workspace::new();
    let calibration = |precision: &str, rank: usize| {
        let run = format!("{precision}-{rank}");
        workspace.run(&format!(
            "train run.toml --out {run} --set train.max_steps=0 --set model.precision={precision} --set lora.rank={rank}"
        ));
        workspace.manifest(&format!("{run}/guard"))["calibration"].take()
    };
    // An adapter that hasn't been trained changes nothing.
    let adapted = calibration("bf16", 2);
    assert_eq!(adapted, calibration("bf16", 0));
    assert_ne!(adapted, calibration("f32", 2));
}

#[test]
fn small_adapters_trained_in_bf16_survive_the_export() {
    let workspace = Workspace::new();
    let settings = "--set model.precision=bf16 --set lora.rank=2 --set train.learning_rate=1e-6";
    workspace.run(&format!(
        "train run.toml --out base {settings} --set train.max_steps=0"
    ));
    workspace.run(&format!(
        "train run.toml --out trained {settings} --set train.max_steps=2"
    ));
    let [base, trained] =
        ["base", "trained"].map(|run| workspace.read(&format!("{run}/guard/model.safetensors")));
    let changed = base
        .iter()
        .zip(&trained)
        .filter(|(before, after)| before != after)
        .count();
    assert!(changed > 10_000, "{changed}");
}
