//! When the user sets a new task.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::runtime::digest::{Digest, UserMark};

/// How many of the user's earlier messages are known again.
const REMEMBERED: usize = 16;

/// Follows the workflow's first request alone: a later one may be the agent's own, to a sub-agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Task {
    user: UserMark,
    /// Newest first. A check that comes late, or a history that is wound back, ends in one of them.
    earlier: VecDeque<Digest>,
}

impl Task {
    pub(super) fn new(user: &UserMark) -> Self {
        Self {
            user: user.clone(),
            earlier: VecDeque::new(),
        }
    }

    /// Moves on to the user's newest message, and says whether there was one.
    pub(super) fn advance(&mut self, user: &UserMark) -> bool {
        let is_known = (user.last_message.iter()).any(|last| self.earlier.contains(last));
        let is_repeat = is_known && user.later_messages <= self.user.later_messages;
        if is_repeat || !user.is_after(&self.user) {
            return false;
        }
        if let Some(last) = std::mem::replace(&mut self.user, user.clone()).last_message {
            self.earlier.push_front(last);
            self.earlier.truncate(REMEMBERED);
        }
        true
    }
}
