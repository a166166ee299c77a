//! `config` and `completions`, which print files that are built in.

use clap::{Args, CommandFactory};
use clap_complete::Shell;
use guard_infer::Result;
use guardsmith_trainer::{built_in_config, built_in_names};

use crate::Cli;
use crate::output::print;

#[derive(Args)]
#[command(after_help = "Example: guardsmith config best-cpu > mine.toml")]
pub(crate) struct Config {
    /// The config to print; without it, the names are listed
    name: Option<String>,
}

impl Config {
    pub(crate) fn run(self) -> Result<()> {
        match self.name {
            Some(name) => print(built_in_config(&name)?.trim_end()),
            None => print(built_in_names().join("\n")),
        }
    }
}

#[derive(Args)]
#[command(
    after_help = "Example: guardsmith completions bash > ~/.local/share/bash-completion/completions/guardsmith"
)]
pub(crate) struct Completions {
    /// The shell
    shell: Shell,
}

impl Completions {
    pub(crate) fn run(self) -> Result<()> {
        // The generator panics if a write fails, so it never gets the real output.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "guardsmith", &mut script);
        print(String::from_utf8_lossy(&script).trim_end())
    }
}
