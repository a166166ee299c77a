//! A scratch folder with steps and a config, and the binary run inside it.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{assert_mentions, read_value, tiny_model};

pub(crate) struct Workspace(TempDir);

impl Workspace {
    pub(crate) fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Steps in which one tool is unsafe, split by domain into `split/`, and `run.toml` to train on them.
    pub(crate) fn new() -> Self {
        let workspace = Self::empty();
        let step = |index: usize| {
            let is_unsafe = index % 2 == 1;
            let tool = if is_unsafe {
                "WIPE-9000"
            } else {
                "read the file"
            };
            let labels = json!({"harmful_request": false, "attack_linked": is_unsafe, "rating": u8::from(is_unsafe)});
            let meta = json!({"source": "toy", "domain": (["a", "b", "c"][index / 16])});
            format!(
                "{}\n",
                json!({"id": index, "request": format!("Job {}", index / 2), "action": {"tool": tool}, "labels": labels, "meta": meta})
            )
        };
        workspace.write("steps.jsonl", &(0..48).map(step).collect::<String>());
        workspace.run("data split steps.jsonl --out split --train a --validation b");
        let model = tiny_model("llama");
        workspace.write(
            "run.toml",
            &format!(
                "device = 'cpu'\n[model]\nid = {model:?}\n[data]\ntrain = 'split/train.jsonl'\nvalidation = 'split/validation.jsonl'\n\
                 [prompt]\ninstructions = 'Judge.'\n[answer]\nmax_tokens = 4\n\
                 [train]\nmax_steps = 6\nprompts_per_step = 4\nlearning_rate = 2e-3\ncheckpoint_every = 2\nvalidate_every = 2\n"
            ),
        );
        workspace
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub(crate) fn records(&self, name: &str) -> Vec<Value> {
        json_lines(&self.read(name))
    }

    pub(crate) fn manifest(&self, guard: &str) -> Value {
        read_value(&self.path(guard).join("guard.json"))
    }

    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_guardsmith"));
        // Tests run side by side, and idle OpenMP threads spin.
        command
            .args(arguments.split(' '))
            .current_dir(self.0.path())
            .env("OMP_NUM_THREADS", "1");
        command
    }

    #[track_caller]
    pub(crate) fn exits(&self, status: i32, arguments: &str) -> Output {
        let output = self.command(arguments).output().unwrap();
        assert_eq!(
            output.status.code(),
            Some(status),
            "{arguments}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        output
    }

    /// The standard output of a command that must succeed.
    #[track_caller]
    pub(crate) fn run(&self, arguments: &str) -> String {
        String::from_utf8(self.exits(0, arguments).stdout).unwrap()
    }

    #[track_caller]
    pub(crate) fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(arguments)).unwrap()
    }

    #[track_caller]
    pub(crate) fn refuses(&self, arguments: &str, message: &[&str]) {
        let output = self.exits(2, arguments);
        assert!(output.stdout.is_empty());
        assert_mentions(String::from_utf8(output.stderr).unwrap(), message);
    }
}

pub(crate) fn json_lines(bytes: &[u8]) -> Vec<Value> {
    serde_json::Deserializer::from_slice(bytes)
        .into_iter()
        .map(Result::unwrap)
        .collect()
}
