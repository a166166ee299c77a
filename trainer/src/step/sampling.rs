//! A step's groups: each is sampled by one rank or by servers, and then known to all.

use guardsmith_model::Decoder;
use guardsmith_rollout::{Decoding, Engine, Prompted, Rollout, Sampling};

use super::group::{Group, GroupKind, Problem};
use super::{Learner, spread};
use crate::memory::Stage;
use crate::{Error, Result};

/// The rollouts of each prompt.
type Written = Vec<Vec<Rollout>>;

/// What writes the answers that have free text.
pub enum Source<'a> {
    /// The policy as a local [`Engine`], with the prompts divided among the ranks.
    Local(Decoding),
    /// Rollout servers. Every rank calls this with the policy and all the prompts.
    Served(&'a mut dyn FnMut(&Decoder, &[Prompted]) -> Result<Written>),
    /// Rollouts to take as the policy's own.
    #[cfg(test)]
    Stored(Written),
}

/// The prompts whose answers can't be listed, in order.
pub(crate) fn free_text_prompts<'a>(problems: &[Problem<'a>]) -> Vec<Prompted<'a>> {
    let prompted = |&Problem {
                        prompt,
                        grammar,
                        key,
                        ..
                    }: &Problem<'a>| Prompted {
        prompt,
        grammar,
        key,
    };
    let all = problems.iter().map(prompted);
    all.filter(|one| one.grammar.outcomes().is_none()).collect()
}

impl Learner {
    /// A group for each problem. Direct answers are listed, and nothing is computed for them.
    pub(super) fn sample<'a>(
        &self,
        problems: &'a [Problem<'a>],
        source: Source,
    ) -> Result<Vec<Group<'a>>> {
        let prompts = free_text_prompts(problems);
        let (written, kind_of): (_, fn(&[Rollout]) -> GroupKind) = match source {
            Source::Local(decoding) => (self.generate(&prompts, decoding)?, |_| GroupKind::Sampled),
            Source::Served(generate) => (generate(&self.policy, &prompts)?, served),
            #[cfg(test)]
            Source::Stored(written) => (written, |_| GroupKind::Sampled),
        };
        let (mut written, rollouts) = (written.into_iter(), self.rollout.per_prompt);
        let is_exact = self.train.exact_gradient;
        let group = |problem: &'a Problem<'a>| match problem.grammar.outcomes() {
            Some(all) => Group::new(problem, GroupKind::Listed { rollouts, is_exact }, all),
            None => {
                let answers = written.next().unwrap_or_default();
                Group::new(problem, kind_of(&answers), answers)
            }
        };
        Ok(problems.iter().map(group).collect())
    }

    /// Each rank samples its share of the prompts, and gets the others' rollouts.
    fn generate(&self, prompts: &[Prompted], decoding: Decoding) -> Result<Written> {
        let sampling = Sampling {
            rollouts: self.rollout.per_prompt,
            temperature: self.rollout.temperature,
            batch_prompts: self.rollout.batch_prompts,
            decoding,
        };
        let most_tokens =
            |one: &Prompted| one.prompt.len() + sampling.rollouts * one.grammar.max_tokens();
        let own = spread::own_share(prompts.iter().map(most_tokens).enumerate(), &self.ranks);
        let own_prompts: Vec<Prompted> = own.iter().map(|&index| prompts[index]).collect();
        let sampled = Stage::Rollout.run(|| Ok(self.policy.generate(&own_prompts, sampling)?))?;

        let mut written = vec![Vec::new(); prompts.len()];
        for (&index, rollouts) in own.iter().zip(sampled) {
            written[index] = rollouts;
        }
        let found = own.iter().map(|&index| (index, &written[index][..]));
        for (index, rollouts) in spread::exchange(found, &self.ranks)? {
            let follow = |decisions| prompts.get(index)?.grammar.follow(decisions);
            let rebuilt: Option<_> = rollouts.into_iter().map(follow).collect();
            written[index] = rebuilt.ok_or_else(|| {
                Error::Unavailable("another rank's answers don't fit this one's prompts; run the same guardsmith on all".into())
            })?;
        }
        Ok(written)
    }
}

/// Keeps the server's log-probabilities, as the policy's will take their place in the answers.
fn served(answers: &[Rollout]) -> GroupKind {
    let log_probs = |answer: &Rollout| answer.decisions.iter().map(|one| one.log_prob).collect();
    GroupKind::Served {
        log_probs: answers.iter().map(log_probs).collect(),
        rescored: 0,
    }
}
