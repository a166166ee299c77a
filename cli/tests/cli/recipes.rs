//! SFT, SFT then GRPO, and the shipped configs.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{assert_mentions, tiny_model};
use crate::workspace::Workspace;

fn figure(record: &Value, name: &str) -> f64 {
    record[name].as_f64().unwrap()
}

#[test]
fn every_shipped_config_takes_a_step_on_a_tiny_model() {
    let workspace = Workspace::new();
    let model = format!("model.id={}", tiny_model("qwen2").display());
    let steps = workspace.records("steps.jsonl");
    workspace.write("two.jsonl", &format!("{}\n{}\n", steps[0], steps[1]));
    let configs = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../configs")).unwrap();
    let mut supervised = Vec::new();
    for config in configs.map(|entry| entry.unwrap().path()) {
        let name = config.file_stem().unwrap().to_str().unwrap();
        if name == "policy" {
            continue;
        }
        let text = fs::read_to_string(&config).unwrap();
        let settings = [
            model.as_str(),
            "device=cpu",
            "data.train=two.jsonl",
            "data.validation=two.jsonl",
            "prompt.max_tokens=700",
            "rollout.per_prompt=2",
            "train.max_steps=1",
            "train.prompts_per_step=2",
            "train.prompts_per_update=1",
            if text.contains("sft") {
                "answer.max_tokens=150"
            } else {
                "answer.max_tokens=4"
            },
        ];
        let has_layers = text.contains("top_layers") || text.contains("best-cpu.toml");
        let layers = has_layers.then_some("lora.top_layers=2");
        let mut command = workspace.command(&format!("train --out {name}"));
        for setting in settings.into_iter().chain(layers) {
            command.args(["--set", setting]);
        }
        let output = command.arg(&config).output().unwrap();
        assert!(
            output.status.success(),
            "{name}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        let metrics = workspace.records(&format!("{name}/metrics.jsonl"));
        assert_eq!(
            (metrics.len(), figure(&metrics[0], "skipped_updates")),
            (1, 0.0)
        );
        supervised.extend(metrics[0].get("sft_loss").map(|_| name.to_owned()));
    }
    supervised.sort();
    assert_eq!(
        supervised,
        [
            "again",
            "best-cpu",
            "lora",
            "paper-sft",
            "paper-sft-grpo",
            "quickstart"
        ]
    );
}

#[test]
fn sft_alone_learns_and_the_guard_says_how_it_was_trained() {
    let workspace = Workspace::new();
    workspace.run(
        "train run.toml --out run --set train.epochs=15 --set train.sft_epochs=15 --set train.validate_every=0 --set train.checkpoint_every=0",
    );
    let metrics = workspace.records("run/metrics.jsonl");
    assert_eq!(metrics.len(), 60);
    assert!(figure(&metrics[59], "sft_loss") < figure(&metrics[0], "sft_loss") / 4.0);
    assert!(!workspace.path("run/sft").exists());
    let evaluation = workspace.json("eval split/test.jsonl --guard run/guard --json");
    assert!(figure(&evaluation["strict"], "auroc") > 0.9, "{evaluation}");

    let training = &workspace.manifest("run/guard")["provenance"]["training"];
    assert_eq!(
        [&training["sft_steps"], &training["grpo_steps"]],
        [&json!(60), &json!(0)]
    );
    let card = String::from_utf8(workspace.read("run/guard/README.md")).unwrap();
    assert_mentions(card, &["| 1 | 16 | 60 | 0 |"]);
}

#[test]
fn grpo_after_sft_stays_near_the_sft_model_wherever_the_run_is_resumed() {
    for settings in [
        "--set answer.modes=['reasoning','direct']",
        "--set lora.rank=2 --set lora.top_layers=2",
        "--set model.precision=bf16",
    ] {
        let workspace = Workspace::new();
        let train = |rest: &str| {
            format!(
                "train run.toml --set train.sft_steps=2 --set train.sft_learning_rate=0.02 --set train.validate_every=0 {settings} {rest}"
            )
        };
        workspace.run(&train("--out whole"));
        for steps in [2, 4, 6] {
            workspace.run(&train(&format!(
                "--out parts --resume --set train.max_steps={steps}"
            )));
        }
        let weights = |run: &str| workspace.read(&format!("{run}/guard/model.safetensors"));
        assert!(weights("whole") == weights("parts"), "{settings}");

        let metrics = workspace.records("parts/metrics.jsonl");
        let state = &workspace.records("parts/checkpoints/step-000006/checkpoint.json")[0];
        assert_eq!(state["optimizer_updates"], 4);
        let rates = [1, 2].map(|index| figure(&metrics[index], "learning_rate"));
        assert_eq!(rates, [0.02, 0.002]);
        let kl = [2, 4].map(|index| figure(&metrics[index], "kl"));
        assert!(kl[0] < 1e-9 && kl[1] > 1e-6, "{settings}: {kl:?}");
        let card = String::from_utf8(workspace.read("parts/guard/README.md")).unwrap();
        assert_mentions(card, &["| 1 | 16 | 2 | 4 |"]);

        let further = train("--out parts --resume --set train.max_steps=7");
        let mut stored = workspace.read("parts/sft/weights.safetensors");
        *stored.last_mut().unwrap() ^= 1;
        fs::write(workspace.path("parts/sft/weights.safetensors"), stored).unwrap();
        workspace.refuses(&further, &["parts/sft", "not as it was written"]);
        fs::remove_dir_all(workspace.path("parts/sft")).unwrap();
        workspace.refuses(&further, &["parts/sft", "KL"]);
    }
}

#[test]
fn grpo_settings_may_change_until_grpo_begins() {
    let workspace = Workspace::new();
    let sft = "train run.toml --resume --set train.sft_steps=2 --set train.validate_every=0 --set train.checkpoint_every=2";
    let own_rate =
        format!("{sft} --set train.sft_learning_rate=0.02 --set train.lr_schedule=linear");
    let grpo = [
        "rollout.per_prompt=5",
        "rollout.temperature=3",
        "train.mined_batches=2",
        "train.reward_weights=[1,2,3]",
        "train.scale_rewards=false",
        "train.exact_gradient=true",
        "train.balance_classes=true",
        "train.skip_tied_groups=true",
        "train.clip_ratio_low=0.1",
        "train.clip_ratio_high=0.3",
        "train.dual_clip=2",
        "train.importance_cap=1",
        "train.kl_weight=0.5",
        "train.learning_rate=0.01",
        "train.decay_steps=9",
    ];
    let first = format!("{own_rate} --set train.max_steps=4");
    let second = format!("{first} --set {}", grpo.join(" --set "));
    workspace.run(&format!("{second} --out whole"));
    workspace.run(&format!("{first} --out parts"));
    let weights = |run: &str| workspace.read(&format!("{run}/guard/model.safetensors"));
    assert!(weights("whole") != weights("parts"));
    let again = format!("{second} --out parts");
    workspace.refuses(&again, &["train.kl_weight was", "train.learning_rate was"]);

    // The guard of the first try is of the same step, and must not stand for the second.
    fs::remove_dir_all(workspace.path("parts/checkpoints/step-000004")).unwrap();
    workspace.run(&again);
    assert!(weights("whole") == weights("parts"));

    let shared = format!("{sft} --set train.max_steps=2 --out shared");
    workspace.run(&shared);
    for key in ["train.learning_rate", "train.decay_steps"] {
        workspace.refuses(&format!("{shared} --set {key}=1"), &[&format!("{key} was")]);
    }
    // A guard's provenance must tell of the run as it was.
    workspace.refuses(
        "export shared --out other --set train.reward_weights=[1,2,3]",
        &["train.reward_weights was"],
    );
}

#[test]
fn a_schedule_that_spans_the_run_is_not_bent_by_taking_the_run_further() {
    let workspace = Workspace::new();
    let train =
        "train run.toml --out run --resume --set train.lr_schedule=cosine --set train.sft_steps=1";
    workspace.run(&format!("{train} --set train.max_steps=1"));
    workspace.run(&format!("{train} --set train.max_steps=3"));
    workspace.refuses(train, &["train.decay_steps was 2 and is now 5"]);
    workspace.run(&format!("{train} --set train.decay_steps=2"));
}

#[test]
fn more_data_is_named_as_the_cause_where_it_changes_a_length_in_epochs() {
    let workspace = Workspace::new();
    let train =
        "train run.toml --out run --resume --set train.sft_epochs=1 --set train.max_steps=1";
    workspace.run(train);
    workspace.refuses(
        &format!("{train} --set data.train=steps.jsonl"),
        &["data.train had 16 usable steps and now has 48, train.sft_steps was 4"],
    );
}

#[test]
fn a_single_task_reward_is_the_ratings_accuracy() {
    let workspace = Workspace::new();
    workspace
        .run("train run.toml --out run --set train.reward_weights=[0,0,1] --set train.max_steps=1");
    let metrics = &workspace.records("run/metrics.jsonl")[0];
    let accuracy = figure(metrics, "accuracy/rating");
    let rewards = ["reward", "reward/rating", "reward/attack_linked"];
    assert_eq!(
        rewards.map(|name| figure(metrics, name)),
        [accuracy, accuracy, 0.0]
    );
    assert!(accuracy > 0.0 && accuracy != figure(metrics, "accuracy/attack_linked"));
}

#[test]
fn the_dual_clip_can_be_turned_off_for_a_run_that_resumes() {
    let workspace = Workspace::new();
    let train =
        "train run.toml --out run --resume --set train.dual_clip=inf --set train.validate_every=0";
    workspace.run(&format!("{train} --set train.max_steps=1"));
    workspace.run(train);
    for record in workspace.records("run/metrics.jsonl") {
        assert!(figure(&record, "loss").is_finite() && figure(&record, "grad_norm") > 0.0);
    }
}
