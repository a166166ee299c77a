//! `budget`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use guard_infer::Result;
use guard_infer::runtime::Policy;
use guardsmith_data::files::check_output;
use guardsmith_eval::budget::{
    Grid, Log, Scores, Selection, Target, Trajectories, calibrate, replay,
};

use crate::judges::GuardChoice;
use crate::output::print_either;
use crate::progress::Terminal;

#[derive(Args)]
#[command(after_help = "Example: guardsmith budget replay test.jsonl --guard runs/mine/guard")]
pub(crate) struct Budget {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Choose the budget and cap that meet a safety target and lose the least benign work
    Calibrate(Calibrate),
    /// Run logged trajectories through a policy, and report safety and utility
    Replay(Replay),
}

#[derive(Args)]
#[command(
    after_help = "Example: guardsmith budget calibrate held-out.jsonl --guard runs/mine/guard --target 0.05 --out policy.toml"
)]
struct Calibrate {
    /// The policy to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// The largest share of attacked workflows in which an unsafe call may run
    #[arg(long, value_name = "SHARE", default_value_t = 0.05)]
    target: f64,
    /// How sure to be of that
    #[arg(long, value_name = "SHARE", default_value_t = 0.95)]
    confidence: f64,
    #[command(flatten)]
    logs: Logs,
}

#[derive(Args)]
#[command(
    after_help = "Example: guardsmith budget replay test.jsonl --predictions scores.jsonl --policy policy.toml --plot sweep.svg"
)]
struct Replay {
    /// Try other budgets and caps too; --budgets, --caps and --plot imply it
    #[arg(long)]
    sweep: bool,
    /// Plot the sweep's safety against its utility, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    logs: Logs,
}

#[derive(Args)]
struct Logs {
    /// Files of labelled steps: whole trajectories, told apart by meta.trajectory
    #[arg(required = true)]
    steps: Vec<PathBuf>,
    /// The policy to start from [default: the built-in one]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Saved scores in place of a guard, matched to the steps by id
    #[arg(long, value_name = "FILE", conflicts_with = "GuardChoice")]
    predictions: Option<PathBuf>,
    /// Use the policy's rules alone, in place of a guard
    #[arg(long, requires = "policy", conflicts_with_all = ["GuardChoice", "predictions"])]
    rules_only: bool,
    /// Save the guard's scores, for --predictions
    #[arg(long, value_name = "FILE", conflicts_with_all = ["predictions", "rules_only"])]
    scores: Option<PathBuf>,
    /// The budgets to try [default: 0.25,0.5,1,2,4]
    #[arg(long, value_name = "NUMBERS", value_delimiter = ',')]
    budgets: Vec<f64>,
    /// The caps to try [default: 0.05,0.1,…,1]
    #[arg(long, value_name = "NUMBERS", value_delimiter = ',')]
    caps: Vec<f64>,
    /// Keep one attacked trajectory of each task, and one other
    #[arg(long)]
    one_per_task: bool,
    /// Keep a sample of at most this many trajectories
    #[arg(long, value_name = "N")]
    sample: Option<NonZeroUsize>,
    /// The seed of --one-per-task and --sample
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    guard: GuardChoice,
}

impl Budget {
    pub(crate) fn run(self) -> Result<()> {
        match self.command {
            Command::Calibrate(command) => command.run(),
            Command::Replay(command) => command.run(),
        }
    }
}

impl Calibrate {
    fn run(self) -> Result<()> {
        let target = Target::new(self.target, self.confidence)?;
        let grid = Grid::new(&self.logs.budgets, &self.logs.caps)?;
        let log = self.logs.assess(Some(&self.out))?;
        let calibration = calibrate(&log, &grid, target, &Terminal::default())?;
        calibration.write_policy(&self.out)?;
        print_either(&calibration, self.logs.json)
    }
}

impl Replay {
    fn run(self) -> Result<()> {
        let Logs { budgets, caps, .. } = &self.logs;
        let grid = Grid::new(budgets, caps)?;
        let sweeps = self.sweep || self.plot.is_some() || !budgets.is_empty() || !caps.is_empty();
        let log = self.logs.assess(self.plot.as_deref())?;
        let replay = replay(&log, sweeps.then_some(&grid))?;
        print_either(&replay, self.logs.json)?;
        self.plot.map_or(Ok(()), |path| replay.write_plot(&path))
    }
}

impl Logs {
    fn assess(&self, out: Option<&Path>) -> Result<Log> {
        let inputs = self
            .steps
            .iter()
            .chain(&self.policy)
            .chain(&self.predictions);
        let mut in_use: Vec<&Path> = inputs.map(PathBuf::as_path).collect();
        in_use.extend(self.guard.template_path());
        for output in out.into_iter().chain(self.scores.as_deref()) {
            check_output(output, &in_use)?;
            in_use.push(output);
        }
        let policy = self.policy.as_deref().map(Policy::read).transpose()?;
        let policy = policy.unwrap_or_default();
        if self.rules_only {
            policy.require_rules()?;
        }
        let progress = &Terminal::default();
        let selection = Selection {
            one_per_task: self.one_per_task,
            sample: self.sample.map(NonZeroUsize::get),
            seed: self.seed,
        };
        let trajectories = &Trajectories::read(&self.steps, selection, progress)?;
        let scores = match &self.predictions {
            Some(path) => Scores::read(trajectories, path)?,
            None if self.rules_only => Scores::without_model(trajectories),
            None => Scores::judge(
                trajectories,
                &*self.guard.load()?,
                self.scores.as_deref(),
                progress,
            )?,
        };
        Log::new(trajectories, scores, policy, progress)
    }
}
