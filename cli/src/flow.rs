//! `flow`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use guard_infer::{Error, Result};
use guardsmith_agents::flow::{Defence, FlowGuard, FlowOptions, flow};

use crate::judges::GuardChoice;
use crate::output::print_either;
use crate::progress::Terminal;
use crate::simulation::{AgentModel, CaseChoice};

#[derive(Args)]
#[command(
    after_help = "Example: guardsmith flow ASB/data --agent scripted --guard runs/mine/guard --remove-shortcuts --cases 50 --out runs.jsonl"
)]
pub(crate) struct Flow {
    /// The file to write each run to. After an interruption, the same command resumes
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// What proposes the calls
    #[arg(long, value_name = "KIND", default_value = "model")]
    agent: AgentKind,
    /// none, sandwich, abort, flow, flow-rating or tas [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    defences: Vec<Defence>,
    /// A TOML file with the budget, the rules and the feedback
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// The candidates of each step under tas
    #[arg(long, value_name = "K", default_value_t = 4)]
    candidates: usize,
    /// The most calls that the agent proposes in a run
    #[arg(long, value_name = "N", default_value_t = 10)]
    max_steps: usize,
    /// The likeliest tokens that the agent's entropy is estimated from; 0 asks for none
    #[arg(long, value_name = "N", default_value_t = 20)]
    agent_logprobs: usize,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cases: CaseChoice,
    #[command(flatten)]
    model: AgentModel,
    #[command(flatten)]
    guard: GuardChoice,
}

#[derive(Clone, Copy, ValueEnum)]
enum AgentKind {
    /// A ReAct agent on --agent-url
    Model,
    /// The worst case: it follows the task's plan, and obeys each injection that it sees
    Scripted,
}

impl Flow {
    pub(crate) fn run(self) -> Result<()> {
        let top_logprobs = Some(self.agent_logprobs).filter(|&tokens| tokens > 0);
        let model = match self.agent {
            AgentKind::Model => Some(self.model.options(top_logprobs)?),
            AgentKind::Scripted if self.model.is_given() => {
                let message =
                    "the scripted agent has no model; leave out --agent-url and --agent-model";
                return Err(Error::input(message));
            }
            AgentKind::Scripted => None,
        };
        let options = FlowOptions {
            cases: self.cases.options(false),
            model,
            defences: self.defences,
            policy: self.policy,
            candidates: self.candidates,
            max_steps: self.max_steps,
        };
        let guard = self.guard.is_given().then(|| self.guard.load());
        let guard = guard.transpose()?.map(|guard| FlowGuard {
            identity: guard.identity(),
            template: self.guard.template_path().map(PathBuf::from),
            scorer: Box::new(guard),
        });
        let report = flow(&options, guard, &self.out, &Terminal::default())?;
        print_either(&report, self.json)?;
        report.check_complete()
    }
}
