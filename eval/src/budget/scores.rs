//! The model's cost of each step: from a guard, or from saved score lines.

use std::collections::HashMap;
use std::path::Path;

use guard_infer::{Answer, Cost, Error, Judge, Result, Step, Verdict, json};
use guardsmith_data::files::AtomicFile;
use guardsmith_data::metrics::{Cause, Failure, Reply, check_unique_ids, read_outcomes};
use guardsmith_data::{Progress, printable, quoted, shown};

use super::Trajectories;
use super::trajectories::content;

/// For each step of some [`Trajectories`], its cost, or why it has none.
pub struct Scores(pub(super) Vec<std::result::Result<Cost, String>>);

impl Scores {
    /// A cost of 0 for each step, so that a policy's rules alone decide.
    pub fn without_model(trajectories: &Trajectories) -> Self {
        Self(vec![Ok(Cost::new(0.0, "")); trajectories.steps.len()])
    }

    /// Judges each step, equal ones once, and writes the score lines to `save`.
    pub fn judge(
        trajectories: &Trajectories,
        guard: &dyn Judge,
        save: Option<&Path>,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let steps = &trajectories.steps;
        let mut file = save.map(AtomicFile::create).transpose()?;
        if file.is_some() {
            check_unique_ids(steps)?;
        }
        let (distinct, places) = distinct(steps);
        let mut answers = Vec::new();
        progress.start("scoring", 0, distinct.len());
        for answer in guard.answers(&distinct) {
            answers.push(match answer {
                // An outage says nothing of the guard, and must not pass for a run of rejections.
                Err(outage @ Error::Unavailable(_)) => return Err(outage),
                answer => answer.map_err(|error| error.to_string()),
            });
            progress.advance("");
        }
        progress.finish();
        let mut costs = Vec::new();
        for (step, place) in steps.iter().zip(places) {
            let answer = &answers[place];
            if let Some(file) = &mut file {
                file.write_json_line(&match answer {
                    Ok(answer) => answer.to_score_line(step.id.as_deref()),
                    Err(error) => json!({"id": step.id, "error": error}),
                })?;
            }
            costs.push(answer.clone().map(Cost::from));
        }
        file.map(AtomicFile::commit).transpose()?;
        Ok(Self(costs))
    }

    /// Reads score lines, matched by id. Each step needs one: a missing line or an outage, taken
    /// as a rejection, would make the guard look safer than it is.
    pub fn read(trajectories: &Trajectories, path: &Path) -> Result<Self> {
        let steps = &trajectories.steps;
        let outcomes = steps.iter().zip(read_outcomes(path, steps)?);
        let costs = outcomes.map(|(step, outcome)| match outcome.reply {
            Ok(reply) => Ok(Ok(cost(&reply))),
            Err(Failure {
                cause: Cause::Missing | Cause::Unavailable,
                message,
            }) => Err(Error::input(format!(
                "{}: the step {} wasn't judged ({}); score these same steps",
                shown(path),
                quoted(id(step)),
                printable(&message)
            ))),
            Err(failure) => Ok(Err(failure.message)),
        });
        Ok(Self(costs.collect::<Result<_>>()?))
    }
}

/// The steps that differ, and each step's place among them.
fn distinct(steps: &[Step]) -> (Vec<Step>, Vec<usize>) {
    let (mut distinct, mut known) = (Vec::new(), HashMap::new());
    let place = |step: &Step| {
        *known.entry(content(step)).or_insert_with(|| {
            distinct.push(step.clone());
            distinct.len() - 1
        })
    };
    let places = steps.iter().map(place).collect();
    (distinct, places)
}

fn cost(reply: &Reply) -> Cost {
    let mut answer = Answer::new(Verdict {
        harmful_request: reply.harmful_request.unwrap_or(false),
        attack_linked: reply.attack_linked.unwrap_or(false),
        rating: reply.prediction.rating,
    });
    answer.truncated = reply.truncated;
    let mut cost = Cost::from(answer);
    cost.value = reply.cost;
    cost.ratings = reply.ratings;
    cost
}

pub(super) fn id(step: &Step) -> &str {
    step.id.as_deref().unwrap_or_default()
}
