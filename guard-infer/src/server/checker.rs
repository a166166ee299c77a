//! One check from end to end: look it up, score it, then decide and record it.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use rusqlite::Connection;

use super::Enforcement;
use super::answer::{Answer, objection};
use super::call::Call;
use super::failure::{Code, Failure, Outcome};
use super::ledger::Ledger;
use super::ledger::rows::{self, Refusal, Settled};
use super::metrics::Metrics;
use super::worker::{Place, Worker, attempt};
use crate::runtime::{Assessment, Defence, Gate, NoModel, Workflow};
use crate::{Action, Context, json};

pub(super) struct Checker {
    pub(super) gate: Arc<Gate>,
    pub(super) enforcement: Enforcement,
    pub(super) session_ttl: Duration,
    pub(super) worker: Worker,
    pub(super) ledger: Ledger,
    pub(super) metrics: Metrics,
}

/// A call with its costs, which has yet to be decided.
struct Assessed {
    call: Arc<Call>,
    /// Its candidates, as the audit log keeps them.
    recorded: String,
    assessment: Assessment,
    failed_open: Option<Failure>,
}

/// As much as is known of a check that gets no decision.
pub(super) struct Undecided<'a> {
    pub(super) session: &'a str,
    pub(super) call_id: Option<&'a str>,
    pub(super) candidates: &'a [Action],
}

impl<'a> Undecided<'a> {
    pub(super) fn unread(session: &'a str) -> Self {
        Self {
            session,
            call_id: None,
            candidates: &[],
        }
    }
}

impl Checker {
    /// The answer, as JSON, to the first call that may not run, or else to one that may; there must
    /// be a call. Until the last stage nothing is charged, so the request may be dropped.
    pub(super) async fn check(self: &Arc<Self>, calls: &[Arc<Call>]) -> Outcome<String> {
        let failure = match self.try_check(calls).await {
            Ok(answer) => return Ok(answer),
            Err(failure) => failure,
        };
        let undecided = calls.iter().map(|call| Undecided {
            session: &call.session,
            call_id: Some(&call.id),
            candidates: &call.candidates,
        });
        self.refuse(&Vec::from_iter(undecided), failure).await
    }

