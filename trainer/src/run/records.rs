//! What the logs say of one step.

use guardsmith_data::metrics::mean;
use guardsmith_data::store::Outline;
use guardsmith_data::{Labels, TASKS, Task, Verdict};
use serde_json::{Value, json};

use super::log::Metrics;
use crate::advantage::per_rollout;
use crate::config::TrainSettings;
use crate::inputs::Inputs;
use crate::reward::accuracies;
use crate::step::{Group, StepStats, importance_figures};
use crate::validation::defined;

/// `answers` has each rollout's verdict, with the labels of its step.
pub(super) fn grpo_metrics(
    groups: &[Group],
    answers: &[(Option<Verdict>, &Labels)],
    stats: &StepStats,
    train: &TrainSettings,
) -> Metrics {
    let rewards = groups
        .iter()
        .flat_map(|group| per_rollout(&group.rewards, &group.copies));

    let mut metrics = common_metrics(groups, stats);
    metrics.extend(defined([
        ("reward", mean(rewards.copied())),
        (
            "unparsed",
            mean(answers.iter().map(|(verdict, _)| verdict.is_none())),
        ),
        ("tied_groups", mean(groups.iter().map(Group::is_tied))),
    ]));
    let means = stats.means().into_iter();
    let figures = means.chain(importance_figures(groups, train.importance_cap));
    metrics.extend(figures.map(|(name, value)| (name.to_owned(), value)));
    metrics.extend(accuracies(answers));
    for task in Task::ALL {
        let name = TASKS[task].name;
        if let Some(&accuracy) = metrics.get(&format!("accuracy/{name}")) {
            let share = train.reward_weights.share_of(|other| other == task);
            metrics.insert(format!("reward/{name}"), accuracy * share);
        }
    }
    metrics
}

pub(super) fn sft_metrics(groups: &[Group], stats: &StepStats) -> Metrics {
    let means = stats.means();
    let figures = [
        ("sft_loss", "loss"),
        ("entropy", "entropy"),
        ("grad_norm", "grad_norm"),
    ];
    let mut metrics = common_metrics(groups, stats);
    metrics.extend(defined(
        figures.map(|(name, of)| (name, means.get(of).copied())),
    ));
    metrics
}

fn common_metrics(groups: &[Group], stats: &StepStats) -> Metrics {
    let answers = || groups.iter().flat_map(Group::rollouts);
    let figures = defined([
        (
            "length/prompt",
            mean(groups.iter().map(|group| group.problem.prompt.len() as f64)),
        ),
        (
            "length/answer",
            mean(answers().map(|answer| answer.tokens.len() as f64)),
        ),
        (
            "length/at_limit",
            mean(answers().map(|answer| answer.hit_limit)),
        ),
        ("skipped_updates", Some(stats.skipped_updates() as f64)),
        (
            "tokens_per_second",
            Some(stats.computed_tokens as f64 / stats.seconds()),
        ),
        ("seconds/step", Some(stats.seconds())),
    ]);
    let phases = stats.phase_seconds.iter();
    let phases = phases.map(|(phase, seconds)| (format!("seconds/{phase}"), *seconds));
    figures.chain(phases).collect()
}

/// A step's main figure, for a line of progress.
pub(super) fn headline(metrics: &Metrics) -> String {
    let figure = |name| Some(format!("{name} {:.3}", metrics.get(name)?));
    ["reward", "sft_loss"]
        .into_iter()
        .find_map(figure)
        .unwrap_or_default()
}

pub(super) fn sample_rollouts(
    step: usize,
    group: &Group,
    source: &Outline,
    inputs: &Inputs,
) -> Value {
    let Group {
        answers,
        copies,
        rewards,
        ..
    } = group;
    let advantages = group.advantages(inputs.config.train.scale_rewards);
    let answers = (0..answers.len()).filter(|&at| copies[at] > 0).map(|at| {
        let text = inputs.encoder.tokenizer().decode(&answers[at].tokens).ok();
        json!({"text": text, "copies": copies[at], "reward": rewards[at], "advantage": advantages[at]})
    });
    json!({"step": step, "id": source.id, "mode": group.problem.mode, "labels": source.labels, "answers": answers.collect::<Vec<_>>()})
}
