//! The calls that were rejected, and whose word lifts that.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::runtime::digest::{Digest, UserMark};

/// Bounds the state at about 36 kB.
const MAX_MASKS: usize = 1024;

/// A conversation's own fields take the room of this many masks.
const CONVERSATION_WEIGHT: usize = 5;

/// A mask holds under every request of the workflow. It belongs to the request that it was met
/// under, since another may be a sub-agent's, whose "user" is the agent itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Masks(Vec<Conversation>);

/// What was rejected under one request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Conversation {
    user: UserMark,
    /// Since its user last spoke.
    masked: BTreeSet<Digest>,
    /// Before that, and still masked under another request. Without these, a user could never
    /// approve a call once a summary had replaced the request.
    lifted: BTreeSet<Digest>,
}

impl Masks {
    /// Whether the call may not run in this user's conversation.
    pub(super) fn cover(&self, call: &Digest, user: &UserMark) -> bool {
        let lifts = |own: &Conversation| own.user.has_request_of(user) && own.lifted.contains(call);
        self.0.iter().any(|any| any.masked.contains(call)) && !self.0.iter().any(lifts)
    }

    pub(super) fn add(&mut self, call: &Digest, user: &UserMark) {
        for conversation in &mut self.0 {
            conversation.lifted.remove(call);
        }
        match (self.0.iter_mut()).find(|own| own.user.has_request_of(user)) {
            Some(own) => own.masked.extend([call.clone()]),
            None => self.0.push(Conversation {
                user: user.clone(),
                masked: [call.clone()].into(),
                lifted: BTreeSet::new(),
            }),
        }
    }

    /// Lifts the masks of a conversation whose user has spoken since.
    pub(super) fn hear(&mut self, user: &UserMark) {
        let Some(own) = self.0.iter_mut().find(|own| user.is_after(&own.user)) else {
            return;
        };
        own.user = user.clone();
        own.lifted.append(&mut own.masked);
        let masked = self.0.iter().flat_map(|any| any.masked.iter().cloned());
        let masked: BTreeSet<Digest> = masked.collect();
        self.0.retain_mut(|any| {
            any.lifted.retain(|call| masked.contains(call));
            !(any.masked.is_empty() && any.lifted.is_empty())
        });
    }

    /// No mask may be forgotten, so this must end the workflow.
    pub(super) fn are_too_many(&self) -> bool {
        let weight = |any: &Conversation| CONVERSATION_WEIGHT + any.masked.len() + any.lifted.len();
        self.0.iter().map(weight).sum::<usize>() > CONVERSATION_WEIGHT + MAX_MASKS
    }
}
