//! Servers that are wrong, slow or dead.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use super::routes::refusal;
use super::server::Server;
use super::{assert_same_training, figures, says, train};
use crate::runs::wait_until;
use crate::support::assert_mentions;
use crate::workspace::Workspace;

#[test]
fn bad_settings_and_wrong_servers_are_refused_before_anything_is_written() {
    let (workspace, server) = (Workspace::new(), Server::healthy("vllm"));
    let origin = server.http.origin();
    for (setting, message) in [
        (
            "kind=sglang",
            &["/generate answered 404", "servers.kind", &origin][..],
        ),
        ("kind=tgi", &["servers.kind", "sglang"]),
        ("url=x", &["did you mean", "urls"]),
        ("urls=['127.0.0.1']", &["servers.urls", "http://HOST:PORT"]),
        (
            &format!("urls=['{origin}','{origin}/v1/']"),
            &["each server once"],
        ),
        ("timeout=nan", &["servers.timeout"]),
        ("concurrency=0", &["servers.concurrency"]),
        ("probe_tolerance=-1", &["servers.probe_tolerance"]),
        (
            "api_key_env=GUARDSMITH_UNSET_KEY",
            &["GUARDSMITH_UNSET_KEY"],
        ),
    ] {
        let setting = format!("--set servers.{setting}");
        workspace.refuses(&train("run", &[&server], &setting), message);
    }
    let cramped = Server::start("vllm", |call| match call.body["prompt"][0].get(100) {
        Some(_) => refusal(400, "the maximum context length is 100"),
        None => call.serve(),
    });
    let command = train("run", &[&cramped], "--set answer.max_tokens=100");
    workspace.refuses(&command, &["context length is 100"]);
    let down = Server::start("vllm", |_| refusal(503, "loading"));
    let command = train("run", &[&down], "--set servers.retries=0");
    says(
        &workspace,
        1,
        &command,
        &["no rollout server is left", "503"],
    );
    assert!(!workspace.path("run").exists());
}

#[test]
fn a_server_that_was_started_wrongly_is_told_how() {
    let workspace = Workspace::new();
    let locked = Server::start("vllm", |call| match call.route {
        "/v1/completions" => call.serve(),
        _ => refusal(404, "Not Found"),
    });
    workspace.refuses(
        &train("locked", &[&locked], ""),
        &["VLLM_SERVER_DEV_MODE=1"],
    );

    let raw = Server::start("vllm", |mut call| {
        if call.route == "/v1/completions" {
            call.body["temperature"] = 1.into();
        }
        call.serve()
    });
    let command = train("raw", &[&raw], "--set rollout.temperature=0.95");
    says(
        &workspace,
        1,
        &command,
        &["--logprobs-mode processed_logprobs"],
    );
    assert_eq!(raw.rollout_requests(), 0);

    let busy = Server::start("vllm", |call| match call.route {
        "/reset_prefix_cache" => (200, json!({"success": false})),
        _ => call.serve(),
    });
    says(
        &workspace,
        1,
        &train("busy", &[&busy], ""),
        &["/reset_prefix_cache failed"],
    );
}

#[test]
fn a_pause_outlasts_neither_a_failed_load_nor_a_killed_run() {
    let workspace = Workspace::new();
    let server = Server::start("vllm", |call| match call.route {
        "/collective_rpc" if call.syncs == 1 => refusal(500, "the load failed"),
        _ => call.serve(),
    });
    let command = train("run", &[&server], "--resume --set servers.retries=0");
    says(&workspace, 1, &command, &["the load failed"]);
    assert!(!server.engine.lock().unwrap().is_paused);

    server.engine.lock().unwrap().is_paused = true;
    workspace.run(&command);
}

#[test]
fn a_passing_fault_is_retried() {
    let workspace = Workspace::new();
    let rollouts = AtomicUsize::new(0);
    let flaky = Server::start("sglang", move |call| {
        match call.is_rollout() && rollouts.fetch_add(1, SeqCst) == 2 {
            true => refusal(500, "a hiccup"),
            false => call.serve(),
        }
    });
    workspace.run(&train("flaky", &[&flaky], ""));
    workspace.run(&train("healthy", &[&Server::healthy("sglang")], ""));
    assert_eq!(flaky.rollout_requests(), 3 * 2 + 1);
    assert_same_training(&workspace, "flaky", "healthy");
}

