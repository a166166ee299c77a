//! Downloads that are shared, slow, stalled or damaged.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Cursor, Read};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::Duration;

use tiny_http::{Method, Request, Response, ResponseBox};

use super::{Hub, MAIN, TAGGED, answer, exits, refusal, with};
use crate::runs::{Running, wait_until};
use crate::support::{assert_mentions, tiny_model};

const WEIGHTS: &str = "model.safetensors";
const TRAIN: &str = "train run.toml --set model.id=acme/qwen2 --set train.max_steps=1";
const TIMEOUT: &str = "HF_HUB_DOWNLOAD_TIMEOUT";

#[derive(Clone, Copy)]
enum Transfer {
    Whole,
    /// In pieces, over more than the 10 seconds for which hf-hub waits on a lock.
    Slow,
    StalledHalfway,
    Unanswered,
    ErrorPage,
}

/// Bytes that pause before each piece after the first.
struct Paced {
    bytes: Cursor<Vec<u8>>,
    piece: u64,
    pause: Duration,
}

impl Read for Paced {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let within = self.bytes.position() % self.piece;
        if within == 0 && self.bytes.position() > 0 {
            sleep(self.pause);
        }
        self.bytes.by_ref().take(self.piece - within).read(buffer)
    }
}

/// The tiny models as `acme/NAME`, whose branch moves on once the config has been fetched.
fn model_file(request: &Request, has_moved: bool) -> super::Reply {
    let parts: Vec<&str> = request.url().splitn(6, '/').collect();
    let ["", "acme", model, "resolve", revision, name] = parts[..] else {
        return refusal(404, "NotFound");
    };
    let reply = match fs::read(tiny_model(model).join(name)) {
        Ok(bytes) => with(Response::from_data(bytes), "ETag", &format!("\"{name}\"")),
        Err(_) => refusal(404, "EntryNotFound"),
    };
    let is_newer = model == "qwen3" && revision == "main" && has_moved;
    with(reply, "X-Repo-Commit", if is_newer { TAGGED } else { MAIN })
}

fn send(reply: super::Reply, transfer: Transfer) -> ResponseBox {
    const NEVER: Duration = Duration::from_secs(600);
    let (pieces, pause) = match transfer {
        Transfer::Whole => (1, Duration::ZERO),
        Transfer::Slow => (24, Duration::from_millis(500)),
        Transfer::StalledHalfway => (2, NEVER),
        Transfer::ErrorPage => return refusal(403, "Expired").boxed(),
        Transfer::Unanswered => {
            sleep(NEVER);
            return reply.boxed();
        }
    };
    let (status, headers) = (reply.status_code(), reply.headers().to_vec());
    let bytes = reply.into_reader();
    let length = bytes.get_ref().len();
    let piece = length as u64 / pieces + 1;
    let body = Paced {
        bytes,
        piece,
        pause,
    };
    let reply = Response::new(status, headers, body, Some(length), None);
    reply.boxed().with_chunked_threshold(usize::MAX)
}

/// A hub on which the first transfers of `file` go as `script` says, and how often each was sent.
fn hub_where(
    file: &'static str,
    script: &'static [Transfer],
) -> (Hub, impl Fn(&str) -> usize + use<>) {
    let sent = Arc::new(Mutex::new(HashMap::<String, usize>::new()));
    let counts = sent.clone();
    let hub = Hub::serving(move |request, endpoint| {
        let name = request.url().rsplit('/').next().unwrap();
        let mut counts = counts.lock().unwrap();
        let reply = match request.url().starts_with("/acme/") {
            true => model_file(request, counts.contains_key("config.json")),
            false => answer(request, endpoint),
        };
        let mut transfer = None;
        if *request.method() == Method::Get {
            let count = counts.entry(name.into()).or_default();
            transfer = script.get(*count).copied().filter(|_| name == file);
            *count += 1;
        }
        drop(counts);
        send(reply, transfer.unwrap_or(Transfer::Whole))
    });
    (hub, move |name: &str| {
        sent.lock().unwrap().get(name).copied().unwrap_or(0)
    })
}

impl Hub {
    fn command(&self, arguments: &str) -> Command {
        self.aimed(self.workspace.command(arguments))
    }

    #[track_caller]
    fn assert_has_weights(&self, model: &str) {
        let stored = format!("home/hub/models--acme--{model}/snapshots/{MAIN}/{WEIGHTS}");
        let original = fs::read(tiny_model(model).join(WEIGHTS)).unwrap();
        assert!(self.workspace.read(&stored) == original);
    }
}

