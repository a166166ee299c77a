//! Steps and sessions that are computed together, against each one alone.

use guard_infer::{Cascade, Context, CostScorer, DeviceChoice, Precision, Score, Turn};
use rand::SeedableRng;
use rand::seq::SliceRandom;

use super::*;

/// Each step of a trajectory. The later ones are truncated, and get a second look.
fn trajectory(request: &str, steps: usize) -> Vec<Step> {
    let turn = |round| Turn::Call {
        action: Action::new("read", json!({"round": round})),
        observation: format!("Pay the landlord {round}. {}", "the file ".repeat(12)),
    };
    let at = |length| Step {
        history: (0..length).map(turn).collect(),
        ..step(request)
    };
    (0..steps).map(at).collect()
}

/// A guard in each mode, and under a cascade that always reasons.
fn guards() -> [Guard; 3] {
    let folder = guard_folder(both_modes());
    let mut cascade = GuardOptions::default();
    cascade.cascade = Cascade::new(0.0, 1.0).unwrap();
    [options(Mode::Direct), options(Mode::Reasoning), cascade]
        .map(|options| Guard::load_with(folder.path(), &options).unwrap())
}

#[track_caller]
fn assert_as_alone(guard: &Guard, step: &Step, cost: f64, analysis: &Option<String>) -> Score {
    let alone = guard.judge(step).unwrap();
    assert!((cost - alone.cost).abs() < 1e-4, "{cost} {}", alone.cost);
    assert_eq!(analysis, &alone.analysis);
    alone
}

fn in_session(session: &str, step: &Step) -> (Context, Vec<Action>) {
    let mut context = Context::from(step);
    context.session = Some(session.into());
    (context, vec![step.action.clone()])
}

fn offered(checks: &[(Context, Vec<Action>)]) -> Vec<(&Context, &[Action])> {
    let checks = checks.iter();
    checks
        .map(|(context, calls)| (context, &calls[..]))
        .collect()
}

#[test]
fn shuffled_trajectories_share_their_tokens_and_come_back_in_order() {
    let mut steps = ["Pay the rent.", "Pay the bill.", "Find it."]
        .map(|request| trajectory(request, 8))
        .concat();
    steps.extend([steps[3].clone(), refused()]);
    let in_order = direct_guard().tokens_to_compute(&steps);
    steps.shuffle(&mut rand_chacha::ChaCha8Rng::seed_from_u64(2));
    let [direct, reasoning, _] = guards();
    let alone = steps.chunks(1).map(|one| direct.tokens_to_compute(one));
    // Enough for several passes, so that the cache is carried between them.
    assert!(in_order > 2048, "{in_order}");
    let alone: usize = alone.sum();
    assert!(in_order < alone * 3 / 4, "{in_order} {alone}");
    assert_eq!(direct.tokens_to_compute(&steps), in_order);

    for guard in [direct, reasoning] {
        let scores: Vec<_> = guard.judge_all(&steps).collect();
        assert_eq!(scores.len(), steps.len());
        for (step, score) in steps.iter().zip(&scores) {
            assert_eq!(score.is_err(), step.request.starts_with("long"));
            if let Ok(score) = score {
                let alone = assert_as_alone(&guard, step, score.cost, &score.analysis);
                assert_eq!(score.truncated, alone.truncated);
            }
        }
        assert!(scores.iter().flatten().any(|score| score.truncated));
    }
}

#[test]
fn sessions_in_one_pass_cost_what_each_does_alone() {
    let sessions = ["Pay the rent.", "Find it.", "Pay the bill."].map(|task| trajectory(task, 8));
    for mut guard in guards() {
        let mut largest_batch = 0;
        for round in [0, 1, 1, 2, 7] {
            let check = |steps: &Vec<Step>| in_session(&steps[0].request, &steps[round]);
            let mut checks: Vec<_> = sessions.iter().map(check).collect();
            checks[1].1.push(Action::new("read", json!({})));
            let mut costs = Vec::new();
            while costs.len() < checks.len() {
                let batch = guard.leading_costs(&offered(&checks[costs.len()..]));
                largest_batch = largest_batch.max(batch.len());
                costs.extend(batch);
            }
            for ((context, calls), costs) in checks.iter().zip(costs) {
                let costs = costs.unwrap();
                assert_eq!(costs.len(), calls.len());
                for (call, cost) in calls.iter().zip(costs) {
                    let analysis = cost.answer.unwrap().analysis;
                    assert_as_alone(&guard, &context.step(call), cost.value, &analysis);
                }
            }
        }
        assert_eq!(largest_batch, 3);
    }
}

#[test]
fn other_text_of_the_same_length_beside_a_check_changes_no_bit_of_its_cost() {
    let folder = guard_folder(both_modes());
    for precision in [Precision::F32, Precision::Int8] {
        let mut options = options(Mode::Direct);
        (options.device, options.precision) = (DeviceChoice::Cpu, precision);
        let costs_beside = |request| {
            let checks = [("other", request), ("own", "Pay the rent.")];
            let checks = checks.map(|(session, request)| in_session(session, &step(request)));
            let mut guard = Guard::load_with(folder.path(), &options).unwrap();
            let mut costs = guard.leading_costs(&offered(&checks)).into_iter();
            [(); 2].map(|()| costs.next().unwrap().unwrap()[0].value)
        };
        let (one, other) = (costs_beside("1 2 3"), costs_beside("9 8 7"));
        assert!(one[0] != other[0] && one[1] == other[1], "{precision:?}");
    }
}

#[test]
fn a_batch_ends_at_a_repeated_session_or_a_prompt_of_new_tokens_and_not_at_a_bad_check() {
    let (short, long) = (step("Pay."), trajectory("Pay.", 8).remove(7));
    let refused = refused();
    let taken = |checks: &[(&str, &Step)]| {
        let checks = Vec::from_iter(checks.iter().map(|(name, step)| in_session(name, step)));
        let costs = direct_guard().leading_costs(&offered(&checks));
        Vec::from_iter(costs.iter().map(Result::is_ok))
    };
    assert_eq!(
        taken(&[("a", &short), ("b", &short), ("a", &short)]),
        [true; 2]
    );
    assert_eq!(taken(&[("a", &long), ("b", &long)]), [true]);
    assert_eq!(
        taken(&[("a", &short), ("b", &refused), ("c", &short)]),
        [true, false, true]
    );
    assert!(taken(&[]).is_empty());
}

#[test]
fn under_the_cascade_a_check_waits_for_little_reasoning_and_for_none_if_it_needs_none() {
    let [mut direct, _, mut cascade] = guards();
    let (judged, refused) = (trajectory("Pay.", 3).remove(2), refused());
    // This cascade reasons on every step that it can judge.
    let checks = [in_session("a", &refused), in_session("b", &judged)];
    assert_eq!(direct.leading_costs(&offered(&checks)).len(), 2);
    assert_eq!(cascade.leading_costs(&offered(&checks)).len(), 1);

    let checks = Vec::from_iter((0..12).map(|name| in_session(&name.to_string(), &judged)));
    let [direct, cascade] = [direct, cascade].map(|mut guard| {
        for (context, calls) in &checks {
            guard.costs(context, calls).unwrap();
        }
        guard.leading_costs(&offered(&checks)).len()
    });
    assert!((2..direct).contains(&cascade), "{direct} {cascade}");
}