#[test]
fn a_server_that_fails_is_left_out_until_it_is_synced_again() {
    let workspace = Workspace::new();
    let settings = "--set train.max_steps=5 --set servers.retries=0 --set lora.rank=2";
    let healthy = Server::healthy("vllm");
    workspace.run(&train("alone", &[&healthy], settings));

    // It dies during step 2, is still down at step 3, and comes back with no adapter.
    let refusals = AtomicUsize::new(0);
    let restarting = Server::start("vllm", move |call| {
        let is_down = call.is_rollout() || refusals.load(SeqCst) > 0;
        if call.syncs == 2 && is_down && refusals.fetch_add(1, SeqCst) < 2 {
            call.engine.lock().unwrap().adapters.clear();
            return refusal(503, "down");
        }
        call.serve()
    });
    let url = restarting.http.origin();
    let command = train("pair", &[&restarting, &healthy], settings);
    says(
        &workspace,
        0,
        &command,
        &["left out", &format!("{url} is back")],
    );
    assert_eq!(
        figures(&workspace, "pair", "servers/in_use"),
        [2.0, 1.0, 1.0, 1.0, 2.0]
    );
    assert_same_training(&workspace, "pair", "alone");

    let dead = Server::start("vllm", |_| refusal(503, "down"));
    says(
        &workspace,
        0,
        &train("dead", &[&dead, &healthy], settings),
        &["left out"],
    );
    assert_same_training(&workspace, "dead", "alone");
}

#[test]
fn when_the_last_server_hangs_the_run_ends_and_resumes_without_it() {
    let workspace = Workspace::new();
    let hanging = Server::start("sglang", |call| {
        if call.syncs == 3 && call.is_rollout() {
            sleep(Duration::from_secs(600));
        }
        call.serve()
    });
    let command = train(
        "run",
        &[&hanging],
        "--set servers.timeout=5 --set servers.retries=0",
    );
    let url = hanging.http.origin();
    says(
        &workspace,
        1,
        &command,
        &["no rollout server is left", &url, "timed out", "--resume"],
    );
    assert_eq!(figures(&workspace, "run", "step"), [1.0, 2.0]);
    workspace.run(&format!("{command} --resume --set servers.urls=[]"));
    assert_eq!(figures(&workspace, "run", "step"), [1.0, 2.0, 3.0]);
}

#[test]
fn no_step_is_lost_when_the_last_server_fails_or_a_signal_ends_the_wait() {
    let workspace = Workspace::new();
    let settings = "--resume --set train.sft_steps=1 --set train.checkpoint_every=0 --set rollout.temperature=3 --set servers.retries=0 --set train.skip_tied_groups=true";
    workspace.run(&train("whole", &[&Server::healthy("vllm")], settings));

    // In the first step after SFT.
    let dying = Server::start("vllm", |call| match call.is_rollout() {
        true => refusal(500, "out of memory"),
        false => call.serve(),
    });
    let command = train("parts", &[&dying], settings);
    says(&workspace, 1, &command, &["no rollout server is left"]);
    assert_eq!(workspace.checkpoints("parts"), ["step-000001"]);

    let held = Arc::new(AtomicUsize::new(0));
    let count = held.clone();
    let hanging = Server::start("vllm", move |call| {
        if call.syncs == 2 && call.is_rollout() {
            count.fetch_add(1, SeqCst);
            sleep(Duration::from_secs(600));
        }
        call.serve()
    });
    let mut run = workspace.start(&train("parts", &[&hanging], settings));
    wait_until(|| run.has_ended() || held.load(SeqCst) > 0);
    run.send(Signal::TERM);
    assert_mentions(run.exits(143), &["after step 2, which is saved"]);

    workspace.run(&train("parts", &[&Server::healthy("vllm")], settings));
    assert_same_training(&workspace, "whole", "parts");
}