#[test]
fn ranks_fetch_a_slow_model_once_and_show_progress() {
    let (hub, sent) = hub_where(WEIGHTS, &[Transfer::Slow]);
    let mut train = hub.command(&format!("{TRAIN} --out run --ranks 3"));
    let notes = Running::start(train.env(TIMEOUT, "8")).exits(0);
    assert_mentions(
        notes,
        &[
            "waiting for another process to download acme/qwen2",
            "downloading acme/qwen2/model.safetensors: 0.",
        ],
    );
    assert_eq!([WEIGHTS, "config.json", "tokenizer.json"].map(sent), [1; 3]);
}

#[test]
fn a_stalled_or_damaged_file_is_fetched_again() {
    let script = &[Transfer::StalledHalfway, Transfer::ErrorPage];
    let (hub, _) = hub_where(WEIGHTS, script);
    let mut train = hub.command(&format!("{TRAIN} --out run"));
    let notes = Running::start(train.env(TIMEOUT, "2")).exits(0);
    assert_mentions(notes, &["sent nothing for 2s; trying again", "came with"]);
    hub.assert_has_weights("qwen2");
    let notes = Running::start(train.env(TIMEOUT, "soon").arg("--resume")).exits(2);
    assert_mentions(notes, &[TIMEOUT]);
}

#[test]
fn a_hub_that_never_answers_ends_all_ranks_after_one_ranks_tries() {
    let (hub, sent) = hub_where(WEIGHTS, &[Transfer::Unanswered; 4]);
    let mut train = hub.command(&format!("{TRAIN} --out run --ranks 2"));
    let notes = Running::start(train.env(TIMEOUT, "2")).exits(1);
    assert_mentions(notes, &["could not download acme/qwen2", "sent nothing"]);
    assert!((1..=4).contains(&sent(WEIGHTS)));
    // That failure isn't held against a later command.
    exits(0, &mut train);
}

#[test]
fn a_killed_download_is_taken_over_by_a_process_that_waited() {
    let (hub, sent) = hub_where(WEIGHTS, &[Transfer::StalledHalfway]);
    let start = |run| {
        Running::start(
            hub.command(&format!("{TRAIN} --out {run}"))
                .env(TIMEOUT, "600"),
        )
    };
    let first = start("a");
    wait_until(|| sent(WEIGHTS) == 1);
    let mut second = start("b");
    wait_until(|| second.has_ended() || second.stderr().contains("waiting"));
    drop(first);
    second.exits(0);
    hub.assert_has_weights("qwen2");
}

#[test]
fn a_file_that_another_program_is_downloading_is_waited_for() {
    let (hub, sent) = hub_where(WEIGHTS, &[]);
    let cache = hub.workspace.path("home/hub");
    let locks = cache.join(".locks/models--acme--qwen2");
    fs::create_dir_all(&locks).unwrap();
    let lock = File::create(locks.join(format!("{WEIGHTS}.lock"))).unwrap();
    lock.lock().unwrap();
    let mut train = Running::start(&mut hub.command(&format!("{TRAIN} --out run")));
    wait_until(|| train.has_ended() || train.stderr().contains("waiting for another program"));
    let blob = cache.join("models--acme--qwen2/blobs").join(WEIGHTS);
    fs::copy(tiny_model("qwen2").join(WEIGHTS), blob).unwrap();
    drop(lock);
    train.exits(0);
    assert_eq!(sent(WEIGHTS), 0);
}

#[test]
fn a_model_comes_from_one_commit_and_then_needs_no_hub() {
    let (hub, _) = hub_where(WEIGHTS, &[]);
    let train = format!("{TRAIN} --set model.id=acme/qwen3");
    exits(0, &mut hub.command(&format!("{train} --out online")));
    hub.assert_has_weights("qwen3");
    for (status, revision) in [(0, "main"), (0, MAIN), (2, TAGGED)] {
        let train = format!("{train} --out {revision} --set model.revision='{revision}'");
        exits(status, hub.command(&train).env("HF_HUB_OFFLINE", "1"));
    }
}

#[test]
fn an_encoder_and_a_data_set_outlast_a_stall_too() {
    let leakage =
        "data leakage --train split/train.jsonl --test split/test.jsonl --model acme/bert";
    for (file, arguments) in [
        (WEIGHTS, leakage),
        ("steps.jsonl", "data fetch acme/logs --out got"),
    ] {
        let (hub, _) = hub_where(file, &[Transfer::Unanswered]);
        let notes = Running::start(hub.command(arguments).env(TIMEOUT, "2")).exits(0);
        assert_mentions(notes, &[&format!("{file}: the hub sent nothing")]);
    }
}
