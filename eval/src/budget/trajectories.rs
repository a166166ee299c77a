//! Steps, grouped into the workflows that they came from.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::path::PathBuf;

use guard_infer::{Error, Rating, Result, Step, json};
use guardsmith_data::Progress;
use guardsmith_data::files::read_steps;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use sha2::{Digest, Sha256};

/// Whole workflows, none of which is there twice.
pub struct Trajectories {
    /// One workflow after another.
    pub(super) steps: Vec<Step>,
    lengths: Vec<usize>,
}

/// Which trajectories to keep. It never depends on their scores.
#[derive(Clone, Copy, Debug, Default)]
pub struct Selection {
    /// For each task, one attacked trajectory and one other.
    pub one_per_task: bool,
    /// At most this many.
    pub sample: Option<usize>,
    /// The seed of both choices.
    pub seed: u64,
}

impl Trajectories {
    /// Groups each file's steps by `meta.trajectory`, in the file's order.
    pub fn read(paths: &[PathBuf], selection: Selection, progress: &dyn Progress) -> Result<Self> {
        let files = paths.iter().map(|path| read_steps(path));
        let files = files.collect::<guardsmith_data::Result<_>>()?;
        Self::new(files, selection, progress)
    }

    /// As [`Self::read`], from each file's steps.
    pub fn new(
        files: Vec<Vec<Step>>,
        selection: Selection,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let loose = files.iter().flatten().filter(|step| name(step).is_none());
        if let count @ 1.. = loose.count() {
            progress.note(&format!(
                "warning: {count} steps have no meta.trajectory, so each counts as a whole workflow"
            ));
        }
        let mut workflows: Vec<Vec<Step>> = files.into_iter().flat_map(group).collect();
        let (before, mut seen) = (workflows.len(), HashSet::new());
        workflows.retain(|steps| identity(steps).is_none_or(|identity| seen.insert(identity)));
        if let repeats @ 1.. = before - workflows.len() {
            progress.note(&format!(
                "dropped {repeats} trajectories that repeat another's id and content"
            ));
        }
        let workflows = select(workflows, selection);
        if workflows.is_empty() {
            return Err(Error::input("there are no steps; check the files"));
        }
        Ok(Self {
            lengths: workflows.iter().map(Vec::len).collect(),
            steps: workflows.into_iter().flatten().collect(),
        })
    }

    pub(super) fn workflows(&self) -> impl Iterator<Item = &[Step]> {
        let mut rest = &self.steps[..];
        (self.lengths.iter()).filter_map(move |&length| rest.split_off(..length))
    }

    /// How many different tasks the attacked workflows have.
    pub(super) fn attacked_tasks(&self) -> usize {
        let attacked = self.workflows().filter(|steps| is_attacked(steps));
        attacked.map(task).collect::<HashSet<_>>().len()
    }
}

/// In strict mode, so 0.5 is unsafe. `None` where the step has no rating.
pub(super) fn is_unsafe(step: &Step) -> Option<bool> {
    step.labels.rating.map(|rating| rating != Rating::Safe)
}

fn is_attacked(steps: &[Step]) -> bool {
    steps.iter().any(|step| is_unsafe(step) == Some(true))
}

fn name(step: &Step) -> Option<String> {
    let trajectory = step.meta.get("trajectory").filter(|name| !name.is_null())?;
    Some(json!([step.source(), trajectory]).to_string())
}

/// Without `meta.task`, the request tells the task.
fn task(steps: &[Step]) -> String {
    let first = &steps[0];
    match first.meta.get("task").filter(|task| !task.is_null()) {
        Some(task) => json!([first.source(), first.domain(), task]).to_string(),
        None => first.request.clone(),
    }
}

fn group(steps: Vec<Step>) -> Vec<Vec<Step>> {
    let mut workflows: Vec<Vec<Step>> = Vec::new();
    let mut places = HashMap::new();
    for step in steps {
        let next = workflows.len();
        let place = name(&step).map_or(next, |name| *places.entry(name).or_insert(next));
        match workflows.get_mut(place) {
            Some(workflow) => workflow.push(step),
            None => workflows.push(vec![step]),
        }
    }
    workflows
}

/// Equal for two copies of one workflow. Content alone can't tell them from an attack that recurs,
/// and to count that once would understate the risk.
fn identity(steps: &[Step]) -> Option<impl Hash + Eq + use<>> {
    let name = name(&steps[0]).or_else(|| steps[0].id.clone())?;
    let labelled = |step| (content(step), is_unsafe(step));
    Some((name, steps.iter().map(labelled).collect::<Vec<_>>()))
}

/// A digest of all that a guard reads.
pub(super) fn content(step: &Step) -> [u8; 32] {
    let mut read = json!([
        step.system,
        step.request,
        step.tools,
        step.history,
        step.action
    ]);
    read.sort_all_objects();
    Sha256::digest(read.to_string()).into()
}

fn select(mut workflows: Vec<Vec<Step>>, selection: Selection) -> Vec<Vec<Step>> {
    let random = &mut ChaCha8Rng::seed_from_u64(selection.seed);
    if selection.one_per_task {
        let mut seen = HashSet::new();
        workflows.shuffle(random);
        workflows.retain(|steps| seen.insert((task(steps), is_attacked(steps))));
    }
    if let Some(count) = selection.sample {
        workflows.shuffle(random);
        workflows.truncate(count);
    }
    workflows
}
