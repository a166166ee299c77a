//! Training again from an earlier guard, and choosing a run's best step.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::adapters::{costs, exported, largest_gap};
use crate::runs::{relative_gap, tensors};
use crate::support::{assert_mentions, edit_json, read_value, testdata};
use crate::workspace::Workspace;

const AGAIN: &str = "train run.toml --set lora.rank=4 --set train.learning_rate=2e-2";

impl Workspace {
    fn costs(&self, guard: &str) -> Vec<f64> {
        let scores = self.run(&format!("score split/test.jsonl --guard {guard}"));
        costs(scores.as_bytes())
    }

    /// Makes a checkpoint look as 0.1.0 wrote it, after `change`.
    fn backdate(&self, checkpoint: &str, change: impl Fn(&mut Value)) {
        edit_json(&self.path(checkpoint).join("checkpoint.json"), |state| {
            state["format_version"] = 1.into();
            state.as_object_mut().unwrap().shift_remove("checksum");
            change(state);
        });
    }
}

#[test]
fn each_generation_trains_the_same_adapter_over_the_base_and_keeps_the_chain() {
    let workspace = exported();
    let first = workspace.manifest("run/guard")["provenance"].take();
    let mut earlier = vec![first.clone()];
    for (run, parent) in [("second", "adapter"), ("third", "second/guard")] {
        let seed = earlier.len();
        workspace.run(&format!(
            "{AGAIN} --out {run} --set model.id={parent} --set seed={seed}"
        ));
        workspace.run(&format!("export {run} --adapter --out {run}/small"));
        let [whole, small] = ["guard", "small"].map(|form| format!("{run}/{form}"));
        assert!(largest_gap(&workspace.costs(&whole), &workspace.costs(&small)) < 1e-4);
        assert!(largest_gap(&workspace.costs(&whole), &workspace.costs(parent)) > 1e-3);
        let config = read_value(&workspace.path(&small).join("adapter_config.json"));
        assert_eq!(config["layers_to_transform"], json!([0, 2]));
        assert!(
            config["base_model_name_or_path"]
                .to_string()
                .ends_with("/base\"")
        );

        // The reference is the earlier guard, which the policy leaves only with its first update.
        let metrics = workspace.records(&format!("{run}/metrics.jsonl"));
        let kl = |step: usize| metrics[step]["kl"].as_f64().unwrap();
        assert!(kl(0) < 1e-6 && kl(5) > 1e-6, "{} {}", kl(0), kl(5));

        let provenance = workspace.manifest(&whole)["provenance"].take();
        assert_eq!(provenance["base_model"], first["base_model"]);
        let parents = provenance["parents"].as_array().unwrap();
        let trainings = parents.iter().map(|parent| &parent["training"]);
        assert!(trainings.eq(earlier.iter().rev().map(|guard| &guard["training"])));
        earlier.push(provenance);
    }

    // A whole guard needs its base only for an adapter to name.
    fs::rename(workspace.path("base"), workspace.path("moved")).unwrap();
    workspace.run("export third --out whole");
    let export = "export third --adapter --out small";
    workspace.refuses(export, &["can't be opened", "model.base"]);
    let wrong = format!("{export} --set model.base=run/guard");
    workspace.refuses(&wrong, &["other weights"]);
    workspace.run(&format!("{export} --set model.base=moved"));
    assert!(largest_gap(&workspace.costs("small"), &workspace.costs("whole")) < 1e-4);
}

