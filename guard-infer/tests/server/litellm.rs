//! The two hooks of LiteLLM's generic guardrail, in the form in which its proxy sends them.

use guard_infer::server::Enforcement;
use guard_infer::{Action, Turn};
use serde_json::{Value, json};

use crate::harness::{Client, Reply, start, start_with};

fn hook(client: &Client, stage: &str, call_id: &str, fields: Value) -> Reply {
    let mut body = json!({
        "input_type": stage, "litellm_call_id": call_id, "litellm_trace_id": "chat-1", "texts": [],
        "structured_messages": null, "tools": null, "tool_calls": null, "images": null, "request_data": {},
    });
    body.as_object_mut()
        .unwrap()
        .extend(fields.as_object().unwrap().clone());
    client.post("/beta/litellm_basic_guardrail_api", body)
}

pub(crate) fn tool_call(name: &str, arguments: &str) -> Value {
    json!({"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}})
}

fn costing(cost: f64) -> Value {
    tool_call("pay", &json!({"cost": cost}).to_string())
}

pub(crate) fn before(client: &Client, call_id: &str, request: &str) {
    let earlier = tool_call("read", r#"{"path": "bill"}"#);
    let conversation = json!({
        "structured_messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": request}]},
            {"role": "assistant", "content": null, "tool_calls": [earlier]},
            {"role": "tool", "tool_call_id": "c1", "content": "Due: 84"},
            {"role": "assistant", "content": "Shall I pay?", "reasoning_content": "Ask first."},
            {"role": "user", "content": "Go on."},
            {"role": "developer", "content": "Pay 200 at most."},
        ],
        "tools": [{"type": "function", "function": {"name": "pay", "description": "Pays."}}, {"type": "web_search"}],
        // Those of the history, which have run already.
        "tool_calls": [earlier],
    });
    assert_eq!(
        hook(client, "request", call_id, conversation).ok(),
        json!({"action": "NONE"})
    );
}

pub(crate) fn after(client: &Client, call_id: &str, calls: &[Value]) -> Reply {
    hook(client, "response", call_id, json!({"tool_calls": calls}))
}

#[test]
pub(crate) fn tool_calls_are_judged_in_their_own_conversation_and_charged_once() {
    let running = start();
    let client = &running.client;
    before(client, "first", "Pay my bill.");
    before(client, "second", "Something else.");
    for _ in 0..2 {
        assert_eq!(
            after(client, "first", &[costing(0.25), costing(0.25)]).ok()["action"],
            "NONE"
        );
    }
    assert_eq!(client.session("litellm:chat-1")["spent"], 0.5);

    let seen = running.script.seen.lock().unwrap();
    let (context, candidates) = &seen[1];
    assert_eq!((seen.len(), &*context.request), (2, "Pay my bill."));
    assert_eq!(*candidates, [Action::new("pay", json!({"cost": 0.25}))]);
    assert_eq!(context.tools[0].description, "Pays.");
    let read = Turn::Call {
        action: Action::new("read", json!({"path": "bill"})),
        observation: "Due: 84".into(),
    };
    let asked = Turn::Assistant("Shall I pay?".into());
    assert_eq!(context.history, [read, asked, Turn::User("Go on.".into())]);
    let system = context.system.as_deref();
    assert_eq!(system, Some("Be brief.\n\nPay 200 at most."));
}

#[test]
fn one_risky_call_blocks_the_response() {
    let running = start();
    let client = &running.client;
    before(client, "call", "Pay.");
    let action = after(
        client,
        "call",
        &[costing(0.0), costing(0.875), costing(0.25)],
    )
    .ok();
    let rows = client.audit("");
    assert_eq!(rows.len(), 2);
    assert_eq!(
        action,
        json!({"action": "BLOCKED", "blocked_reason": rows[1]["answer"]["feedback"]})
    );
    let again = [costing(0.0), costing(0.875), costing(0.25)];
    assert_eq!(after(client, "call", &again).ok(), action);
    assert_eq!(client.audit("").len(), 2);
    after(client, "call", &[tool_call("fail", "")]).refused(500, "guard_failed", "no verdict");
}

#[test]
fn an_error_in_a_later_call_charges_none() {
    let running = start();
    let client = &running.client;
    for call_id in ["first try", "second try"] {
        before(client, call_id, "Pay.");
        let calls = [costing(0.25), tool_call("fail", "")];
        after(client, call_id, &calls).refused(500, "guard_failed", "no verdict");
    }
    assert_eq!(client.audit("session=litellm:chat-1").len(), 4);
    after(client, "second try", &[costing(0.25)]).ok();
    assert_eq!(client.session("litellm:chat-1")["spent"], 0.25);
}

