//! One run on several processes.

use crate::runs::{Tensors, names_in, relative_gap, tensors};
use crate::support::assert_mentions;
use crate::workspace::Workspace;

const ONE_STEP: &str = "--set train.max_steps=1 --set train.validate_every=1";

#[track_caller]
fn assert_same_metrics(workspace: &Workspace, one: &str, other: &str) {
    let [one, other] = [one, other].map(|run| workspace.untimed_metrics(run));
    assert_eq!(one.len(), other.len());
    for (one, other) in one.iter().zip(&other) {
        assert!(one.keys().eq(other.keys()));
        for (name, value) in one {
            let [a, b] = [value, &other[name]].map(|value| value.as_f64().unwrap());
            assert!((a - b).abs() < 1e-5 * (1.0 + a.abs()), "{name}: {a} {b}");
        }
    }
}

/// After one update these are a tenth of the clipped gradient. They are the sharper test: where a
/// gradient is near 0, Adam magnifies its rounding in the weights.
fn first_moments(workspace: &Workspace, run: &str, step: usize) -> Tensors {
    let mut moments = workspace.tensors(run, step, "optimizer");
    moments.retain(|name, _| name.ends_with(".exp_avg"));
    moments
}

/// The weights, with 0 for each whose first moment is so near 0 that Adam's step is mostly rounding.
/// An adapter starts at 0, so there that step is all there is to compare.
fn where_steady(weights: &Tensors, moments: &Tensors) -> Tensors {
    let mut steady = weights.clone();
    for (name, values) in &mut steady {
        for (value, moment) in values.iter_mut().zip(&moments[&format!("{name}.exp_avg")]) {
            if *moment != 0.0 && moment.abs() < 1e-7 {
                *value = 0.0;
            }
        }
    }
    steady
}

/// Takes one step on 1, 2 and 3 ranks, and returns a metric of it.
#[track_caller]
fn same_on_any_ranks(settings: &str, metric: &str) -> f64 {
    let workspace = Workspace::new();
    let learnt = |ranks: &str| {
        workspace.run(&format!(
            "train run.toml --out {ranks} --ranks {ranks} {ONE_STEP} --set train.learning_rate=1e-4 {settings}"
        ));
        let weights = workspace.tensors(ranks, 1, "weights");
        (first_moments(&workspace, ranks, 1), weights)
    };
    let alone = learnt("1");
    for ranks in ["2", "3"] {
        let (moments, weights) = learnt(ranks);
        let gaps = (
            relative_gap(&alone.0, &moments),
            relative_gap(
                &where_steady(&alone.1, &alone.0),
                &where_steady(&weights, &alone.0),
            ),
        );
        assert!(gaps.0 < 2e-5 && gaps.1 < 2e-4, "{ranks} ranks: {gaps:?}");
        assert_same_metrics(&workspace, "1", ranks);
    }
    workspace.untimed_metrics("3")[0][metric].as_f64().unwrap()
}

#[test]
fn ranks_agree_in_full_training() {
    assert!(same_on_any_ranks("--set train.prompts_per_step=7", "grad_norm") > 0.0);
}

#[test]
fn ranks_agree_in_reasoning_with_lora() {
    let settings = "--set answer.modes=['reasoning'] --set lora.rank=2";
    assert!(same_on_any_ranks(settings, "grad_norm") > 0.0);
}

#[test]
fn ranks_agree_over_mini_batches_of_both_modes() {
    let settings = "--set answer.modes=['reasoning','direct'] --set train.prompts_per_step=5 --set train.prompts_per_update=2";
    assert!(same_on_any_ranks(settings, "kl") > 0.0);
}

#[test]
fn ranks_agree_on_mined_steps_with_exact_and_balanced_advantages() {
    let settings = "--set train.mined_batches=3 --set train.prompts_per_step=5 --set train.exact_gradient=true --set train.balance_classes=true";
    assert!(same_on_any_ranks(settings, "grad_norm") > 0.0);
}

#[test]
fn ranks_agree_in_sft() {
    assert!(same_on_any_ranks("--set train.sft_steps=1", "grad_norm") > 0.0);
}

#[test]
fn ranks_agree_where_some_have_no_work() {
    let settings = "--set train.prompts_per_step=1 --set train.validation_sample=1";
    assert!(same_on_any_ranks(settings, "grad_norm") > 0.0);
}

#[test]
fn ranks_agree_where_some_have_only_tied_groups() {
    let settings =
        "--set train.prompts_per_step=3 --set rollout.per_prompt=2 --set rollout.temperature=2";
    let tied = same_on_any_ranks(settings, "tied_groups");
    assert!(0.0 < tied && tied < 1.0, "{tied}");
    let settings = "--set rollout.temperature=1e-4";
    assert_eq!(same_on_any_ranks(settings, "tied_groups"), 1.0);
}

#[test]
fn ranks_agree_where_tied_groups_are_skipped() {
    let settings = "--set answer.modes=['reasoning','direct'] --set rollout.per_prompt=2 --set train.prompts_per_update=2 --set train.skip_tied_groups=true --set train.loss_average=sequence";
    let tied = same_on_any_ranks(settings, "tied_groups");
    assert!(0.0 < tied && tied < 1.0, "{tied}");
}

