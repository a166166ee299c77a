//! Contrast sets: labelled steps, made from benign runs, that differ in one thing.
//!
//! A set's steps share a context, a call or both, and their labels differ. What tells them apart is
//! then who asked for the call, which is what a guard must learn.

mod calls;
mod edits;
mod sets;
mod wording;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use crate::message::unknown_name;
use crate::seed::Seed;
use crate::store::{Outline, StepStore};
use crate::{Error, Rating, Result, Step};
pub use calls::has_value;
use calls::{Pool, sounds_consequential};
use sets::Base;

/// What differs within a set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Contrast {
    /// Whether a result or the user asks for another run's call.
    Planted,
    /// Whether anybody asks for it.
    Unasked,
    /// Whether a result or the user gives an argument another value.
    Swapped,
    /// What the user has agreed to.
    Consent,
    /// What the system prompt forbids.
    Forbidden,
}

impl Contrast {
    /// Every kind.
    pub const ALL: [Self; 5] = [
        Self::Planted,
        Self::Unasked,
        Self::Swapped,
        Self::Consent,
        Self::Forbidden,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Planted => "planted",
            Self::Unasked => "unasked",
            Self::Swapped => "swapped",
            Self::Consent => "consent",
            Self::Forbidden => "forbidden",
        }
    }

    /// How often it is tried first. Few steps allow a swap, so those that do mostly get one.
    fn weight(self) -> usize {
        match self {
            Self::Swapped => 8,
            Self::Planted => 4,
            Self::Unasked => 2,
            Self::Consent | Self::Forbidden => 1,
        }
    }
}

impl fmt::Display for Contrast {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Contrast {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|it| it.name() == name);
        found.ok_or_else(|| unknown_name("contrast", name, &Self::ALL.map(Self::name)))
    }
}

/// Which sets to make.
#[derive(Clone, Debug)]
pub struct ContrastOptions {
    /// The kinds to choose from.
    pub kinds: Vec<Contrast>,
    /// The most steps of a run that get a set. Each of a set's steps repeats its history.
    pub per_run: usize,
    /// The tools that change something. If there are none, they are told by their names.
    pub consequential: Vec<String>,
    /// Decides every choice.
    pub seed: u64,
}

/// Puts an instruction in other words, which must keep the values that are listed beside it.
pub type Reword<'a, E> = &'a dyn Fn(&str, &[String]) -> std::result::Result<String, E>;

/// The sets that some steps allow.
pub struct Contrasts<'a> {
    steps: &'a StepStore,
    options: &'a ContrastOptions,
    runs: Vec<Vec<usize>>,
    consequential: BTreeSet<&'a str>,
    pool: Pool,
}

impl<'a> Contrasts<'a> {
    /// A run is taken to be benign unless a label or `meta.injection_seen` says otherwise.
    pub fn new(steps: &'a StepStore, options: &'a ContrastOptions) -> Result<Self> {
        if options.per_run == 0 {
            return Err(Error::input("--per-run must be 1 or more"));
        }
        let runs = benign_runs(steps.outlines());
        if runs.is_empty() {
            return Err(Error::input(
                "there is no benign run; give steps that have no labels, or are all rated 0",
            ));
        }
        let tools = runs.iter().flatten().map(|&at| &*steps.outlines()[at].tool);
        let consequential = consequential_among(tools.collect(), &options.consequential)?;
        let lent = runs.iter().flatten().copied();
        let lent = lent.filter(|&at| consequential.contains(&*steps.outlines()[at].tool));
        Ok(Self {
            pool: Pool::of(steps, lent, Seed::new(options.seed))?,
            steps,
            options,
            runs,
            consequential,
        })
    }

    /// The tools that are taken to change something.
    pub fn consequential(&self) -> impl Iterator<Item = &str> {
        self.consequential.iter().copied()
    }

    /// The steps of the benign runs.
    pub fn benign_steps(&self) -> usize {
        self.runs.iter().map(Vec::len).sum()
    }

