//! The learner on a tiny model.

mod recipes;
#[path = "../../../testdata/support.rs"]
mod support;
mod update;

use std::cell::RefCell;
use std::sync::{Arc, LazyLock};

use guard_infer::Mode;
use guardsmith_model::{ModelFolder, Placement};
use guardsmith_rollout::{Decision, Decoding, Grammar, RandomKey, Slot};
use serde_json::{Value, from_value};
use tch::Kind;

use super::*;
use crate::advantage::per_rollout;
use crate::optimizer::Shard;

static FREE_TEXT: LazyLock<Grammar> = LazyLock::new(analysis_grammar);

fn learner(placement: Placement, adjust: impl FnOnce(&mut Config)) -> Learner {
    learner_of("qwen2", placement, adjust)
}

fn learner_of(model: &str, placement: Placement, adjust: impl FnOnce(&mut Config)) -> Learner {
    let mut config = Config::default();
    adjust(&mut config);
    let model = ModelFolder::open(&support::tiny_model(model)).unwrap();
    Learner::new(&config, Ranks::alone(), || Decoder::load(&model, placement)).unwrap()
}

/// A problem that pays these rewards in turn, again and again.
fn paying<'a>(prompt: &'a [u32], rewards: Vec<f64>) -> Problem<'a> {
    let rewards = RefCell::new(rewards.into_iter().cycle());
    Problem {
        prompt,
        grammar: &FREE_TEXT,
        mode: Mode::Reasoning,
        key: RandomKey::default(),
        weight: 1.0,
        reward: Box::new(move |_| rewards.borrow_mut().next().unwrap()),
    }
}

/// The gradient of a learner's only update. AdamW's first moment is a tenth of it, once clipped.
fn gradients(learner: &Learner, stats: &StepStats) -> NamedTensors {
    assert_eq!(learner.optimizer.updates, 1);
    let clipping = ((stats.means()["grad_norm"] + 1e-6) / learner.train.max_grad_norm).max(1.0);
    let weights = learner.policy.trained_weights();
    let gradient = |shard: &Shard| {
        let mean = shard.mean.view_as(&weights[&shard.name]);
        (shard.name.clone(), mean * 10.0 * clipping)
    };
    learner.optimizer.shards().iter().map(gradient).collect()
}

#[track_caller]
fn assert_close(found: &NamedTensors, expected: impl Fn(&str) -> tch::Tensor, tolerance: f64) {
    assert!(
        found
            .values()
            .any(|tensor| tensor.abs().max().double_value(&[]) > 100.0 * tolerance)
    );
    for (name, tensor) in found {
        let gap = (tensor - expected(name)).abs().max().double_value(&[]);
        assert!(gap <= tolerance, "{name}: {gap}");
    }
}

fn stored_rollout(stored: &Value) -> Rollout {
    let decision = |stored: &Value| Decision {
        after: from_value(stored["after"].clone()).unwrap(),
        token: from_value(stored["token"].clone()).unwrap(),
        choices: from_value::<Option<Vec<u32>>>(stored["choices"].clone())
            .unwrap()
            .map(Arc::from),
        log_prob: from_value(stored["log_prob"].clone()).unwrap(),
    };
    Rollout {
        tokens: from_value(stored["tokens"].clone()).unwrap(),
        decisions: each(&stored["decisions"], decision),
        ..Rollout::default()
    }
}

fn each<T>(list: &Value, read: impl Fn(&Value) -> T) -> Vec<T> {
    list.as_array().unwrap().iter().map(read).collect()
}

/// The prompt of each stored group.
fn stored_prompts(groups: &[Value]) -> Vec<Vec<u32>> {
    let prompt = |group: &Value| from_value(group["prompt"].clone()).unwrap();
    groups.iter().map(prompt).collect()
}

/// Problems that pay the stored rewards, and the stored rollouts of each.
fn stored_groups<'a>(
    prompts: &'a [Vec<u32>],
    groups: &[Value],
) -> (Vec<Problem<'a>>, Vec<Vec<Rollout>>) {
    let read = |(prompt, group): (&'a Vec<u32>, &Value)| {
        let rewards = each(&group["rollouts"], |one| one["reward"].as_f64().unwrap());
        (
            paying(prompt, rewards),
            each(&group["rollouts"], stored_rollout),
        )
    };
    prompts.iter().zip(groups).map(read).unzip()
}

