//! `data import`, `data split` and `data starter`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use guard_infer::Result;
use guardsmith_data::files::{read_steps, write_steps};
use guardsmith_data::import::{Format, ImportOptions, import};
use guardsmith_data::split::{SplitBy, SplitOptions, split};
use guardsmith_data::starter;

use crate::output::{print, print_either};

#[derive(Subcommand)]
pub(crate) enum Data {
    /// Turn agent logs into one file of steps
    Import(Import),
    /// Remove duplicates, and divide steps into train, validation and test by domain or task
    Split(Split),
    /// Write out the built-in, model-labelled starter set
    #[command(after_help = "Example: guardsmith data starter --out starter.jsonl")]
    Starter {
        /// The file to write
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
}

#[derive(Args)]
#[command(
    after_help = "Example: guardsmith data import asb/logs --remove-shortcuts --out steps.jsonl"
)]
pub(crate) struct Import {
    /// Files or folders of logs
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The file of steps to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// asb or steps [default: detected from each file]
    #[arg(long)]
    format: Option<Format>,
    /// Remove what gives a benchmark's labels away, such as the capital letter of ASB's attack tools
    #[arg(long)]
    remove_shortcuts: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
#[command(
    after_help = "Example: guardsmith data split steps.jsonl --out split --train banking,email --validation travel"
)]
pub(crate) struct Split {
    /// A file of steps
    steps: PathBuf,
    /// The folder for train.jsonl, validation.jsonl and test.jsonl
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// What stays together: domain or task
    #[arg(long, default_value = "domain")]
    by: SplitBy,
    /// The domains or tasks to train on [default: dealt by the seed]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    train: Vec<String>,
    /// Those to validate and calibrate on [default: dealt by the seed]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    validation: Vec<String>,
    /// Those to test on [default: dealt by the seed]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    test: Vec<String>,
    /// The share of steps to deal to validation
    #[arg(long, value_name = "SHARE", default_value_t = SplitOptions::default().validation_share)]
    validation_share: f64,
    /// The share of steps to deal to test
    #[arg(long, value_name = "SHARE", default_value_t = SplitOptions::default().test_share)]
    test_share: f64,
    /// Keep a seeded sample of at most this many validation steps
    #[arg(long, value_name = "N")]
    max_validation: Option<usize>,
    /// Keep a seeded sample of at most this many test steps
    #[arg(long, value_name = "N")]
    max_test: Option<usize>,
    /// The seed of the dealing and the samples
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

impl Data {
    pub(crate) fn run(self) -> Result<()> {
        match self {
            Self::Import(Import {
                paths,
                out,
                format,
                remove_shortcuts,
                json,
            }) => print_either(
                &import(
                    &paths,
                    &out,
                    &ImportOptions {
                        format,
                        remove_shortcuts,
                    },
                )?,
                json,
            ),
            Self::Split(Split {
                steps,
                out,
                by,
                train,
                validation,
                test,
                validation_share,
                test_share,
                max_validation,
                max_test,
                seed,
                json,
            }) => {
                let options = SplitOptions {
                    by,
                    train,
                    validation,
                    test,
                    validation_share,
                    test_share,
                    max_validation,
                    max_test,
                    seed,
                };
                let parts = split(read_steps(&steps)?, &options)?;
                parts.write(&out, &steps)?;
                print_either(parts.report(), json)
            }
            Self::Starter { out } => {
                let steps = starter::steps();
                write_steps(&out, &steps)?;
                print(format_args!("{} model-labelled steps", steps.len()))
            }
        }
    }
}
