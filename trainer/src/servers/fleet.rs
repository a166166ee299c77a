//! Several servers: which are fit for use, and dividing a step among them.

use std::panic::resume_unwind;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use guardsmith_endpoint::{Error as Fault, map_in_order};

use super::answers::{Answers, Order, Sampling};
use super::client::Client;
use super::probe::{Probe, Reading};
use super::versions::Version;
use crate::config::ServerSettings;
use crate::{Error, Result};

/// The most syncs that a server which keeps failing sits out. The number doubles up to this.
const MAX_REST: usize = 32;

pub(super) struct Fleet {
    members: Vec<Member>,
    sampling: Sampling,
    concurrency: usize,
    /// What the user should read. The fleet works on a thread that can't report progress.
    pub(super) notes: Vec<String>,
}

struct Member {
    url: String,
    client: Client,
    /// Its last probe that passed.
    reading: Option<Reading>,
    /// Why it is left out.
    fault: Option<Fault>,
    /// The syncs that it has yet to sit out, and those that its next failure will cost.
    rest: usize,
    next_rest: usize,
}

impl Fleet {
    /// It sends nothing.
    pub(super) fn new(
        settings: &ServerSettings,
        sampling: Sampling,
        vocabulary: usize,
    ) -> Result<Self> {
        let member = |url: &str| {
            let client = Client::new(url, settings, vocabulary);
            Ok(Member {
                url: url.to_owned(),
                client: client.map_err(|fault| Error::input(format!("servers: {fault}")))?,
                reading: None,
                fault: None,
                rest: 0,
                next_rest: 0,
            })
        };
        Ok(Self {
            members: settings.roots().map(member).collect::<Result<_>>()?,
            sampling,
            concurrency: settings.concurrency,
            notes: Vec::new(),
        })
    }

    /// Asks each server for a token after `prompt`, with whatever weights it has.
    pub(super) fn check(&mut self, prompt: &[u32]) -> Result<()> {
        let everyone = (0..self.members.len()).collect();
        self.visit(everyone, |member| {
            member.client.wake();
            member.client.weigh(&[prompt], &[0]).map(drop)
        });
        self.check_any_left()
    }

    /// Has each server load `version` and pass the probe, those that failed earlier too.
    pub(super) fn sync(&mut self, version: &Version, probe: &Probe) -> Result<()> {
        let (due, resting): (Vec<usize>, _) =
            (0..self.members.len()).partition(|&index| self.members[index].rest == 0);
        for &index in &resting {
            self.members[index].rest -= 1;
        }
        let temperature = self.sampling.temperature;
        let sync = |member: &mut Member| member.sync(version, probe, temperature);
        self.visit(due, sync);
        if self.live().is_empty() {
            self.visit(resting, sync);
        }
        self.check_any_left()
    }

    /// The answers to each order. What a server leaves undone when it fails goes to the others.
    pub(super) fn fill(&mut self, orders: &[Order]) -> Result<Vec<Answers>> {
        let filled: Vec<OnceLock<Answers>> = orders.iter().map(|_| OnceLock::new()).collect();
        loop {
            let open: Vec<_> = (orders.iter().zip(&filled))
                .filter(|(_, answers)| answers.get().is_none())
                .collect();
            if open.is_empty() {
                return Ok(filled
                    .into_iter()
                    .filter_map(OnceLock::into_inner)
                    .collect());
            }
            self.check_any_left()?;
            for (index, fault) in self.work_through(&open) {
                self.record(index, Err(fault));
            }
        }
    }

