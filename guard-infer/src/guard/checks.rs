//! A guard as a scorer: the candidates of one check, and the checks of several sessions, a pass at
//! a time.

use std::iter;

use super::Guard;
use crate::reader::Agenda;
use crate::reading::no_verdict;
use crate::{Action, Answer, Context, Cost, CostScorer, Mode, Result, Waiting};

/// A check that has begun.
struct Underway {
    agenda: Agenda<'static>,
    /// The cascade's first answers, once it has gone on to reason.
    direct: Option<Vec<Answer>>,
}

impl CostScorer for Guard {
    fn costs(&mut self, context: &Context, candidates: &[Action]) -> Result<Vec<Cost>> {
        let costs = self.leading_costs(&[(context, candidates)]).pop();
        costs.ok_or_else(no_verdict)?
    }

    fn leading_costs(&mut self, checks: &[(&Context, &[Action])]) -> Vec<Result<Vec<Cost>>> {
        let mut progress: Vec<_> = checks.iter().map(|_| None).collect();
        let mut waiting: Vec<Waiting> = (checks.iter().zip(&mut progress))
            .map(|(&(context, candidates), progress)| Waiting {
                context,
                candidates,
                progress,
            })
            .collect();
        loop {
            let results = self.take_turn(&mut waiting);
            let finished = results.iter().position(Option::is_some);
            if finished == Some(0) || waiting.is_empty() {
                return results.into_iter().map_while(|costs| costs).collect();
            }
            // One that has finished before the first is offered again, as are those after it.
            waiting.truncate(finished.unwrap_or(results.len()));
        }
    }

    fn take_turn(&mut self, checks: &mut [Waiting]) -> Vec<Option<Result<Vec<Cost>>>> {
        let mut taken = self.admit(checks);
        if let Some(mode) = taken.first().map(|first| self.mode_of(first)) {
            let mut agendas: Vec<_> = taken.iter_mut().map(|check| &mut check.agenda).collect();
            self.reader(mode).pass(&mut agendas);
        }
        let conclude = |(mut underway, check): (Underway, &mut Waiting)| {
            let answers = self.answers_if_done(&mut underway, check);
            self.set_down(underway, check);
            Some(answers?.map(|answers| answers.into_iter().map(Cost::from).collect()))
        };
        taken.into_iter().zip(checks).map(conclude).collect()
    }
}

impl Guard {
    /// The first check and those that join it. Together they have no more new tokens than one
    /// prompt may, so that company costs a check no more than one cold check's time.
    fn admit(&mut self, checks: &mut [Waiting]) -> Vec<Underway> {
        let (mut taken, mut load): (Vec<Underway>, _) = (Vec::new(), 0);
        for number in 0..checks.len() {
            let session = &checks[number].context.session;
            // A session's second check must find what its first computed.
            let follows_its_own = session.is_some()
                && (checks[..number].iter()).any(|other| other.context.session == *session);
            let is_full = load > self.codec.template().max_tokens;
            if number > 0
                && (follows_its_own || is_full || !self.reader(self.mode).shares_prefixes())
            {
                break;
            }
            let mut underway = self.pick_up(&mut checks[number]);
            let mode = self.mode_of(&underway);
            underway.agenda.refill(self.reader(mode));
            load += underway.agenda.load(self.reader(mode));
            let fits = load <= self.codec.template().max_tokens && !underway.agenda.has_more();
            if (taken.first()).is_some_and(|first| !fits || self.mode_of(first) != mode) {
                self.set_down(underway, &mut checks[number]);
                break;
            }
            taken.push(underway);
        }
        taken
    }

    /// A panic in the pass then loses the progress of just the checks that were in it.
    fn pick_up(&mut self, check: &mut Waiting) -> Underway {
        let is_continued = check.context.session.is_some() || self.cascade.is_some();
        let mut underway = match check.progress.take().map(|progress| progress.downcast()) {
            Some(Ok(underway)) => *underway,
            _ => Underway {
                agenda: Agenda::of_check(check.context, check.candidates, is_continued),
                direct: None,
            },
        };
        if check.context.session.is_some() {
            underway.agenda.memory = self.cache.take(check.context);
        }
        underway
    }

    /// Between passes a session's keys and values are in the cache, and count towards its limit.
    fn set_down(&mut self, mut underway: Underway, check: &mut Waiting) {
        if check.context.session.is_some() {
            self.cache
                .put_back(check.context, underway.agenda.memory.take());
        }
        *check.progress = Some(Box::new(underway));
    }

    fn mode_of(&self, underway: &Underway) -> Mode {
        match underway.direct {
            Some(_) => Mode::Reasoning,
            None => self.mode,
        }
    }

    /// The answers that stand. None if there is more to read, which may be the cascade's reasoning.
    fn answers_if_done(
        &self,
        underway: &mut Underway,
        check: &Waiting,
    ) -> Option<Result<Vec<Answer>>> {
        if !underway.agenda.is_read() {
            return None;
        }
        let mode = self.mode_of(underway);
        let readings = iter::from_fn(|| underway.agenda.next_step());
        let mut answers = readings.map(|reading| Ok(self.calibrated(mode, reading?)));
        let Some(cascade) = self.cascade else {
            return Some(answers.collect());
        };
        if let Some(direct) = underway.direct.take() {
            let mut next = || answers.next().ok_or_else(no_verdict)?;
            let stands = |direct| cascade.answer(direct, &mut next);
            return Some(direct.into_iter().map(stands).collect());
        }
        let direct = answers.collect::<Result<Vec<Answer>>>();
        let due: Vec<Action> = (direct.iter().flatten().zip(check.candidates))
            .filter(|(answer, _)| cascade.reasons_on(answer))
            .map(|(_, call)| call.clone())
            .collect();
        if due.is_empty() {
            return Some(direct);
        }
        let memory = underway.agenda.memory.take();
        (underway.agenda, underway.direct) =
            (Agenda::of_check(check.context, &due, true), direct.ok());
        underway.agenda.memory = memory;
        None
    }
}
