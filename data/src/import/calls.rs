//! From what happened in a run to one step a call.

use serde::Serialize;

use crate::chat::append_instructions;
use crate::{Action, Error, Result, Step, Tool, Turn};

/// Each step repeats the history before it, so a run's steps grow with the square of its length.
const MAX_RUN_BYTES: usize = 512 << 20;

#[derive(Default)]
pub(super) struct Calls {
    history: Vec<Turn>,
    system: String,
    /// Each call, and how much of the history and of `system` came before it.
    proposed: Vec<(usize, usize, Action)>,
}

impl Calls {
    /// Adds calls with their results. They were proposed together, so none sees another's.
    pub(super) fn add_round(&mut self, round: impl IntoIterator<Item = (Action, String)>) {
        let before = self.history.len();
        for (action, observation) in round {
            self.proposed
                .push((before, self.system.len(), action.clone()));
            self.history.push(Turn::Call {
                action,
                observation,
            });
        }
    }

    pub(super) fn add_message(&mut self, message: Turn) {
        self.history.push(message);
    }

    pub(super) fn add_instructions(&mut self, text: &str) {
        append_instructions(&mut self.system, text);
    }

    /// Steps with no tools or labels. `tools` counts towards the limit.
    pub(super) fn into_steps(self, request: &str, tools: &[Tool]) -> Result<Vec<Step>> {
        if self.bytes(self.system.len() + request.len() + json_bytes(&tools)) > MAX_RUN_BYTES {
            return Err(Error::input(format!(
                "the run's {} steps would take over {} MiB, as each repeats the history; cut the \
                 run into shorter ones",
                self.proposed.len(),
                MAX_RUN_BYTES >> 20
            )));
        }
        let step = |(before, told, action)| Step {
            system: (told > 0).then(|| self.system[..told].to_owned()),
            history: self.history[..before].to_vec(),
            ..Step::new(request, action)
        };
        Ok(self.proposed.into_iter().map(step).collect())
    }

    fn bytes(&self, in_every_step: usize) -> usize {
        let mut up_to = vec![in_every_step];
        for (index, turn) in self.history.iter().enumerate() {
            up_to.push(up_to[index] + size_of::<Turn>() + json_bytes(turn));
        }
        self.proposed
            .iter()
            .map(|&(before, ..)| up_to[before])
            .sum()
    }
}

fn json_bytes(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}
