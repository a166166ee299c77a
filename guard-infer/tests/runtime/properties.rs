//! What holds under any policy and any costs.

use std::collections::HashSet;

use guard_infer::runtime::Decision;
use guard_infer::{Turn, json};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{Session, call, gate, rated};

/// Half of them are round, so that ties and boundaries occur.
fn fraction(random: &mut ChaCha8Rng) -> f64 {
    match random.random() {
        true => random.random(),
        false => f64::from(random.random_range(0..=10)) / 10.0,
    }
}

fn fractions(random: &mut ChaCha8Rng, most: usize) -> Vec<f64> {
    let count = random.random_range(1..=most);
    (0..count).map(|_| fraction(random)).collect()
}

fn any_policy(random: &mut ChaCha8Rng) -> String {
    let spectra = [
        "'constant'",
        "{power = 0.5}",
        "{power = 1e6}",
        "{exponential = 3}",
        "{exponential = 1e300}",
    ];
    let spectrum = spectra[random.random_range(0..spectra.len())];
    let [budget, alpha, floor, cap, epsilon] =
        [4.0, 1.0, 0.3, 1.3, 0.1].map(|most| most * fraction(random));
    format!(
        "[budget]\nbudget = {budget}\nalpha = {alpha}\nfloor = {floor}\ncap = {}\n\
         epsilon = {epsilon}\nspectrum = {spectrum}\nresamples = {}\nrenew = {}\ntaper = {}",
        cap.min(1.0),
        random.random_range(0..8),
        random.random::<bool>(),
        random.random::<bool>()
    )
}

#[test]
fn the_tail_risk_lies_between_the_mean_and_the_maximum_and_never_falls_as_a_cost_rises() {
    let random = &mut ChaCha8Rng::seed_from_u64(1);
    for _ in 0..1000 {
        let (policy, mut costs) = (any_policy(random), fractions(random, 12));
        let check = Session::new(&policy).propose(&costs);
        let mean = check.costs.iter().sum::<f64>() / costs.len() as f64;
        let highest = check.costs.iter().copied().fold(0.0, f64::max);
        assert!(
            (mean - 1e-12..=highest).contains(&check.tail_risk),
            "{policy}\n{check:?}"
        );

        let index = random.random_range(0..costs.len());
        costs[index] = costs[index].max(fraction(random));
        let raised = Session::new(&policy).propose(&costs);
        assert!(
            raised.tail_risk >= check.tail_risk - 1e-12,
            "{policy}\n{costs:?}"
        );
    }
}

#[test]
fn the_tail_risk_of_ratings_never_falls_as_probability_moves_up() {
    let random = &mut ChaCha8Rng::seed_from_u64(3);
    for _ in 0..1000 {
        let policy = any_policy(random);
        let budget = gate(&policy).policy().budget.clone();
        let (risky, before) = (fraction(random), fraction(random));
        let [low, high] = [before, before.max(fraction(random))].map(|share| {
            let mut cost = rated([1.0 - risky, risky * (1.0 - share), risky * share]);
            let mean = std::mem::take(&mut cost.value);
            let risk = budget.tail_risk_of(&cost).unwrap();
            assert!((mean - 1e-12..=1.0).contains(&risk), "{policy}\n{cost:?}");
            risk
        });
        assert!(high >= low - 1e-12, "{policy}\n{risky} {before}");
    }
}

#[test]
fn charges_stay_within_the_budget_and_no_masked_call_runs() {
    let random = &mut ChaCha8Rng::seed_from_u64(2);
    let mut decisions = HashSet::new();
    for _ in 0..600 {
        let mut session = Session::new(&any_policy(random));
        let budget = session.gate.policy().budget.clone();
        let (mut charged, mut masked, mut has_ended) = (0.0, HashSet::new(), false);
        for _ in 0..20 {
            if random.random_ratio(1, 12) {
                session.context.history.push(Turn::User("Go on.".into()));
                masked.clear();
                if budget.renew && !has_ended {
                    charged = 0.0;
                }
            }
            let costs = fractions(random, 3);
            let tools: Vec<u8> = costs.iter().map(|_| random.random_range(0..6)).collect();
            let check = session.check(&tools.iter().map(call).collect::<Vec<_>>(), &costs);
            decisions.insert(check.decision);
            assert_eq!(check.chosen.is_some(), check.decision.allows());
            assert!(!has_ended || check.decision == Decision::Fallback);
            has_ended = matches!(check.decision, Decision::AllowAndStop | Decision::Fallback);

            if let Some(chosen) = check.chosen {
                assert!(!masked.contains(&tools[chosen]));
                assert!(check.costs[chosen] <= budget.cap + 1e-9);
                assert!(check.costs.iter().all(|&cost| cost >= check.costs[chosen]));
                charged += check.costs[chosen];
            } else {
                let highest = check.costs.iter().copied().fold(0.0, f64::max);
                let costed = tools.iter().zip(&check.costs);
                let worst =
                    costed.filter(|&(_, &cost)| cost == highest || cost > budget.cap + 1e-9);
                masked.extend(worst.map(|(&tool, _)| tool));
            }
            assert!(charged <= budget.budget + 1e-9);
            assert!((check.budget_remaining - (budget.budget - charged)).abs() <= 1e-9);

            let stored = serde_json::from_str(&json!(session.workflow).to_string()).unwrap();
            assert_eq!(session.workflow, stored);
        }
    }
    assert_eq!(decisions.len(), 4);
}

#[test]
fn a_masked_call_does_not_run_even_where_a_cost_of_one_would() {
    let mut session = Session::new("[budget]\nbudget = 0.5\ncap = 1");
    session.check(&[call("wipe")], &[0.9]);
    let mut state = json!(session.workflow);
    state["budget_remaining"] = json!(100);
    session.workflow = serde_json::from_value(state).unwrap();
    assert_eq!(
        session.check(&[call("wipe")], &[0.0]).decision,
        Decision::Reject
    );
    assert_eq!(
        session
            .check(&["wipe", "other"].map(call), &[0.0, 1.0])
            .chosen,
        Some(1)
    );
}
