//! The one thread that owns the scorer, and the bounded queue before it.
//!
//! Checks take turns, a pass of the model at a time, so a long one holds up no other.
//!
//! A request owns its job, and the queue only points to it. One whose deadline passes or whose
//! client leaves is thus dropped at once: it frees its place and gets no further turn.

use std::any::Any;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{SyncSender, TrySendError, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, SemaphorePermit, mpsc, oneshot};
use tokio::time::timeout_at;

use super::failure::{Code, Failure, Outcome};
use crate::{Action, Context, Cost, CostScorer, Error, Result, Waiting, json};

pub(super) struct Worker {
    /// Rung when a job joins the queue.
    bell: SyncSender<()>,
    capacity: usize,
    places: Semaphore,
    deadline: Duration,
    state: Arc<Mutex<State>>,
}

/// A place in the queue.
pub(super) struct Place<'a> {
    worker: &'a Worker,
    _permit: SemaphorePermit<'a>,
}

struct Job {
    context: Arc<Context>,
    candidates: Vec<Action>,
    answer: Box<dyn Fn(Outcome<Vec<Cost>>) + Send + Sync>,
    progress: Mutex<Option<Box<dyn Any + Send>>>,
    /// When it came, or its last turn ended.
    waiting_since: Mutex<Instant>,
}

#[derive(Default)]
struct State {
    /// In the order of their turns. A job stays here until it has been scored.
    queue: VecDeque<Weak<Job>>,
    busy_since: Option<Instant>,
    last_job_failed: bool,
}

impl Worker {
    /// The thread ends when the worker is dropped, and the receiver hears of it.
    pub(super) fn spawn(
        mut scorer: Box<dyn CostScorer + Send>,
        queue: usize,
        deadline: Duration,
    ) -> (Self, oneshot::Receiver<()>) {
        let (bell, rings) = sync_channel(1);
        let (end, ended) = oneshot::channel();
        let capacity = queue + 1;
        let worker = Self {
            bell,
            capacity,
            places: Semaphore::new(capacity),
            deadline,
            state: Arc::default(),
        };
        let state = Arc::clone(&worker.state);
        thread::spawn(move || {
            for () in rings {
                while give_turn(&mut scorer, &state) {}
            }
            drop((scorer, end));
        });
        (worker, ended)
    }

    pub(super) fn enter(&self) -> Outcome<Place<'_>> {
        let permit = self.places.try_acquire().map_err(|_| {
            Code::Overloaded.because("the guard's queue is full; retry shortly, or raise --queue")
        })?;
        Ok(Place {
            worker: self,
            _permit: permit,
        })
    }

    fn submit(&self, job: &Arc<Job>) -> Outcome<()> {
        let mut state = lock(&self.state);
        state.queue.retain(|job| job.strong_count() > 0);
        state.queue.push_back(Arc::downgrade(job));
        match self.bell.try_send(()) {
            Err(TrySendError::Disconnected(())) => Err(stopped()),
            _ => Ok(()),
        }
    }

    pub(super) fn queue_length(&self) -> usize {
        self.capacity - self.places.available_permits()
    }

    fn is_stuck(&self) -> bool {
        let busy_since = lock(&self.state).busy_since;
        busy_since.is_some_and(|start| start.elapsed() > self.deadline)
    }

    /// After a failure this scores a step of its own, as a balancer sends a sick server no work.
    pub(super) async fn is_healthy(&self) -> bool {
        if self.is_stuck() {
            return false;
        }
        let last_job_failed = lock(&self.state).last_job_failed;
        let probe = async {
            let context = Arc::new(Context::new("What time is it?"));
            let call = Action::new("get_time", json!({}));
            self.enter()?.score(context, vec![call], Ok).await
        };
        !last_job_failed || probe.await.is_ok()
    }
}

