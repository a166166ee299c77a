//! A cluster's scripts, against stand-ins for Slurm's commands.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::Signal;

use crate::runs::{ENDLESS, Running, wait_until};
use crate::support::assert_mentions;
use crate::workspace::Workspace;

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts");
const DIVERGING: &str = "--set train.learning_rate=1e30 --set train.max_steps=30";

/// One task, which is all that the script can tell of a step.
const SRUN: &str = r#"while [[ $1 == --* ]]; do shift; done
echo $$ >task
exec "$@""#;

struct Cluster(Workspace);

impl Cluster {
    /// `squeue` says that the job has `time_left`.
    fn new(time_left: &str) -> Self {
        let cluster = Self(Workspace::new());
        fs::create_dir(cluster.0.path("bin")).unwrap();
        cluster.install("srun", SRUN);
        cluster.install("scontrol", "[[ $1 == show ]] && echo localhost; exit 0");
        cluster.install("scancel", "kill -TERM $(cat task)");
        // An array's other jobs may be listed too.
        cluster.install("squeue", &format!("echo 7 {time_left}; echo 8 0:01"));
        cluster
    }

    /// A command that adds its call to the file `calls`, and then runs `body`.
    fn install(&self, name: &str, body: &str) {
        let file = format!("bin/{name}");
        let script = format!("#!/usr/bin/env bash\necho {name} \"$@\" >>calls\n{body}\n");
        self.0.write(&file, &script);
        fs::set_permissions(self.0.path(&file), Permissions::from_mode(0o755)).unwrap();
    }

    fn command(&self, program: &str, script: &str) -> Command {
        let (bin, rest) = (self.0.path("bin"), std::env::var("PATH").unwrap());
        let mut command = Command::new(program);
        command
            .arg(format!("{SCRIPTS}/{script}"))
            .current_dir(self.0.path(""))
            .env("PATH", format!("{}:{rest}", bin.display()));
        command
    }

    fn sbatch(&self, settings: &str, restarts: usize) -> Running {
        self.0.write("calls", "");
        let mut command = self.command("bash", "train.sbatch");
        command
            .args(["run.toml", "--out", "run"])
            .args(settings.split_whitespace())
            .envs([("SLURM_JOB_ID", "7"), ("SLURM_JOB_NODELIST", "node1")])
            .env("SLURM_RESTART_COUNT", restarts.to_string())
            .env("GUARDSMITH", env!("CARGO_BIN_EXE_guardsmith"));
        Running::start(&mut command)
    }

    fn has_called(&self, call: &str) -> bool {
        String::from_utf8_lossy(&self.0.read("calls")).contains(call)
    }

    fn has_requeued(&self) -> bool {
        self.has_called("scontrol requeue 7")
    }
}

#[test]
fn a_job_that_another_try_would_not_change_is_not_requeued() {
    for (status, settings) in [(0, ""), (2, "--set train.max_step=1"), (3, DIVERGING)] {
        let cluster = Cluster::new("20:00");
        cluster.sbatch(settings, 0).exits(status);
        assert!(!cluster.has_requeued(), "{settings}");
    }
}

#[test]
fn ranks_that_diverge_all_say_so_by_their_status() {
    let train = format!("train run.toml --out run --ranks 2 {DIVERGING}");
    assert_mentions(Workspace::new().notes(3, &train), &["training diverged"]);
}

#[test]
fn a_failure_is_retried_five_times() {
    let cluster = Cluster::new("20:00");
    cluster.install("srun", "exit 1");
    for restarts in [0, 4, 5] {
        cluster.sbatch("", restarts).exits(1);
        assert_eq!(cluster.has_requeued(), restarts < 5);
    }
}

#[test]
fn a_job_that_is_out_of_time_saves_and_is_requeued_however_often() {
    let cluster = Cluster::new("0:01");
    for restarts in [0, 100] {
        let before = cluster.0.steps_logged("run");
        let mut job = cluster.sbatch(ENDLESS, restarts);
        job.reaches(&cluster.0, "run", before + 1);
        job.send(Signal::USR1);
        assert_mentions(job.exits(143), &["which is saved"]);
        assert!(cluster.has_requeued());
    }
}

#[test]
fn a_short_job_works_on_after_its_early_warning() {
    for time_left in ["29:30", "1:00:00", "1-00:00:00"] {
        let cluster = Cluster::new(time_left);
        cluster.install(
            "srun",
            "until grep -q squeue calls; do sleep 0.1; done; sleep 1",
        );
        let mut job = cluster.sbatch("", 0);
        wait_until(|| cluster.has_called("srun"));
        job.send(Signal::USR1);
        job.exits(0);
        assert!(!cluster.has_called("scancel"), "{time_left}");
    }
}

#[test]
fn a_job_that_saves_nothing_in_its_time_is_not_requeued_for_ever() {
    let cluster = Cluster::new("0:01");
    cluster.install(
        "srun",
        "echo $$ >task; echo loading >>calls; exec sleep 300",
    );
    for restarts in [4, 5] {
        let mut job = cluster.sbatch("", restarts);
        wait_until(|| cluster.has_called("loading"));
        job.send(Signal::USR1);
        assert_mentions(job.exits(143), &["longer --time"]);
        assert_eq!(cluster.has_requeued(), restarts < 5);
    }
}

#[test]
fn a_login_node_of_a_cluster_with_gpus_takes_the_cuda_libtorch() {
    let cluster = Cluster::new("");
    cluster.install("nvidia-smi", "exit 9");
    // It stops where it would fetch, having said what.
    cluster.0.write("pip.py", "raise SystemExit(1)");
    let flavour = |resources: &str| {
        cluster.install("sinfo", &format!("echo '{resources}'"));
        let mut fetch = cluster.command("python3", "fetch_libtorch.py");
        let notes = Running::start(fetch.arg("cache").env_remove("GUARDSMITH_LIBTORCH")).exits(1);
        notes.contains("-cuda\n")
    };
    assert!(!flavour("(null)"));
    assert!(flavour("(null)\ngpu:h100:8(S:0-1)"));
    fs::create_dir(cluster.0.path("cache/libtorch-2.11.0-cuda")).unwrap();
    assert!(flavour("(null)"));
}

#[test]
fn a_job_that_was_given_a_gpu_trains_on_the_cpu_only_if_told_to() {
    let workspace = Workspace::new();
    let train = |device: &str| {
        let mut command =
            workspace.command(&format!("train run.toml --out run --set device={device}"));
        // No machine has this one, so CUDA sees none.
        command.envs([("SLURM_GPUS_ON_NODE", "1"), ("CUDA_VISIBLE_DEVICES", "999")]);
        Running::start(&mut command)
    };
    assert_mentions(train("auto").exits(2), &["gives this job a GPU", "CUDA"]);
    train("cpu").exits(0);
}