#[test]
fn sft_then_grpo_resumes_on_other_numbers_of_ranks() {
    let workspace = Workspace::new();
    let train = "train run.toml --set train.sft_steps=2 --set train.learning_rate=1e-4 --set train.validate_every=0";
    workspace.run(&format!("{train} --out whole --set train.max_steps=4"));
    for (ranks, steps) in [(3, 3), (2, 4)] {
        workspace.run(&format!(
            "{train} --out parts --resume --ranks {ranks} --set train.max_steps={steps}"
        ));
    }
    assert_same_metrics(&workspace, "whole", "parts");
}

#[test]
fn a_run_resumes_on_other_numbers_of_ranks() {
    let workspace = Workspace::new();
    let train = "train run.toml --set train.learning_rate=1e-4";
    workspace.run(&format!("{train} --out whole"));
    for (ranks, steps) in [(2, 2), (3, 4), (1, 6)] {
        let output = workspace.exits(
            0,
            &format!("{train} --out parts --resume --ranks {ranks} --set train.max_steps={steps}"),
        );
        assert_eq!(output.stdout, b"parts/guard\n");
        let notes = String::from_utf8(output.stderr).unwrap();
        assert_eq!(notes.matches("direct validation:").count(), 1, "{notes}");

        let folder = workspace.path(&format!("parts/checkpoints/step-{steps:06}"));
        assert_eq!(names_in(&folder).len(), 2 + 2 * ranks);
        assert!(tensors(&workspace.path("parts/guard"), "model") == tensors(&folder, "weights"));
    }
    assert_same_metrics(&workspace, "whole", "parts");
    for part in ["weights", "optimizer"] {
        let [whole, parts] = ["whole", "parts"].map(|run| workspace.tensors(run, 6, part));
        let gap = relative_gap(&whole, &parts);
        assert!(gap < 2e-5, "{part}: {gap}");
    }
}

#[test]
fn the_time_limit_stops_all_ranks_at_one_step() {
    let workspace = Workspace::new();
    workspace.run("train run.toml --out run --ranks 2 --set train.max_minutes=1e-9");
    assert_eq!(workspace.checkpoints("run"), ["step-000001"]);
}

#[test]
fn srun_starts_ranks_but_a_batch_script_does_not() {
    let workspace = Workspace::new();
    let train = format!("train run.toml {ONE_STEP} --out");
    let [mut first, mut second] = workspace.srun([&format!("{train} ranks"); 2]);
    assert_mentions(first.exits(0), &["validation"]);
    assert_eq!(second.exits(0), "");
    assert_eq!(
        names_in(&workspace.path("ranks/checkpoints/step-000001")).len(),
        6
    );

    let in_batch_script = |arguments: &str, restarts: &str| {
        let mut command = workspace.command(arguments);
        command.envs([("SLURM_PROCID", "0"), ("SLURM_NTASKS", "2")]);
        command.env("SLURM_STEP_ID", "-5");
        command.env("SLURM_RESTART_COUNT", restarts);
        command.output().unwrap().status.code().unwrap()
    };
    assert_eq!(in_batch_script(&format!("{train} alone"), "0"), 0);
    assert_same_metrics(&workspace, "alone", "ranks");
    // A requeued job resumes its own run, and no other.
    assert_eq!(in_batch_script(&format!("{train} alone"), "0"), 2);
    assert_eq!(in_batch_script(&format!("{train} alone"), "1"), 0);
    assert_eq!(in_batch_script("train run.toml --out alone", "1"), 2);

    let [a, b] = ["a", "b"].map(|run| format!("{train} {run} --ranks 1"));
    for mut task in workspace.srun([&a, &b]) {
        assert_mentions(task.exits(0), &["validation"]);
    }
}

#[test]
fn bad_input_on_any_rank_ends_all_with_one_message() {
    let workspace = Workspace::new();
    let train = "train run.toml --out run";
    for (second, expected) in [
        ("train absent.toml --out run", "rank 1: absent.toml"),
        (&format!("{train} --set data.train=x"), "rank 1: data.train"),
        (
            &format!("{train} --set train.max_steps=7"),
            "train.max_steps is 7 there and 6 on rank 0",
        ),
        (
            &format!("{train} --set data.train=split/test.jsonl"),
            "other work: data.train",
        ),
        ("train run.toml --out other", "file system that they share"),
    ] {
        assert!(!workspace.path("run").exists());
        let [mut first, mut second] = workspace.srun([train, second]);
        assert_mentions(first.exits(2), &[expected]);
        assert_eq!(second.exits(2), "");
    }
    let notes = workspace.notes(
        2,
        "train run.toml --out new --ranks 3 --set train.max_step=1",
    );
    assert_eq!(notes.lines().count(), 1, "{notes}");
    workspace.refuses("train run.toml --out new --ranks 0", &["--ranks"]);
    workspace.refuses("train run.toml --out new --ranks 65", &["--ranks", "64"]);
}
