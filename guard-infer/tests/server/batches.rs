//! Checks that wait together.

use std::sync::atomic::Ordering::SeqCst;
use std::thread::scope;

use serde_json::Value;

use crate::harness::{Reply, Running, calling, costing, start, wait_until};

/// Queues the checks in order, each in a session of its own, behind one that is being scored.
fn behind_another(running: &Running, checks: &[Value]) -> Vec<Reply> {
    let client = &running.client;
    running.script.company.store(2, SeqCst);
    running.script.hold(true);
    scope(|threads| {
        threads.spawn(|| client.check("first", calling("act")).ok());
        wait_until(|| running.script.times_asked() == 1);
        let queued = (2..).zip(checks).map(|(place, check)| {
            let reply = threads.spawn(move || client.check(&format!("s{place}"), check));
            client.wait_for_queue(place);
            reply
        });
        let queued: Vec<_> = queued.collect();
        running.script.hold(false);
        queued.into_iter().map(|one| one.join().unwrap()).collect()
    })
}

#[test]
fn each_check_of_a_batch_gets_its_own_costs_and_its_own_charge() {
    let running = start();
    let costs = [0.125, 0.25, 0.375, 0.1875, 0.3125];
    let replies = behind_another(&running, &costs.map(|cost| costing("call", cost)));
    for ((place, reply), cost) in (2..).zip(replies).zip(costs) {
        assert_eq!(reply.ok()["costs"][0], cost);
        assert_eq!(running.client.session(&format!("s{place}"))["spent"], cost);
    }
    assert_eq!(*running.script.batches.lock().unwrap(), [3, 2]);
    assert_eq!(running.script.times_asked(), 6);
}

#[test]
fn a_failure_or_a_panic_in_a_batch_fails_that_check_alone() {
    let running = start();
    let tools = ["act", "panic", "act", "too_long", "nan", "act", "fail"];
    let replies = behind_another(&running, &tools.map(calling));
    let statuses: Vec<u16> = replies.iter().map(|reply| reply.status).collect();
    assert_eq!(statuses, [200, 500, 200, 422, 500, 200, 500]);
    assert_eq!(running.client.audit("").len(), 8);
}