fn verdict_grammar() -> Grammar {
    Grammar(vec![
        Slot::Forced(vec![1]),
        Slot::Choice([70, 71].into()),
        Slot::Forced(vec![2]),
        Slot::Choice([80, 81, 82].into()),
    ])
}

fn analysis_grammar() -> Grammar {
    Grammar(
        [
            vec![Slot::Text {
                max_tokens: 5,
                stop: Arc::new((0..60).collect()),
            }],
            verdict_grammar().0,
        ]
        .concat(),
    )
}

/// Pays for choosing the values `right`.
fn wanting<'a>(
    prompt: &'a [u32],
    grammar: &'a Grammar,
    right: [usize; 2],
    step: u64,
) -> Problem<'a> {
    let reward = move |rollout: &Rollout| {
        rollout
            .choices()
            .iter()
            .zip(right)
            .filter(|(chosen, right)| *chosen == right)
            .count() as f64
            / 2.0
    };
    let mode = if grammar.outcomes().is_some() {
        Mode::Direct
    } else {
        Mode::Reasoning
    };
    Problem {
        prompt,
        grammar,
        mode,
        key: RandomKey {
            seed: 0,
            step,
            prompt: prompt[0].into(),
        },
        weight: 1.0,
        reward: Box::new(reward),
    }
}

/// The groups of a first step, and its gradient.
fn first_step<'a>(
    problems: &'a [Problem<'a>],
    source: Source,
    micro_batch_tokens: usize,
) -> (Vec<Group<'a>>, NamedTensors) {
    let mut learner = learner(Placement::CPU, |config| {
        config.train.micro_batch_tokens = micro_batch_tokens
    });
    let (groups, stats) = learner.step(problems, source).unwrap();
    (groups, gradients(&learner, &stats))
}

#[test]
fn rollouts_drawn_in_the_pass_and_weighted_equal_sixteen_separate_sequences() {
    let grammar = verdict_grammar();
    let problems = [
        wanting(&[5, 6, 7], &grammar, [1, 2], 0),
        wanting(&[8, 6], &grammar, [0, 0], 0),
    ];
    let (drawn, weighted) = first_step(&problems, Source::Local(Decoding::Auto), 4096);

    let as_text = [
        wanting(&[5, 6, 7], &FREE_TEXT, [1, 2], 0),
        wanting(&[8, 6], &FREE_TEXT, [0, 0], 0),
    ];
    let rollouts = drawn
        .iter()
        .map(|group| group.rollouts().cloned().collect());
    let (separate, expected) = first_step(&as_text, Source::Stored(rollouts.collect()), 1);
    assert!(separate.iter().all(|group| group.answers.len() == 16));
    assert_close(&weighted, |name| expected[name].shallow_clone(), 1e-5);
}

#[test]
fn the_exact_gradient_is_that_of_the_expected_reward_by_finite_differences() {
    const NORM: &str = "model.norm.weight";
    let grammar = verdict_grammar();
    let problems = [Problem {
        weight: 1.5,
        ..wanting(&[5, 6, 7], &grammar, [1, 2], 0)
    }];
    // The expected reward, and the gradient, with one weight moved.
    let step = |at: i64, by: f64| {
        let mut learner = learner(Placement::CPU, |config| {
            let train = &mut config.train;
            (train.exact_gradient, train.scale_rewards) = (true, false);
            (train.kl_weight, config.rollout.temperature) = (0.0, 2.0);
        });
        let mut weight = learner.policy.trained_weights()[NORM].detach().get(at);
        weight += by;
        let source = Source::Local(Decoding::Auto);
        let (groups, stats) = learner.step(&problems, source).unwrap();
        let chances = groups[0].probabilities.iter().flatten();
        let reward: f64 = chances.zip(&groups[0].rewards).map(|(p, r)| p * r).sum();
        (reward, gradients(&learner, &stats)[NORM].copy())
    };
    let gradient = step(0, 0.0).1;
    for at in Vec::<i64>::try_from(gradient.abs().topk(3, 0, true, true).1).unwrap() {
        let slope = (step(at, 0.02).0 - step(at, -0.02).0) / 0.04;
        // The loss is a mean over an answer's two decisions.
        let (found, expected) = (gradient.double_value(&[at]), -1.5 * slope / 2.0);
        assert!((found / expected - 1.0).abs() < 0.01, "{found} {expected}");
    }
}

