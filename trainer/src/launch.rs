//! How a process comes to be one of a run's ranks, and how its part ends.

mod local;
mod seat;
mod signals;
mod slurm;
mod team;

use std::path::{Path, PathBuf};
use std::time::Duration;

use guardsmith_model::{Placement, Ranks};
use tch::Device;

use seat::Seat;
pub(crate) use signals::Deferral;
pub use signals::stop_on_signals;
pub(crate) use team::Team;

use crate::config::TrainSettings;
use crate::run::{self, Inputs, RunFolder};
use crate::{Config, Error, Existing, Progress, Result, Silent};

/// This process's place among those that train one run.
pub struct Job {
    /// None for a process that works alone.
    seat: Option<Seat>,
    is_restart: bool,
}

/// How one process's part in a run ended.
#[derive(Debug)]
#[non_exhaustive]
pub enum Ending {
    /// The run is over, and this is its guard.
    Exported(PathBuf),
    /// Training is over, and the first rank is exporting.
    Parted,
    /// Every rank ends with this error. The first has shown it as a note already, because a
    /// launcher kills all ranks as soon as one exits.
    Reported(Error),
    /// As that, for a run that has diverged, and would again if it were resumed.
    Diverged,
}

impl Job {
    /// The place that torchrun, Slurm's `srun` or [`Self::start_ranks`] gave this process. With
    /// none of them, it works alone.
    pub fn from_environment() -> Result<Self> {
        let variable = |name: &str| std::env::var(name).ok();
        let seat = Seat::find(&variable, slurm::Process::this())?;
        if let Some(parent) = seat.as_ref().and_then(|seat| seat.parent) {
            local::end_with(parent)?;
        }
        Ok(Self {
            seat,
            ..Self::alone()
        })
    }

    /// One rank, even among a launcher's many tasks.
    pub fn alone() -> Self {
        let has_counted = |name| std::env::var(name).is_ok_and(|count| count != "0");
        Self {
            seat: None,
            is_restart: has_counted("TORCHELASTIC_RESTART_COUNT")
                || has_counted("SLURM_RESTART_COUNT"),
        }
    }

    /// How many processes share the run.
    pub fn ranks(&self) -> usize {
        self.seat.as_ref().map_or(1, |seat| seat.ranks)
    }

    /// Whether this is the rank that logs and prints.
    pub fn is_first(&self) -> bool {
        self.seat.as_ref().is_none_or(|seat| seat.rank == 0)
    }

    /// Runs this program again with the same arguments, as `count` ranks on this machine, and
    /// returns the exit status of the whole.
    pub fn start_ranks(self, count: usize, progress: &dyn Progress) -> Result<u8> {
        const MOST_ON_A_MACHINE: usize = 64;
        match self.ranks() {
            1 if count > MOST_ON_A_MACHINE => Err(Error::input(format!(
                "--ranks starts {MOST_ON_A_MACHINE} processes at most; for several machines, use torchrun or Slurm"
            ))),
            1 => local::run(count, progress),
            started => Err(Error::input(format!(
                "--ranks is {count}, but the launcher has started {started}; leave --ranks out"
            ))),
        }
    }

    /// Takes this rank's part in [`train`](crate::train). A `config` that couldn't be read is
    /// passed in too, so that the other ranks hear of it. After an error the caller should exit,
    /// which is how they hear of that.
    pub fn train(
        self,
        config: Result<Config>,
        out: &Path,
        existing: Existing,
        progress: &dyn Progress,
    ) -> Result<Ending> {
        let progress = if self.is_first() { progress } else { &Silent };
        let (team, config) = self.meet(config).map_err(|error| self.signed(error))?;
        let existing = match existing {
            Existing::Refuse if self.is_restart => Existing::ResumeIfSame,
            other => other,
        };
        let learnt = team.agree(config).and_then(|config| {
            team.on_first(|| RunFolder::check(out, existing))?;
            let inputs = team.agree(Inputs::prepare(&config, progress))?;
            inputs.check_same_on_all(&team)?;
            let folder = run::learn(&team, &inputs, out, existing, progress)?;
            Ok((inputs, folder))
        });
        let (inputs, folder) = match learnt {
            Ok(learnt) => learnt,
            Err(error) if team.has_failed_together() => {
                progress.note(&format!("error: {error}"));
                if self.seat.is_some() {
                    signals::outlast_launcher();
                }
                team.wait_for_all();
                return Ok(match error {
                    Error::NoVerdict(_) => Ending::Diverged,
                    error => Ending::Reported(error),
                });
            }
            Err(error) => {
                team.abandon();
                return Err(self.signed(error));
            }
        };
        // Nobody waits for the export, which can outlast the time-out.
        drop(team);
        match self.is_first() {
            true => run::export_last(&inputs, &folder, progress).map(Ending::Exported),
            false => Ok(Ending::Parted),
        }
    }

    /// Joins the other ranks, and gives the config this rank's device.
    fn meet(&self, config: Result<Config>) -> Result<(Team, Result<Config>)> {
        let Some(seat) = &self.seat else {
            return Ok((Team::alone(), config));
        };
        let placed = config.and_then(|mut config| {
            config.device = seat.device(config.device)?;
            let placement = Placement::resolve(config.device, config.model.precision)?;
            Ranks::check_device(placement.device)?;
            Ok((config, placement.device))
        });
        let (minutes, device) = match &placed {
            Ok((config, device)) => (config.train.timeout_minutes, *device),
            Err(_) => (TrainSettings::default().timeout_minutes, Device::Cpu),
        };
        let timeout = Duration::from_secs_f64(60.0 * minutes);
        let ranks = Ranks::join(seat.meeting(timeout)?, device)?;
        Ok((Team::new(ranks), placed.map(|(config, _)| config)))
    }

    /// Says whose failure it is, where the other ranks don't know of it.
    fn signed(&self, error: Error) -> Error {
        match &self.seat {
            Some(seat) => team::Fault::from(&error).on_rank(seat.rank).into(),
            None => error,
        }
    }
}
