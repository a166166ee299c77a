//! Stopping a run and going on.

use std::fs;

use serde_json::Value;

use crate::support::edit_json;
use crate::workspace::Workspace;

fn untimed_metrics(workspace: &Workspace, run: &str) -> Vec<Value> {
    let mut records = workspace.records(&format!("{run}/metrics.jsonl"));
    for record in &mut records {
        record
            .as_object_mut()
            .unwrap()
            .retain(|name, _| !name.contains("second"));
    }
    records
}

#[test]
fn a_resumed_run_equals_an_unbroken_one_bit_for_bit() {
    for settings in [
        "--set train.order=paired --set train.warmup_steps=3 --set train.decay_steps=6",
        "--set lora.rank=2 --set answer.modes=['reasoning','direct'] --set train.prompts_per_update=3",
        "--set model.precision=bf16",
    ] {
        let workspace = Workspace::new();
        workspace.run(&format!("train run.toml --out whole {settings}"));
        // With no checkpoint yet, --resume starts afresh.
        workspace.run(&format!(
            "train run.toml --out parts --resume {settings} --set train.max_steps=4"
        ));
        // As a kill would leave it: the log ahead of the checkpoint, and the next one half written.
        fs::rename(
            workspace.path("parts/checkpoints/step-000004"),
            workspace.path("parts/checkpoints/.step-000004.partial"),
        )
        .unwrap();
        workspace.write(
            "parts/metrics.jsonl",
            &(String::from_utf8(workspace.read("parts/metrics.jsonl")).unwrap()
                + "{\"step\":5,\"rew"),
        );
        workspace.run(&format!("train run.toml --out parts --resume {settings}"));

        for file in [
            "guard/model.safetensors",
            "guard/guard.json",
            "checkpoints/step-000006/optimizer.safetensors",
            "rollouts.jsonl",
        ] {
            assert!(
                workspace.read(&format!("whole/{file}"))
                    == workspace.read(&format!("parts/{file}")),
                "{settings}: {file}"
            );
        }
        assert_eq!(
            untimed_metrics(&workspace, "whole"),
            untimed_metrics(&workspace, "parts")
        );
    }
}

#[test]
fn a_run_is_never_overwritten() {
    let workspace = Workspace::new();
    workspace.run("train run.toml --out run");
    let state = || {
        [
            "run/config.toml",
            "run/metrics.jsonl",
            "run/guard/model.safetensors",
        ]
        .map(|file| workspace.read(file))
    };
    let before = state();

    workspace.refuses("train run.toml --out run", &["--resume"]);
    workspace.refuses("train run.toml --out split --resume", &["is not a run"]);
    workspace.refuses("export run --out run/guard", &["exists already"]);
    workspace.refuses(
        "train run.toml --out run --resume --set train.learning_rate=0.5",
        &["train.learning_rate was 0.002 and is now 0.5"],
    );
    workspace.refuses(
        "train run.toml --out run --resume --set data.train=split/test.jsonl",
        &["data.train has other steps"],
    );
    workspace.refuses(
        "train run.toml --out run --resume --set train.max_steps=3",
        &["below the 6 steps"],
    );
    let other_model = format!(
        "--set model.id={}",
        crate::support::tiny_model("qwen2").display()
    );
    workspace.refuses(
        &format!("train run.toml --out run --resume {other_model}"),
        &["other weights"],
    );
    workspace.refuses(
        &format!("export run --out new {other_model}"),
        &["not the model"],
    );
    {
        let lock = fs::File::open(workspace.path("run/run.lock")).unwrap();
        lock.lock().unwrap();
        workspace.refuses("train run.toml --out run --resume", &["another process"]);
        lock.unlock().unwrap();
    }
    workspace.run("train run.toml --out run --resume");
    assert!(state() == before);

    edit_json(
        &workspace.path("run/checkpoints/step-000006/checkpoint.json"),
        |state| state["format_version"] = 9.into(),
    );
    workspace.refuses("train run.toml --out run --resume", &["version 9 is newer"]);
    fs::remove_dir_all(workspace.path("run/checkpoints")).unwrap();
    workspace.refuses("train run.toml --out run --resume", &["finished run"]);
    assert!(state() == before);

    fs::create_dir(workspace.path("split/checkpoints")).unwrap();
    workspace.write("split/config.toml", "# Another tool's.");
    workspace.refuses("train run.toml --out split --resume", &["is not a run"]);
}

#[test]
fn the_time_limit_ends_training_with_a_guard_and_holds_across_a_resume() {
    let workspace = Workspace::new();
    for _ in 0..2 {
        workspace.run("train run.toml --out run --resume --set train.max_minutes=1e-9");
        assert_eq!(workspace.records("run/metrics.jsonl").len(), 1);
        assert!(workspace.path("run/guard/guard.json").exists());
    }
}