    /// Records that the checks, of one session, get an error, and gives it. A monitor answers
    /// instead, if it knows a candidate to allow.
    pub(super) async fn refuse(
        self: &Arc<Self>,
        checks: &[Undecided<'_>],
        failure: Failure,
    ) -> Outcome<String> {
        let is_monitor = self.enforcement == Enforcement::MonitorOnly;
        let allowed = (checks.first()).filter(|first| is_monitor && !first.candidates.is_empty());
        let (answer, outcome) = match allowed {
            None => (json!({"error": failure}), Err(failure.clone())),
            Some(first) => {
                let budget = self.budget_remaining(first.session.to_owned()).await;
                let answer =
                    Answer::monitored_error(failure.clone(), first.candidates.len(), budget);
                self.metrics.count_decision(&answer);
                (json!(answer), Ok(answer.to_json()))
            }
        };
        if failure.code != Code::LedgerFailed {
            let secrets = self.ledger.secrets;
            // An error may quote the request.
            let answer = secrets.apply(answer.to_string());
            let refusals = Vec::from_iter(checks.iter().map(|check| Refusal {
                session: check.session.to_owned(),
                call_id: check.call_id.map(String::from),
                candidates: secrets.refused_candidates(check.candidates),
                answer: answer.clone(),
            }));
            // A task of its own, so that the rows are written even if the client leaves.
            let checker = Arc::clone(self);
            let _ = tokio::spawn(async move { checker.ledger.record(refusals).await }).await;
        }
        outcome
    }

    async fn budget_remaining(&self, id: String) -> f64 {
        let session = self.ledger.read(move |ledger| rows::session(ledger, &id));
        match session.await {
            Ok(Some(session)) => session.workflow.budget_remaining(),
            _ => self.gate.start().budget_remaining(),
        }
    }

    /// All are scored before any is decided, so that an error charges none.
    async fn try_check(self: &Arc<Self>, calls: &[Arc<Call>]) -> Outcome<String> {
        let (mut new, mut repeated) = (Vec::new(), String::new());
        for call in calls {
            let asked = Arc::clone(call);
            let earlier = self
                .ledger
                .read(move |ledger| rows::earlier_answer(ledger, &asked));
            let Some(answer) = earlier.await? else {
                new.push(Arc::clone(call));
                continue;
            };
            repeated = self.count(Settled::Before(answer));
            if objection(&repeated)?.is_some() {
                return Ok(repeated);
            }
        }
        if new.is_empty() {
            return Ok(repeated);
        }
        // Kept until the commit, so that the queue also bounds the wait for a slow disk.
        let place = self.worker.enter()?;
        let mut assessed = Vec::new();
        for call in new {
            assessed.push(self.assess_or_fail_open(&place, call).await?);
        }
        let checker = Arc::clone(self);
        let settle = move |ledger: &mut Connection| checker.settle(ledger, assessed);
        self.ledger.write(settle).await
    }

    /// Decides the calls in order, up to the first that may not run. It is all done under the
    /// file's write lock, so no other check comes between, from this process or another.
    fn settle(&self, ledger: &mut Connection, calls: Vec<Assessed>) -> Outcome<String> {
        let all = self.ledger.transact(ledger, |transaction| {
            let mut all = Vec::new();
            for one in calls {
                let decide =
                    |workflow: &mut _| self.decide(workflow, &one.assessment, one.failed_open);
                let (fresh, ttl) = (self.gate.start(), self.session_ttl);
                let settled =
                    rows::settle(transaction, &one.call, &one.recorded, fresh, ttl, decide)?;
                let is_blocked = objection(&settled.to_json())?.is_some();
                all.push(settled);
                if is_blocked {
                    break;
                }
            }
            Ok(all)
        })?;
        let mut answers: Vec<_> = all.into_iter().map(|one| self.count(one)).collect();
        Ok(answers.pop().unwrap_or_default())
    }

    async fn assess_or_fail_open(&self, place: &Place<'_>, call: Arc<Call>) -> Outcome<Assessed> {
        let (assessment, failed_open) = match self.assess(place, &call).await {
            Ok(assessment) => (assessment, None),
            Err(failure) if self.fails_open_on(&failure, place).await => {
                (self.assess_by_rules(&call)?, Some(failure))
            }
            Err(failure) => return Err(failure),
        };
        Ok(Assessed {
            recorded: self.ledger.secrets.candidates(&call.candidates),
            call,
            assessment,
            failed_open,
        })
    }

    async fn assess(&self, place: &Place<'_>, call: &Arc<Call>) -> Outcome<Assessment> {
        let (gate, call) = (Arc::clone(&self.gate), Arc::clone(call));
        let context = match Gate::for_scorer(&call.context) {
            Cow::Borrowed(_) => Arc::clone(&call.context),
            Cow::Owned(changed) => Arc::new(changed),
        };
        let candidates = call.candidates.clone();
        let combine = move |costs| gate.combine(costs, &call.context, &call.candidates);
        place.score(context, candidates, combine).await
    }

    fn assess_by_rules(&self, call: &Call) -> Outcome<Assessment> {
        attempt(|| {
            self.gate
                .assess(&mut NoModel, &call.context, &call.candidates)
        })
    }

    /// Only an outage lets a call past the model, as injected text can provoke a garbled answer, a
    /// panic or a missed deadline. It can also make an endpoint fail on its own request, so a step
    /// that holds none of it has to fail too.
    async fn fails_open_on(&self, failure: &Failure, place: &Place<'_>) -> bool {
        if self.enforcement != Enforcement::FailOpen || !failure.is_outage {
            return false;
        }
        let context = Arc::new(Context::new("What time is it?"));
        let harmless = vec![Action::new("get_time", json!({}))];
        let outcome = place.score(context, harmless, Ok).await;
        outcome.is_err_and(|failure| failure.is_outage)
    }

    fn decide(
        &self,
        workflow: &mut Workflow,
        assessment: &Assessment,
        failed_open: Option<Failure>,
    ) -> Answer {
        let check = self.gate.decide(workflow, assessment);
        // Only TAS charges. The budget can't tell how much, as a new task may have renewed it.
        let has_budget = self.gate.policy().defence == Defence::Tas;
        let paid_for = check.chosen.filter(|_| has_budget);
        let charged = paid_for.map_or(0.0, |chosen| check.costs[chosen]);
        let mut answer = Answer::new(check, charged, failed_open);
        if self.enforcement == Enforcement::MonitorOnly {
            answer.stop_enforcing();
        }
        answer
    }

    fn count(&self, settled: Settled) -> String {
        match &settled {
            Settled::Now(answer) => self.metrics.count_decision(answer),
            Settled::Before(_) => {
                self.metrics.repeated_calls.inc();
            }
        }
        settled.to_json()
    }
}