impl Place<'_> {
    /// What `conclude` makes of the candidates' costs. It too runs on the scorer's thread.
    pub(super) async fn score<T: Send + 'static>(
        &self,
        context: Arc<Context>,
        candidates: Vec<Action>,
        conclude: impl Fn(Vec<Cost>) -> Result<T> + Send + Sync + 'static,
    ) -> Outcome<T> {
        let (reply, mut replies) = mpsc::channel(1);
        let state = Arc::clone(&self.worker.state);
        let answer = move |costs: Outcome<Vec<Cost>>| {
            let outcome = costs.and_then(|costs| attempt(|| conclude(costs)));
            lock(&state).last_job_failed =
                matches!(&outcome, Err(failure) if failure.code == Code::GuardFailed);
            // The request may have gone meanwhile.
            let _ = reply.try_send(outcome);
        };
        let job = Arc::new(Job {
            context,
            candidates,
            answer: Box::new(answer),
            progress: Mutex::default(),
            waiting_since: Mutex::new(Instant::now()),
        });
        self.worker.submit(&job)?;
        let deadline = self.worker.deadline;
        let due = || *lock(&job.waiting_since) + deadline;
        while Instant::now() < due() {
            if let Ok(outcome) = timeout_at(due().into(), replies.recv()).await {
                return outcome.ok_or_else(stopped)?;
            }
        }
        Err(Code::DeadlineExceeded.because(format!(
            "the guard got no further with this check within {deadline:?}; retry, or raise --deadline"
        )))
    }
}

/// Works on the first job, and those that the scorer takes with it. False if none was waiting.
fn give_turn(scorer: &mut dyn CostScorer, state: &Mutex<State>) -> bool {
    let mut jobs: Vec<Arc<Job>> = {
        let mut state = lock(state);
        let jobs: Vec<_> = state.queue.iter().filter_map(Weak::upgrade).collect();
        state.busy_since = (!jobs.is_empty()).then(Instant::now);
        jobs
    };
    if jobs.is_empty() {
        return false;
    }
    let outcomes = leading_outcomes(scorer, &jobs);
    jobs.truncate(outcomes.len());
    let had_turn = |queued: &Weak<Job>| jobs.iter().any(|job| Arc::as_ptr(job) == queued.as_ptr());
    lock(state).queue.retain(|queued| !had_turn(queued));
    for (job, outcome) in jobs.iter().zip(outcomes) {
        if let Some(outcome) = outcome {
            (job.answer)(outcome);
        } else {
            *lock(&job.waiting_since) = Instant::now();
            lock(state).queue.push_back(Arc::downgrade(job));
        }
    }
    true
}

/// At least the first job's, which is none if it needs another turn. A panic names no culprit, so
/// the first is then tried alone.
fn leading_outcomes(
    scorer: &mut dyn CostScorer,
    jobs: &[Arc<Job>],
) -> Vec<Option<Outcome<Vec<Cost>>>> {
    let mut progress: Vec<_> = jobs.iter().map(|job| lock(&job.progress)).collect();
    let mut checks: Vec<Waiting> = (jobs.iter().zip(&mut progress))
        .map(|(job, progress)| Waiting {
            context: &job.context,
            candidates: &job.candidates,
            progress,
        })
        .collect();
    let mut turn = |checks: &mut [Waiting]| attempt(|| Ok(scorer.take_turn(checks)));
    let together = (checks.len() > 1).then(|| turn(&mut checks));
    let results = match together {
        Some(Ok(results)) if !results.is_empty() => results,
        _ => match turn(&mut checks[..1]) {
            Ok(results) => results,
            Err(failure) => return vec![Some(Err(failure))],
        },
    };
    let outcome = |costs: Option<Result<_>>| Some(costs?.map_err(failure));
    results.into_iter().map(outcome).collect()
}

/// tch turns libtorch's failures, such as running out of memory, into panics.
pub(super) fn attempt<T>(work: impl FnOnce() -> Result<T>) -> Outcome<T> {
    let outcome = catch_unwind(AssertUnwindSafe(work)).map_err(|_| {
        Code::GuardFailed.because("the guard panicked; see the server's standard error")
    })?;
    outcome.map_err(failure)
}

fn failure(error: Error) -> Failure {
    if error.is_bad_input() {
        Code::Unjudgeable.because(error)
    } else {
        Code::GuardFailed.because(error)
    }
}

fn stopped() -> Failure {
    Code::GuardFailed.because("the guard's thread has stopped; restart the server")
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