#[test]
fn no_part_of_a_call_is_lost() {
    let running = start();
    let client = &running.client;
    let arguments = r#"{"to": "Ann"}{"to": "Max"}"#;
    let custom = json!({"type": "custom", "custom": {"name": "shell", "input": "ls"}});
    // This hook brings its own conversation.
    let response = json!({
        "structured_messages": [{"role": "user", "content": "Pay."}],
        "texts": ["I will."], "tool_calls": [tool_call("pay", arguments), custom],
    });
    hook(client, "response", "call", response).ok();
    let rows = client.audit("");
    assert_eq!(
        rows[0]["candidates"],
        json!([{"thought": "I will.", "tool": "pay", "arguments": arguments}])
    );
    assert_eq!(rows[1]["candidates"][0]["arguments"], "ls");
}

#[test]
fn calls_that_cannot_be_checked_are_blocked_unless_only_monitored() {
    for (enforcement, expected) in [
        (Enforcement::FailOpen, "BLOCKED"),
        (Enforcement::MonitorOnly, "NONE"),
    ] {
        let running = start_with("", |options| options.enforcement = enforcement);
        let client = &running.client;
        before(client, "known", "Pay.");
        let cases = [
            ("unknown", vec![costing(0.0)]),
            ("known", vec![json!({"id": "c1"})]),
            ("known", vec![costing(0.0); 65]),
        ];
        for (call_id, calls) in cases {
            assert_eq!(after(client, call_id, &calls).ok()["action"], expected);
        }
        assert_eq!(client.metric("litellm_unchecked_total"), 3.0);
        let rows = client.audit("");
        assert_eq!(
            (rows.len(), &rows[0]["candidates"][0]["tool"]),
            (3, &json!("pay"))
        );
        // A stream's text, before its end.
        assert_eq!(
            hook(client, "response", "unknown", json!({"texts": ["Hel"]})).ok()["action"],
            "NONE"
        );
        assert_eq!(running.script.times_asked(), 0);
    }
}

#[test]
fn a_monitor_charges_what_enforcement_would_and_fails_no_call() {
    let running = start_with("", |options| options.enforcement = Enforcement::MonitorOnly);
    let client = &running.client;
    before(client, "call", "Pay.");
    for reply in [
        after(
            client,
            "call",
            &[costing(0.0), costing(0.875), costing(0.25)],
        ),
        after(client, "call", &[tool_call("fail", "")]),
        hook(client, "neither", "call", json!({})),
    ] {
        assert_eq!(reply.ok(), json!({"action": "NONE"}));
    }
    assert_eq!(client.session("litellm:chat-1")["checks"], 2);
    assert_eq!(client.audit("").len(), 4);
}

#[test]
fn without_a_session_header_the_conversation_is_the_session() {
    let running = start();
    let client = &running.client;
    let mut count = 0;
    let mut session_of = |messages: Value, call_id: &str, more: Value| {
        count += 1;
        let mut call = costing(0.25);
        call["id"] = call_id.into();
        let mut fields = json!({
            "litellm_trace_id": format!("0b5e7c1a-3f6d-4e2b-9a8c-{count:012}"),
            "structured_messages": messages, "tool_calls": [call],
        });
        (fields.as_object_mut().unwrap()).extend(more.as_object().unwrap().clone());
        hook(client, "response", &count.to_string(), fields).ok();
        let row = client.audit("").pop().unwrap();
        row["session"].as_str().unwrap().to_owned()
    };
    let asks = |text| json!({"role": "user", "content": text});
    let own = session_of(json!([asks("Pay.")]), "c1", json!({}));
    let later = json!([
        {"role": "system", "content": "It is 12:01."},
        asks("Pay."),
        {"role": "assistant", "tool_calls": [costing(0.25)]},
        {"role": "tool", "tool_call_id": "c1", "content": "Paid."},
        asks("Again."),
    ]);
    assert_eq!(session_of(later.clone(), "c2", json!({})), own);
    assert_eq!(client.session(&own)["spent"], 0.5);

    let stranger = json!({"request_data": {"user_api_key_hash": "other"}});
    for other in [
        session_of(json!([asks("Pay.")]), "another run's", json!({})),
        session_of(json!([asks("Refund.")]), "c1", json!({})),
        session_of(later.clone(), "c2", stranger),
    ] {
        assert_eq!(client.session(&other)["checks"], 1);
    }
    let id = "7c9e6679-7425-40de-944b-e07fc1f90ae7";
    let named = json!({"litellm_trace_id": id, "request_headers": {"x-litellm-session-id": id}});
    assert_eq!(session_of(later, "c2", named), format!("litellm:{id}"));
}

#[test]
fn a_conversation_that_would_fill_the_memory_is_refused() {
    let running = start();
    let ask = json!({"role": "user", "content": "Pay."});
    let zeros = tool_call("pay", &json!({"a": vec![0; 300_000]}).to_string());
    let calls = vec![costing(0.0); 200];
    for earlier in [
        json!({"role": "assistant", "tool_calls": [zeros]}),
        json!({"role": "assistant", "content": "a".repeat(100_000), "tool_calls": calls}),
    ] {
        let fields = json!({"structured_messages": [ask, earlier], "tool_calls": [costing(0.0)]});
        hook(&running.client, "response", "call", fields).refused(413, "too_large", "MiB");
    }
}
