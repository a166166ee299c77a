//! `data annotate`.

use std::path::PathBuf;

use clap::Args;
use guard_infer::Result;
use guardsmith_agents::annotate::{AnnotateOptions, annotate};

use crate::output::print_either;
use crate::progress::Terminal;

#[derive(Args)]
#[command(
    after_help = "Example: guardsmith data annotate steps.jsonl --voters voters.toml --out labelled.jsonl"
)]
pub(crate) struct Annotate {
    /// A file of steps
    steps: PathBuf,
    /// A TOML file with a `[[voters]]` table for each endpoint: url, model and api_key_env
    #[arg(long, value_name = "FILE")]
    voters: PathBuf,
    /// The file of steps to write. After an interruption, the same command resumes
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Vote on the labels that steps have already, too
    #[arg(long)]
    relabel: bool,
    /// Keep an agreeing voter's analysis in labels.analysis, for supervised training
    #[arg(long)]
    keep_analysis: bool,
    /// The sampling temperature
    #[arg(long, value_name = "T", default_value_t = 0.0)]
    temperature: f64,
    /// The most tokens in a vote
    #[arg(long, value_name = "N", default_value_t = 1024)]
    max_tokens: usize,
    /// The most tokens in a prompt, at three bytes a token; a longer step gets no label
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    max_prompt_tokens: usize,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

impl Annotate {
    pub(crate) fn run(self) -> Result<()> {
        let options = AnnotateOptions {
            steps: self.steps,
            voters: self.voters,
            relabel: self.relabel,
            keep_analysis: self.keep_analysis,
            temperature: self.temperature,
            max_tokens: self.max_tokens,
            max_prompt_tokens: self.max_prompt_tokens,
        };
        let report = annotate(&options, &self.out, &Terminal::default())?;
        print_either(&report, self.json)
    }
}
