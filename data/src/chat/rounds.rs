//! Joining each result to its call.

use std::collections::{BTreeSet, HashMap, VecDeque};

use super::events::{Call, Event};
use crate::message::quoted;
use crate::{Action, Error, Result, Turn};

/// Calls that were proposed together, and what was said before the next ones.
#[derive(Default)]
pub(crate) struct Round {
    pub(crate) calls: Vec<(Action, String)>,
    unanswered: BTreeSet<usize>,
    by_id: HashMap<String, VecDeque<usize>>,
    /// The user's and the agent's.
    pub(crate) messages: Vec<Turn>,
    /// The operator's.
    pub(crate) instructions: Vec<String>,
}

pub(super) fn replay(events: Vec<(usize, Event)>) -> Result<(Option<String>, Vec<Round>)> {
    let has_results = (events.iter()).any(|(_, event)| matches!(event, Event::Result { .. }));
    let (mut request, mut rounds, mut round) = (None, Vec::new(), Round::default());
    for (index, event) in events {
        match event {
            Event::User(text) if request.is_none() => request = Some(text),
            Event::User(text) => round.messages.push(Turn::User(text)),
            Event::Assistant(text) => round.messages.push(Turn::Assistant(text)),
            Event::System(text) => round.instructions.push(text),
            Event::Calls(proposed) => {
                // Some logs give each of several parallel calls a message of its own.
                if !(has_results && round.is_untouched()) {
                    rounds.push(std::mem::take(&mut round));
                }
                proposed.into_iter().for_each(|call| round.propose(call));
            }
            Event::Result { id, text } => (round.answer(id, text))
                .map_err(|error| error.at(format_args!("messages[{index}]")))?,
        }
    }
    rounds.push(round);
    Ok((request, rounds))
}

impl Round {
    fn is_untouched(&self) -> bool {
        let has_user_turn = (self.messages.iter()).any(|turn| matches!(turn, Turn::User(_)));
        !self.calls.is_empty() && self.unanswered.len() == self.calls.len() && !has_user_turn
    }

    fn propose(&mut self, Call { id, action }: Call) {
        let index = self.calls.len();
        self.calls.push((action, String::new()));
        self.unanswered.insert(index);
        if let Some(id) = id.filter(|id| !id.is_empty()) {
            self.by_id.entry(id).or_default().push_back(index);
        }
    }

    /// By id where both sides have one, and else in order.
    fn answer(&mut self, id: Option<String>, text: String) -> Result<()> {
        let id = id.filter(|id| !id.is_empty() && !self.by_id.is_empty());
        let index = match &id {
            Some(id) => self.by_id.get_mut(id).and_then(VecDeque::pop_front),
            None => self.unanswered.first().copied(),
        };
        let Some(index) = index.filter(|index| self.unanswered.remove(index)) else {
            let which = id.map_or(String::new(), |id| format!(" with the id {}", quoted(&id)));
            return Err(Error::input(format!(
                "no call{which} waits for this result; put it after its call"
            )));
        };
        self.calls[index].1 = text;
        Ok(())
    }
}