    /// The first orders go round the servers, and each later one to whichever is free. Returns the
    /// members that failed.
    fn work_through(&self, open: &[(&Order, &OnceLock<Answers>)]) -> Vec<(usize, Fault)> {
        let live: Vec<(usize, OnceLock<Fault>)> = (self.live().into_iter())
            .map(|index| (index, OnceLock::new()))
            .collect();
        let workers = open.len().min(live.len() * self.concurrency);
        let next = AtomicUsize::new(workers);
        let work = |worker: usize| {
            let (index, fault) = &live[worker % live.len()];
            let mut turn = worker;
            while let Some((order, answers)) = open.get(turn) {
                match order.fill(&self.members[*index].client, self.sampling) {
                    Ok(filled) => drop(answers.set(filled)),
                    Err(failure) => drop(fault.set(failure)),
                }
                if fault.get().is_some() {
                    break;
                }
                turn = next.fetch_add(1, Ordering::Relaxed);
            }
        };
        thread::scope(|scope| {
            let spawn = |worker| scope.spawn(move || work(worker));
            for worker in (0..workers).map(spawn).collect::<Vec<_>>() {
                worker.join().unwrap_or_else(|panic| resume_unwind(panic));
            }
        });
        (live.into_iter())
            .filter_map(|(index, fault)| Some((index, fault.into_inner()?)))
            .collect()
    }

    /// The members that are fit for use.
    pub(super) fn live(&self) -> Vec<usize> {
        let is_live = |&index: &usize| self.members[index].fault.is_none();
        (0..self.members.len()).filter(is_live).collect()
    }

    /// The widest gap at the last probe, among the servers in use.
    pub(super) fn probe_gap(&self) -> f64 {
        let gap = |index: usize| Some(self.members[index].reading.as_ref()?.gap);
        self.live().into_iter().filter_map(gap).fold(0.0, f64::max)
    }

    /// Does `work` on these members side by side. Its outcome says whether each is in or out.
    fn visit(
        &mut self,
        indices: Vec<usize>,
        work: impl Fn(&mut Member) -> guardsmith_endpoint::Result<()> + Sync,
    ) {
        let members =
            (self.members.iter_mut().enumerate()).filter(|(index, _)| indices.contains(index));
        let outcomes: Vec<_> = map_in_order(members, indices.len(), |(index, member)| {
            (index, work(member))
        })
        .collect();
        for (index, outcome) in outcomes {
            self.record(index, outcome);
        }
    }

    fn record(&mut self, index: usize, outcome: guardsmith_endpoint::Result<()>) {
        let member = &mut self.members[index];
        let was_out = member.fault.is_some();
        match &outcome {
            Ok(()) if was_out => self.notes.push(format!("{} is back in use", member.url)),
            Ok(()) => {}
            Err(fault) if !was_out => {
                let note = format!("warning: a rollout server is left out for now: {fault}");
                self.notes.push(note);
            }
            Err(_) => {}
        }
        member.fault = outcome.err();
        if member.fault.is_some() {
            member.rest = member.next_rest;
            member.next_rest = (2 * member.next_rest).clamp(1, MAX_REST);
        } else {
            member.rest = 0;
        }
    }

    fn check_any_left(&self) -> Result<()> {
        let faults: Option<Vec<&Fault>> =
            self.members.iter().map(|one| one.fault.as_ref()).collect();
        let Some(faults) = faults else {
            return Ok(());
        };
        let listed: String = faults.iter().map(|fault| format!("{fault}. ")).collect();
        let message = format!(
            "no rollout server is left. {listed}Mend one, or set servers.urls=[] to do without, and go on with --resume"
        );
        Err(match faults.iter().all(|fault| fault.is_bad_input()) {
            true => Error::input(message),
            false => Error::Unavailable(message),
        })
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        for index in self.live() {
            self.members[index].client.unload();
        }
    }
}

impl Member {
    fn sync(
        &mut self,
        version: &Version,
        probe: &Probe,
        temperature: f64,
    ) -> guardsmith_endpoint::Result<()> {
        if self.fault.is_some() {
            self.client.wake();
            self.client.knock()?;
        }
        self.client.load(version)?;
        self.reading = Some(probe.check_weights(&self.client, self.reading.as_ref())?);
        probe.check_sampling(&self.client, temperature)
    }
}
