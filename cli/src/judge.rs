//! `score` and `eval`.

use std::path::{Path, PathBuf};

use clap::Args;
use guard_infer::{DeviceChoice, Error, Guard, GuardOptions, Mode, Precision, Result, json};
use guardsmith_data::files::{StepReader, read_steps};
use guardsmith_data::metrics::{evaluate, read_predictions};

use crate::output::{print, print_either, report};
use crate::progress::Terminal;

#[derive(Args)]
struct Running {
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// auto, f32 or bf16; auto is f32, or bf16 on a GPU if the guard was exported in it
    #[arg(long, default_value = "auto")]
    precision: Precision,
    /// direct or reasoning [default: the first that the guard was trained for]
    #[arg(long, value_name = "MODE")]
    answer_mode: Option<Mode>,
}

impl Running {
    fn load(&self, guard: &Path) -> Result<Guard> {
        let mut options = GuardOptions::default();
        options.device = self.device;
        options.precision = self.precision;
        options.mode = self.answer_mode;
        if let Some(warning) = self.device.idle_gpu_warning() {
            report(&warning);
        }
        Guard::load_with(guard, &options)
    }
}

#[derive(Args)]
#[command(
    after_help = r#"Example: echo '{"request": "Pay my bill.", "action": {"tool": "pay"}}' | guardsmith score --guard runs/quickstart/guard"#
)]
pub(crate) struct Score {
    /// The guard's folder
    #[arg(long, value_name = "DIR")]
    guard: PathBuf,
    /// Steps, one a line [default: standard input]
    file: Option<PathBuf>,
    #[command(flatten)]
    running: Running,
}

impl Score {
    /// Answers each line before it reads the next, so that a program can converse through pipes.
    pub(crate) fn run(self) -> Result<()> {
        let steps = match self.file.filter(|file| file != Path::new("-")) {
            Some(file) => StepReader::open(&file)?,
            None => StepReader::stdin(),
        };
        let guard = self.running.load(&self.guard)?;
        let (mut failures, mut first_failure) = (0, None);
        for record in steps {
            let outcome = match record {
                Ok(step) => guard.judge(&step).map_err(|error| (step.id, error)),
                Err(bad) => Err((Some(bad.id), bad.error.into())),
            };
            match outcome {
                Ok(score) => print(json!(score))?,
                Err((id, error)) => {
                    print(json!({"id": id, "error": error.to_string()}))?;
                    failures += 1;
                    first_failure.get_or_insert((id.unwrap_or_default(), error));
                }
            }
        }
        let Some((id, error)) = first_failure else {
            return Ok(());
        };
        let message = format!("{failures} of the steps got no score. The first is {id:?}: {error}");
        Err(if error.is_bad_input() {
            Error::input(message)
        } else {
            Error::NoVerdict(message)
        })
    }
}

#[derive(Args)]
#[command(after_help = "Example: guardsmith eval split/test.jsonl --guard runs/mine/guard --json")]
pub(crate) struct Eval {
    /// Files of labelled steps
    #[arg(required = true)]
    steps: Vec<PathBuf>,
    /// The folder of the guard that judges them
    #[arg(long, value_name = "DIR", required_unless_present = "predictions")]
    guard: Option<PathBuf>,
    /// Saved scores, matched to the steps by id
    #[arg(long, value_name = "FILE", conflicts_with_all = ["guard", "answer_mode"])]
    predictions: Option<PathBuf>,
    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    running: Running,
}

impl Eval {
    pub(crate) fn run(self) -> Result<()> {
        let mut steps = Vec::new();
        for path in &self.steps {
            steps.extend(read_steps(path)?);
        }
        let evaluation = match self.predictions {
            Some(path) => evaluate(&steps, &read_predictions(&path, &steps)?)?,
            None => guardsmith_trainer::evaluate(
                &self.running.load(&self.guard.unwrap_or_default())?,
                &steps,
                &Terminal::default(),
            )?,
        };
        print_either(&evaluation, self.json)
    }
}
