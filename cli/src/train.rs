//! `quickstart`, `train` and `export`.

use std::path::PathBuf;

use clap::Args;
use guard_infer::Result;
use guardsmith_trainer::{Config, Existing, export, quickstart, train};

use crate::output::print;
use crate::progress::Terminal;

#[derive(Args)]
struct RunOptions {
    /// Override a setting of the config, as in train.max_steps=10
    #[arg(long = "set", value_name = "KEY=VALUE")]
    overrides: Vec<String>,
    /// Go on from the run's newest checkpoint, or start afresh if it has none
    #[arg(long)]
    resume: bool,
}

impl RunOptions {
    fn existing(&self) -> Existing {
        if self.resume {
            Existing::Resume
        } else {
            Existing::Refuse
        }
    }
}

#[derive(Args)]
#[command(after_help = "Example: guardsmith quickstart --out runs/second --set seed=1")]
pub(crate) struct Quickstart {
    /// The run's folder
    #[arg(long, value_name = "RUN", default_value = "runs/quickstart")]
    out: PathBuf,
    #[command(flatten)]
    options: RunOptions,
}

impl Quickstart {
    pub(crate) fn run(self) -> Result<()> {
        let report = quickstart::run(
            &self.out,
            &self.options.overrides,
            self.options.existing(),
            &Terminal::default(),
        )?;
        print(report)
    }
}

#[derive(Args)]
#[command(
    after_help = "Example: guardsmith train configs/quickstart.toml --out runs/mine --set data.train=split/train.jsonl"
)]
pub(crate) struct Train {
    /// A TOML file of settings
    config: PathBuf,
    /// The run's folder
    #[arg(long, value_name = "RUN")]
    out: PathBuf,
    #[command(flatten)]
    options: RunOptions,
}

impl Train {
    pub(crate) fn run(self) -> Result<()> {
        let config = Config::read(&self.config, &self.options.overrides)?;
        let guard = train(
            &config,
            &self.out,
            self.options.existing(),
            &Terminal::default(),
        )?;
        print(guard.display())
    }
}

#[derive(Args)]
#[command(
    after_help = "Example: guardsmith export runs/mine/checkpoints/step-000050 --out guards/early"
)]
pub(crate) struct Export {
    /// A checkpoint's folder, or a run's for its newest checkpoint
    checkpoint: PathBuf,
    /// A new folder for the guard
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Override device, model.id or data.validation
    #[arg(long = "set", value_name = "KEY=VALUE")]
    overrides: Vec<String>,
}

impl Export {
    pub(crate) fn run(self) -> Result<()> {
        export(
            &self.checkpoint,
            &self.out,
            &self.overrides,
            &Terminal::default(),
        )?;
        print(self.out.display())
    }
}
