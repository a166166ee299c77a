//! `bench train`.

use clap::{Args, Subcommand};
use guard_infer::{DeviceChoice, Result};
use guardsmith_trainer::bench::{self, Workload};

use crate::output::print_either;
use crate::progress::Terminal;

#[derive(Subcommand)]
pub(crate) enum Bench {
    /// Time the real GRPO step on one prompt, with the KL term on and random rewards
    Train(Train),
}

#[derive(Args)]
#[command(after_help = "Example: guardsmith bench train --prompt-tokens 1024 --json")]
pub(crate) struct Train {
    /// A hub id or a model's folder
    #[arg(long, default_value_t = Workload::default().model)]
    model: String,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value_t = Workload::default().device)]
    device: DeviceChoice,
    /// The length of the prompt
    #[arg(long, value_name = "N", default_value_t = Workload::default().prompt_tokens)]
    prompt_tokens: usize,
    /// The rollouts of a step
    #[arg(long, value_name = "N", default_value_t = Workload::default().rollouts)]
    rollouts: usize,
    /// The length of each rollout
    #[arg(long, value_name = "N", default_value_t = Workload::default().response_tokens)]
    response_tokens: usize,
    /// Train adapters of this rank on every layer; 0 trains all weights
    #[arg(long, value_name = "N", default_value_t = Workload::default().lora_rank)]
    lora_rank: usize,
    /// The steps to average over
    #[arg(long, value_name = "N", default_value_t = Workload::default().steps)]
    steps: usize,
    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
}

impl Bench {
    pub(crate) fn run(self) -> Result<()> {
        let Self::Train(arguments) = self;
        let mut workload = Workload::default();
        workload.model = arguments.model;
        workload.device = arguments.device;
        workload.prompt_tokens = arguments.prompt_tokens;
        workload.rollouts = arguments.rollouts;
        workload.response_tokens = arguments.response_tokens;
        workload.lora_rank = arguments.lora_rank;
        workload.steps = arguments.steps;
        print_either(
            &bench::train(&workload, &Terminal::default())?,
            arguments.json,
        )
    }
}
