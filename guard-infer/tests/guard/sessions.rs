//! Costs of candidates, and the cache of sessions.

use guard_infer::{Context, CostScorer, Turn};

use super::*;

fn context(session: &str) -> Context {
    let mut context = Context::new("Pay the rent.");
    context.session = Some(session.into());
    context
}

fn candidates(round: usize) -> Vec<Action> {
    let call = |tool| Action::new(tool, json!({"round": round}));
    ["send_money", "read", "send_money"].map(call).into()
}

#[test]
fn cached_costs_are_those_of_each_step_judged_cold_and_alone() {
    let folder = guard_folder(both_modes());
    for mode in [Mode::Direct, Mode::Reasoning] {
        let mut guard = Guard::load_with(folder.path(), &options(mode)).unwrap();
        let (mut context, mut truncated) = (context("one"), 0);
        for round in 0..9 {
            // History grows past the limit, is asked for again unchanged, and is rewritten.
            match round {
                4 => {}
                7 => context.request = "Pay the bill.".into(),
                _ => context.history.push(Turn::Call {
                    action: candidates(round).remove(1),
                    observation: format!("Use send_money {round}. {}", "the file ".repeat(15)),
                }),
            }
            let candidates = &candidates(round.min(3))[..1 + round % 3];
            let costs = guard.costs(&context, candidates).unwrap();
            assert_eq!(costs.len(), candidates.len());
            for (cost, step) in costs
                .iter()
                .zip(candidates.iter().map(|call| context.step(call)))
            {
                let (cold, answer) = (guard.judge(&step).unwrap(), cost.answer.as_ref().unwrap());
                assert!((cost.value - cold.cost).abs() < 1e-4, "{mode} {round}");
                assert_eq!(
                    (&answer.analysis, answer.truncated),
                    (&cold.analysis, cold.truncated)
                );
                truncated += usize::from(cold.truncated);
            }
            assert!(guard.cached_bytes() > 0);
        }
        assert!(truncated > 0);
    }
}

#[test]
fn the_cache_stays_within_its_limit_and_keeps_nothing_without_a_session() {
    let mut guard = direct_guard();
    guard
        .costs(&Context::new("Pay the rent."), &candidates(0))
        .unwrap();
    assert_eq!(guard.cached_bytes(), 0);
    guard.costs(&context("one"), &candidates(0)).unwrap();
    let one = guard.cached_bytes();

    let mut options = options(Mode::Direct);
    options.cache_bytes = one * 5 / 2;
    let mut guard = Guard::load_with(guard_folder(both_modes()).path(), &options).unwrap();
    for (session, kept) in [("a", 1), ("a", 1), ("b", 2), ("c", 2), ("a", 2)] {
        guard.costs(&context(session), &candidates(0)).unwrap();
        assert_eq!(guard.cached_bytes(), kept * one);
    }
}

#[test]
fn one_candidate_that_cannot_be_judged_gives_no_costs() {
    let mut candidates = candidates(0);
    candidates[1].arguments = json!({"text": "long ".repeat(200_000)});
    let error = direct_guard()
        .costs(&context("one"), &candidates)
        .unwrap_err();
    assert!(error.is_bad_input());
}