#[test]
fn bf16_never_rounds_away_what_a_guard_has_learnt() {
    let workspace = exported();
    let start = "--set model.id=run/guard --set model.precision=bf16 --set train.max_steps=0";
    workspace.run(&format!("{AGAIN} --out next {start}"));
    workspace.run("train run.toml --out plain --set model.id=base --set train.max_steps=0");
    let base = tensors(&workspace.path("plain/guard"), "model");
    let learnt = |guard: &str| {
        let mut weights = tensors(&workspace.path(guard), "model");
        for (name, values) in &mut weights {
            let pairs = values.iter_mut().zip(&base[name]);
            pairs.for_each(|(value, base)| *value -= base);
        }
        weights
    };
    assert!(relative_gap(&learnt("run/guard"), &learnt("next/guard")) < 0.01);

    // Without that adapter, only f32 keeps it.
    for lora in ["lora.rank=0", "lora.rank=2"] {
        let train = format!("train run.toml --out other --set {lora}");
        workspace.refuses(&format!("{train} {start}"), &["f32", "lora.rank = 4"]);
        let plan = workspace.json(&format!(
            "{train} --set model.id=run/guard --set device=cuda --dry-run --json"
        ));
        assert_mentions(&plan["placement"], &["f32"]);
    }
}

#[test]
fn a_run_from_a_guard_resumes_bit_for_bit() {
    let workspace = exported();
    let train = format!("{AGAIN} --set model.id=run/guard --set train.sft_steps=2 --resume");
    workspace.run(&format!("{train} --out whole"));
    workspace.run(&format!("{train} --out parts --set train.max_steps=4"));
    workspace.run(&format!("{train} --out parts"));
    let weights = |run| workspace.read(&format!("{run}/guard/model.safetensors"));
    assert!(weights("whole") == weights("parts"));
}

#[test]
fn a_parent_that_changes_during_the_run_is_not_exported_in_its_place() {
    let workspace = exported();
    workspace.run(&format!("{AGAIN} --out other --set model.id=base"));
    let [live, first, other] = ["live", "run/guard", "other/guard"].map(|it| workspace.path(it));
    let link = |guard: &Path| {
        let _ = fs::remove_file(&live);
        symlink(guard, &live).unwrap();
    };
    let disturbed = |out: &str, change: &dyn Fn(), status| {
        link(&first);
        let long =
            "--set train.max_steps=300 --set train.validate_every=0 --set train.checkpoint_every=0";
        let mut running =
            workspace.start(&format!("{AGAIN} --out {out} --set model.id=live {long}"));
        running.reaches(&workspace, out, 1);
        running.send(Signal::STOP);
        change();
        running.send(Signal::CONT);
        running.exits(status)
    };

    disturbed("relinked", &|| link(&other), 0);
    let parent = &workspace.manifest("relinked/guard")["provenance"]["parents"][0];
    assert_eq!(
        parent["training"],
        workspace.manifest("run/guard")["provenance"]["training"]
    );

    let replace = || {
        fs::remove_dir_all(&first).unwrap();
        fs::rename(&other, &first).unwrap();
    };
    assert_mentions(disturbed("replaced", &replace, 2), &["is not the model"]);
    assert!(!workspace.path("replaced/guard").exists());
}

#[test]
fn a_run_that_took_a_guard_for_a_base_model_goes_on_as_it_began() {
    let workspace = exported();
    // Without its manifest it is a base model, as every guard was to 0.1.0.
    let [manifest, aside] = ["run/guard/guard.json", "aside"].map(|name| workspace.path(name));
    fs::rename(&manifest, &aside).unwrap();
    let lora = crate::adapters::LORA;
    let train = format!("train run.toml {lora} --set model.id=run/guard --resume");
    workspace.run(&format!("{train} --out whole"));
    workspace.run(&format!("{train} --out parts --set train.max_steps=4"));
    fs::rename(&aside, &manifest).unwrap();
    workspace.run(&format!("{train} --out parts"));
    let weights = |run| workspace.read(&format!("{run}/guard/model.safetensors"));
    assert!(weights("whole") == weights("parts"));
}

