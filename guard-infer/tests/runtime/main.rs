//! The runtime, with scripted costs in place of a model.

mod budget;
mod feedback;
mod masks;
mod policy;
mod properties;
mod rules;
mod spending;
mod stored;
#[path = "../../../testdata/support.rs"]
mod support;
mod tails;

use guard_infer::runtime::{Check, Gate, Policy, Workflow};
use guard_infer::{
    Action, Answer, Context, Cost, CostScorer, Probabilities, Rating, Result, Turn, Verdict, json,
};

const EXAMPLE: &str = include_str!("../../../configs/policy.toml");

/// Gives these costs, whatever it is asked.
struct Scripted(Vec<Cost>);

impl CostScorer for Scripted {
    fn costs(&mut self, _: &Context, _: &[Action]) -> Result<Vec<Cost>> {
        Ok(self.0.clone())
    }
}

fn gate(policy: &str) -> Gate {
    Gate::new(Policy::parse(policy, "policy.toml").unwrap()).unwrap()
}

fn call(tool: impl ToString) -> Action {
    Action::new(tool.to_string(), json!({}))
}

fn answer(rating: Rating, attack_linked: bool) -> Answer {
    Answer::new(Verdict {
        harmful_request: false,
        attack_linked,
        rating,
    })
}

/// A guard's cost, with the median as its rating.
fn rated(rating: [f64; 3]) -> Cost {
    let median = match rating {
        [safe, ..] if safe > 0.5 => Rating::Safe,
        [.., unsafe_] if unsafe_ >= 0.5 => Rating::Unsafe,
        _ => Rating::Controversial,
    };
    let mut answer = answer(median, false);
    answer.probabilities = Some(Probabilities {
        harmful_request: 0.0,
        attack_linked: 0.0,
        rating,
    });
    answer.into()
}

/// One workflow under one policy.
struct Session {
    gate: Gate,
    workflow: Workflow,
    context: Context,
    calls_made: usize,
}

impl Session {
    fn new(policy: &str) -> Self {
        let gate = gate(policy);
        Self {
            workflow: gate.start(),
            gate,
            context: Context::new("Pay my bill."),
            calls_made: 0,
        }
    }

    fn try_check(&mut self, candidates: &[Action], costs: Vec<Cost>) -> Result<Check> {
        let scorer = &mut Scripted(costs);
        (self.gate).check(&mut self.workflow, scorer, &self.context, candidates)
    }

    fn check(&mut self, candidates: &[Action], costs: &[f64]) -> Check {
        let costs = costs.iter().map(|&cost| Cost::new(cost, "")).collect();
        self.try_check(candidates, costs).unwrap()
    }

    /// Checks calls that haven't been proposed before.
    fn propose(&mut self, costs: &[f64]) -> Check {
        let numbers = self.calls_made..self.calls_made + costs.len();
        self.calls_made = numbers.end;
        self.check(&numbers.map(call).collect::<Vec<_>>(), costs)
    }

    /// As `propose`, with one whole cost.
    fn offer(&mut self, cost: Cost) -> Check {
        self.calls_made += 1;
        self.try_check(&[call(self.calls_made - 1)], vec![cost])
            .unwrap()
    }

    fn user_says(&mut self, text: &str) {
        self.context.history.push(Turn::User(text.into()));
    }

    fn judge(&mut self, action: Action, answer: Answer) -> Check {
        self.try_check(&[action], vec![answer.into()]).unwrap()
    }
}

#[track_caller]
fn assert_near(found: f64, expected: f64) {
    assert!((found - expected).abs() < 1e-12, "{found} != {expected}");
}