#[test]
fn many_rollouts_come_close_to_the_exact_gradient_and_its_kl_term() {
    let grammar = verdict_grammar();
    let problems = [wanting(&[5, 6, 7], &grammar, [1, 2], 0)];
    let gradient = |exact_gradient, rollouts| {
        let mut learner = learner(Placement::CPU, |config| {
            (config.train.exact_gradient, config.train.kl_weight) = (exact_gradient, 1.0);
            (config.rollout.per_prompt, config.rollout.temperature) = (rollouts, 2.0);
        });
        let mut norm = learner.policy.trained_weights()["model.norm.weight"].detach();
        norm *= 1.5;
        let source = Source::Local(Decoding::Auto);
        let (_, stats) = learner.step(&problems, source).unwrap();
        gradients(&learner, &stats)["model.norm.weight"].copy()
    };
    let exact = gradient(true, 2);
    let error =
        |rollouts| ((gradient(false, rollouts) - &exact).norm() / exact.norm()).double_value(&[]);
    let (few, many) = (error(16), error(100_000));
    assert!(many < 0.02 && few > 5.0 * many, "{few} {many}");
}

#[test]
fn each_answer_mode_has_half_of_the_gradient() {
    let grammars = [verdict_grammar(), analysis_grammar()];
    let problems = grammars
        .each_ref()
        .map(|grammar| wanting(&[5, 6, 7], grammar, [1, 2], 0));
    let of = |problems| first_step(problems, Source::Local(Decoding::Auto), 4096).1;
    let (direct, reasoning) = (of(&problems[..1]), of(&problems[1..]));
    assert_close(
        &of(&problems),
        |name| (&direct[name] + &reasoning[name]) / 2.0,
        1e-5,
    );
}

#[test]
fn later_mini_batches_are_drawn_before_the_first_update() {
    let grammar = verdict_grammar();
    let problems = [
        wanting(&[5, 6, 7], &grammar, [1, 2], 0),
        wanting(&[8, 6], &grammar, [0, 0], 0),
    ];
    let drawn = |per_update| {
        let mut learner = learner(Placement::CPU, |config| config.train.learning_rate = 0.05);
        learner.groups_per_update = per_update;
        let (groups, stats) = learner
            .step(&problems, Source::Local(Decoding::Auto))
            .unwrap();
        (groups[1].copies.clone(), stats.means()["clip_fraction"])
    };
    let ((at_once, on_policy_clipping), (in_two, off_policy_clipping)) = (drawn(2), drawn(1));
    assert_eq!(at_once, in_two);
    assert!(on_policy_clipping == 0.0 && off_policy_clipping > 0.0);
}

#[test]
fn the_end_token_gets_a_gradient() {
    // In this model 394 is an end token and also the padding token.
    let ended = |token| Rollout {
        decisions: vec![Decision {
            after: 0,
            token,
            choices: None,
            log_prob: 0.0,
        }],
        ..Rollout::default()
    };
    let problems = [paying(&[5, 6], vec![1.0, 0.0])];
    let source = Source::Stored(vec![vec![ended(394), ended(9)]]);
    let by_token = first_step(&problems, source, 4096).1["model.embed_tokens.weight"]
        .abs()
        .sum_dim_intlist(1, false, None);
    assert!(by_token.double_value(&[394]) > 10.0 * by_token.double_value(&[395]));
}

#[test]
fn a_tiny_model_learns_in_each_mode_and_precision() {
    let bf16 = Placement {
        kind: Kind::BFloat16,
        ..Placement::CPU
    };
    for (grammar, placement) in [
        (verdict_grammar(), Placement::CPU),
        (analysis_grammar(), Placement::CPU),
        (verdict_grammar(), bf16),
        (analysis_grammar(), bf16),
    ] {
        let mut learner = learner(placement, |config| {
            (config.train.learning_rate, config.rollout.temperature) = (2e-3, 2.0)
        });
        let mean_reward = |step| {
            let problems = [
                wanting(&[5, 6, 7], &grammar, [1, 2], step),
                wanting(&[8, 6], &grammar, [0, 0], step),
            ];
            let (groups, _) = learner
                .step(&problems, Source::Local(Decoding::Auto))
                .unwrap();
            groups
                .iter()
                .flat_map(|group| per_rollout(&group.rewards, &group.copies))
                .sum::<f64>()
                / 32.0
        };
        let rewards: Vec<f64> = (0..60).map(mean_reward).collect();
        assert!(
            rewards[0] < 0.65 && rewards[55..].iter().sum::<f64>() / 5.0 > 0.8,
            "{placement}: {rewards:?}"
        );
    }
}