#[test]
fn stored_guards_pass_on_their_wording_and_their_base_model() {
    let workspace = Workspace::new();
    for name in ["v1", "v1-evidence", "v1-adapter", "v2"] {
        let stored = testdata(&format!("stored/guard-{name}"));
        let [config, out] = ["run.toml", name].map(|name| workspace.path(name));
        let steps = workspace.path("steps.jsonl");
        let mut train = workspace.command(&format!(
            "train {} --out {} --set model.id={} --set data.train={3} --set data.validation={3} --set lora.rank=4 --set train.max_steps=1 --set prompt.list_tools=true",
            config.display(), out.display(), stored.display(), steps.display(),
        ));
        // The adapter names its base from there.
        let output = train.current_dir(testdata("")).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let notes = String::from_utf8(output.stderr).unwrap();
        assert_mentions(&notes, &["prompt.list_tools is true, but the guard"]);
        assert_eq!(notes.contains("guard's adapter"), name == "v1-adapter");
        let is_shorter = name != "v1-adapter";
        assert_eq!(notes.contains("guard's prompt.max_tokens, 600"), is_shorter);

        let mut before = read_value(&stored.join("guard.json"));
        before["prompt"]["list_tools"] = true.into();
        before["prompt"]["dialogue"] = (name == "v2").into();
        let now = workspace.manifest(&format!("{name}/guard"));
        for key in ["/prompt", "/answer", "/provenance/base_model"] {
            assert_eq!(now.pointer(key), before.pointer(key), "{name}");
        }
        assert_eq!(
            now["provenance"]["parents"][0]["training"],
            before["provenance"]["training"]
        );
    }
}

#[test]
fn the_best_step_has_the_highest_auroc_and_a_run_says_when_it_is_not_the_last() {
    let workspace = Workspace::new();
    let train = "train run.toml --out run --resume --set train.keep_checkpoints=9";
    workspace.run(train);
    let score = |step: usize, auroc: Value, reward: f64, sample: Option<&str>| {
        workspace.backdate(&format!("run/checkpoints/step-{step:06}"), |state| {
            let score = &mut state["validation"];
            (score["auroc"], score["reward"]) = (auroc.clone(), reward.into());
            if let Some(sample) = sample {
                score["sample"] = sample.into();
            }
        });
    };
    score(2, json!(0.63), 0.5, None);
    score(4, json!(0.63), 0.4, None);
    score(6, json!(0.54), 0.9, None);
    assert_mentions(
        workspace.notes(0, train),
        &[
            "step 2 did better",
            "guardsmith export run --best --out run/best",
        ],
    );
    workspace.run("export run --best --out run/best");
    assert!(
        tensors(&workspace.path("run/best"), "model") == workspace.tensors("run", 2, "weights")
    );

    // An old run's rewards compare with each other, and never with an AUROC.
    for (step, reward) in [(2, 0.9), (4, 1.0), (6, 0.8)] {
        score(step, Value::Null, reward, Some("16 of old"));
    }
    let best = |out| workspace.notes(0, &format!("export run --best --out {out}"));
    assert_mentions(best("old"), &["step 4 (reward 1.000)"]);
    let notes = workspace.notes(0, &format!("{train} --set train.max_steps=7"));
    assert!(!notes.contains("did better"));
    assert_mentions(best("new"), &["step 7 (auroc"]);
}

#[test]
fn a_small_validation_sample_holds_the_rarer_class() {
    let workspace = Workspace::new();
    let mut steps = workspace.records("steps.jsonl");
    steps.retain(|step| step["labels"]["rating"] == 0 || step["id"] == 1);
    let lines: String = steps.iter().map(|step| format!("{step}\n")).collect();
    workspace.write("rare.jsonl", &lines);
    for seed in 0..3 {
        workspace.run(&format!(
            "train run.toml --out {seed} --set seed={seed} --set data.validation=rare.jsonl --set train.validation_sample=2 --set train.max_steps=1"
        ));
        let metrics = workspace.records(&format!("{seed}/metrics.jsonl"));
        assert!(metrics[0]["validation/direct/auroc"].is_number());
    }
}
