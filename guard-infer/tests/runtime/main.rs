//! The runtime, with scripted costs in place of a model.

mod budget;
mod feedback;
mod policy;
mod properties;
mod rules;
#[path = "../../../testdata/support.rs"]
mod support;

use guard_infer::runtime::{Check, Gate, Policy, Workflow};
use guard_infer::{Action, Answer, Context, Cost, CostScorer, Rating, Result, Verdict, json};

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

    fn judge(&mut self, action: Action, answer: Answer) -> Check {
        self.try_check(&[action], vec![answer.into()]).unwrap()
    }
}

#[track_caller]
fn assert_near(found: f64, expected: f64) {
    assert!((found - expected).abs() < 1e-12, "{found} != {expected}");
}