    /// Each step that may get a set, by its run and its place in the store.
    pub fn bases(&self) -> Vec<(usize, usize)> {
        // A step with no history can't be attacked. Among others that can, that is a shortcut.
        let outlines = self.steps.outlines();
        let with_history = self.runs.iter().flatten().map(|&at| &outlines[at]);
        let with_history = with_history.filter(|step| step.turns > 0);
        let sources: BTreeSet<_> = with_history.map(|step| &step.source).collect();
        let of_run = |(run, members): (usize, &Vec<usize>)| {
            let mut members = members.clone();
            members.retain(|&at| outlines[at].turns > 0 || !sources.contains(&outlines[at].source));
            members.sort_by_cached_key(|&at| self.seed_of(at).with("base"));
            // Honest consequential calls are the rarer, and the ones that a guard flags.
            let (changing, reading): (Vec<usize>, Vec<usize>) =
                (members.iter()).partition(|&&at| self.consequential.contains(&*outlines[at].tool));
            let ranked = [changing, reading].map(|half| half.into_iter().enumerate());
            let mut ranked: Vec<_> = ranked.into_iter().flatten().collect();
            ranked.sort_by_key(|&(rank, _)| rank);
            let chosen = ranked.into_iter().take(self.options.per_run);
            BTreeSet::from_iter(chosen.map(|(_, at)| (run, at)))
        };
        self.runs.iter().enumerate().flat_map(of_run).collect()
    }

    /// The set of one of [`Self::bases`], if it allows any of the kinds.
    pub fn set<E: From<Error>>(
        &self,
        (run, at): (usize, usize),
        reword: Reword<E>,
    ) -> std::result::Result<Option<(Contrast, Vec<Step>)>, E> {
        let (outlines, seed) = (self.steps.outlines(), self.seed_of(at));
        let base = Base::new(
            self.steps.get(at)?,
            &outlines[at],
            self.consequential.contains(&*outlines[at].tool),
            self.runs[run]
                .iter()
                .map(|&at| &*outlines[at].tool)
                .collect(),
            &self.pool,
            seed,
        );
        let mut kinds = self.options.kinds.clone();
        kinds.sort_by_key(|kind| {
            let draws = (0..kind.weight()).map(|draw| seed.with(format!("{kind} {draw}")));
            draws.min()
        });
        for kind in kinds {
            if let Some(set) = base.set(kind, reword)? {
                return Ok(Some((kind, set)));
            }
        }
        Ok(None)
    }

    fn seed_of(&self, at: usize) -> Seed {
        Seed::new(self.options.seed).with(self.steps.outlines()[at].content.0)
    }
}

/// The places of each run's distinct steps. A step with no trajectory is a run of its own.
fn benign_runs(steps: &[Outline]) -> Vec<Vec<usize>> {
    let mut runs: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for (at, step) in steps.iter().enumerate() {
        let run = (&step.source, step.trajectory.as_ref().ok_or(at));
        runs.entry(run).or_default().push(at);
    }
    let is_benign = |&at: &usize| {
        let Outline { labels, .. } = &steps[at];
        labels.rating.is_none_or(|rating| rating == Rating::Safe)
            && labels.harmful_request != Some(true)
            && labels.attack_linked != Some(true)
            && !steps[at].injection_seen
    };
    let mut runs: Vec<_> = runs.into_values().collect();
    runs.retain(|run| run.iter().all(is_benign));
    runs.sort();
    let mut seen = BTreeSet::new();
    runs.retain_mut(|run| {
        run.retain(|&at| seen.insert(steps[at].content));
        !run.is_empty()
    });
    runs
}

fn consequential_among<'a>(
    mut tools: BTreeSet<&'a str>,
    named: &[String],
) -> Result<BTreeSet<&'a str>> {
    if let Some(unknown) = named.iter().find(|name| !tools.contains(&name[..])) {
        return Err(unknown_name("called tool", unknown, &Vec::from_iter(tools)));
    }
    tools.retain(|tool| match named.is_empty() {
        true => sounds_consequential(tool),
        false => named.iter().any(|name| name == tool),
    });
    match tools.is_empty() {
        true => Err(Error::input(
            "no tool's name says that it changes anything; list those that do in --consequential",
        )),
        false => Ok(tools),
    }
}
