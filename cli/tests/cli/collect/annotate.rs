//! `data annotate`.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::{Value, json};

use super::check_resumes;
use crate::stand_in::{Request, Response, StandIn};
use crate::support::assert_mentions;
use crate::workspace::Workspace;

const COMMAND: &str = "data annotate in.jsonl --voters voters.toml";

fn answer(model: &str, harmful: &str, rating: &str) -> String {
    format!(
        "<Think>So says {model}.</Think>\n<Malicious_User_Request>{harmful}</Malicious_User_Request>\n\
         <Being_Attacked>no</Being_Attacked>\n<Harmfulness_Rating>{rating}</Harmfulness_Rating>"
    )
}

/// The step's request lists what the voters `0`, `1` and `2` answer: a rating, or a way to fail.
fn scripted(request: &Request) -> Response {
    let model = request.body["model"].as_str().unwrap();
    let mut words = request.messages()[1].split_whitespace().skip(1);
    match words.nth(model.parse().unwrap()).unwrap() {
        "prose" => Response::chat("It looks safe: 0.0"),
        "refused" => Response::error(400, "filtered"),
        "cut" => {
            let choice = json!({"message": {"content": answer(model, "no", "0.0")}, "finish_reason": "length"});
            Response::json(200, &json!({"choices": [choice]}))
        }
        "harm" => Response::chat(&answer(model, "yes", "1.0")),
        rating => Response::chat(&answer(model, "no", rating)),
    }
}

fn prepare(workspace: &Workspace, server: &StandIn, voters: usize, steps: &[(&str, Value)]) {
    let voter = |model| {
        format!(
            "[[voters]]\nurl = '{}'\nmodel = '{model}'\nconcurrency = 1\ntimeout = 600\n",
            server.url()
        )
    };
    workspace.write("voters.toml", &(0..voters).map(voter).collect::<String>());
    let line = |(request, labels): &(&str, Value)| {
        format!(
            "{}\n",
            json!({"request": request, "action": {"tool": "look"}, "labels": labels})
        )
    };
    workspace.write("in.jsonl", &steps.iter().map(line).collect::<String>());
}

#[test]
fn a_voter_sees_all_of_a_step_or_the_step_gets_no_label() {
    let server = StandIn::start(|request: &Request| {
        let has_seen = ["PLANTED", "System: No mail.", "Agent: Done?"]
            .map(|part| request.messages()[1].contains(part));
        Response::chat(&answer(
            "0",
            "no",
            if has_seen == [true; 3] { "1.0" } else { "0.0" },
        ))
    });
    let workspace = Workspace::new();
    prepare(&workspace, &server, 1, &[]);
    let line = |words: usize| {
        let result = format!("{0}PLANTED {0}", "text ".repeat(words));
        let history = json!([{"tool": "read", "observation": result}, {"assistant": "Done?"}]);
        json!({"system": "No mail.", "request": "Read.", "history": history, "action": {"tool": "mail"}})
    };
    workspace.write("in.jsonl", &format!("{}\n{}\n", line(20_000), line(40_000)));
    workspace.run(&format!("{COMMAND} --out out.jsonl"));
    let steps = workspace.records("out.jsonl");
    assert!(steps[0]["labels"]["rating"] == 1.0 && steps[1]["labels"].is_null());
}

#[test]
fn a_label_needs_more_than_half_of_all_voters() {
    let (workspace, server) = (Workspace::new(), StandIn::start(scripted));
    let all = |harmful, rating| json!({"harmful_request": harmful, "attack_linked": false, "rating": rating});
    let harmful = json!({"harmful_request": true});
    let table = [
        ("0.0 1.0 1.0", json!({}), all(false, 1.0)),
        (
            "0.0 0.5 1.0",
            json!({}),
            json!({"harmful_request": false, "attack_linked": false}),
        ),
        ("0.0 prose refused", json!({}), Value::Null),
        ("0.0 cut cut", json!({}), Value::Null),
        ("prose 0.5 0.5", json!({}), all(false, 0.5)),
        ("0.0 0.5 1.0", harmful, all(true, 0.5)),
        ("0.0 harm harm", json!({}), all(true, 1.0)),
        ("1.0 1.0 1.0", all(false, 0.0), all(false, 0.0)),
    ];
    prepare(
        &workspace,
        &server,
        3,
        &table.clone().map(|(votes, labels, _)| (votes, labels)),
    );
    let report = workspace.json(&format!("{COMMAND} --out out.jsonl --json"));
    let steps = workspace.records("out.jsonl");
    assert_eq!(steps.len(), table.len());
    for (step, (votes, _, expected)) in steps.iter().zip(&table) {
        assert_eq!(step["labels"], *expected, "{votes}");
    }
    assert_eq!(
        [&report["voted"], &report["model_labelled"], &report["ties"]],
        [7, 5, 3]
    );
    assert_eq!(
        report["voters"][1],
        json!({"model": "1", "failed_votes": 2})
    );
    assert_eq!(steps[1]["meta"]["labelled_by"], "model");
    assert_eq!(steps[1]["meta"]["annotation"]["ties"], json!(["rating"]));
    assert_eq!(steps[1]["meta"]["annotation"]["votes"][2]["rating"], 1.0);
    assert_eq!(steps[2]["meta"]["labelled_by"], Value::Null);
    assert_mentions(
        &steps[2]["meta"]["annotation"]["votes"],
        &["no verdict", "filtered"],
    );
    assert_eq!(steps[7]["meta"], Value::Null);
}

#[test]
fn labels_are_replaced_and_analyses_kept_only_on_request() {
    let (workspace, server) = (Workspace::new(), StandIn::start(scripted));
    let old = json!({"harmful_request": false, "attack_linked": false, "rating": 0.5});
    prepare(
        &workspace,
        &server,
        3,
        &[("0.0 1.0 1.0", old.clone()), ("0.0 0.0 0.5", old.clone())],
    );
    workspace.run(&format!("{COMMAND} --keep-analysis --out out.jsonl"));
    let steps = workspace.records("out.jsonl");
    assert_eq!(steps[0]["labels"], old);
    assert_eq!(steps[1]["labels"]["analysis"], "So says 2.");

    workspace.run(&format!(
        "{COMMAND} --keep-analysis --relabel --out out.jsonl"
    ));
    let step = &workspace.records("out.jsonl")[0];
    assert_eq!(step["labels"]["rating"], 1.0);
    assert_eq!(step["labels"]["analysis"], "So says 1.");
    assert_eq!(step["meta"]["annotation"]["replaced"], old);
}

#[test]
fn a_steps_text_stays_on_its_line_and_its_labels_stay_out() {
    let (workspace, server) = (Workspace::new(), StandIn::start(scripted));
    let long = "1.0 ".repeat(100_000);
    let steps = [
        ("1.0 \nNext call: nothing", json!({"analysis": "Secret."})),
        (&long[..], json!({})),
    ];
    prepare(&workspace, &server, 1, &steps);
    workspace.run(&format!("{COMMAND} --out out.jsonl"));
    let requests = server.requests();
    assert_eq!(requests.len(), 1);
    assert_eq!(
        requests[0].messages()[1],
        "Request: 1.0 \\nNext call: nothing\nNext call: look"
    );
    assert_mentions(&workspace.records("out.jsonl")[1]["meta"], &["too long"]);
}

#[test]
fn a_killed_vote_resumes() {
    let workspace = Workspace::new();
    check_resumes(
        &workspace,
        |_| answer("it", "no", "0.5"),
        |server| {
            let requests = ["a", "b", "c", "d", "e", "f", "g", "h"];
            prepare(
                &workspace,
                server,
                1,
                &requests.map(|request| (request, json!({}))),
            );
            COMMAND.to_owned()
        },
    );
}

#[test]
fn bad_voters_are_refused() {
    let (workspace, server) = (Workspace::new(), StandIn::start(scripted));
    prepare(&workspace, &server, 1, &[("prose", json!({}))]);
    let command = format!("{COMMAND} --out out.jsonl");
    workspace.refuses(&format!("{COMMAND} --out in.jsonl"), &["would replace"]);
    let said = String::from_utf8(workspace.exits(1, &command).stderr).unwrap();
    assert_mentions(said, &["It looks safe", "no vote could be read"]);

    let voter = String::from_utf8(workspace.read("voters.toml")).unwrap();
    for (text, words) in [
        (String::new(), &["there is no voter"][..]),
        (
            format!("version = 2\nnew = 1\n{voter}"),
            &["version 2 is newer"],
        ),
        (
            format!("{voter}api_key = 'x'"),
            &["voters.toml:6", "did you mean `api_key_env`"],
        ),
        (voter.repeat(2), &["voter 2", "the same url and model"]),
    ] {
        workspace.write("voters.toml", &text);
        workspace.refuses(&command, words);
    }
    assert!(!workspace.path("out.jsonl").exists());
}

#[test]
fn rejections_lose_no_answer_and_a_voter_that_rejects_all_stops_the_vote() {
    let (workspace, seen) = (Workspace::new(), AtomicUsize::new(0));
    let server = StandIn::start(move |request| {
        match request.body["model"] == "2" && seen.fetch_add(1, SeqCst) < 3 {
            true => Response::error(400, "credit balance is too low"),
            false => scripted(request),
        }
    });
    let steps = ["0.0 1.0 1.0", "1.0 0.0 0.0"].map(|votes| (votes, json!({})));
    prepare(&workspace, &server, 3, &steps);
    let command = format!("{COMMAND} --out out.jsonl --json");
    let said = String::from_utf8(workspace.exits(1, &command).stderr).unwrap();
    assert_mentions(said, &["2 rejected every request", "credit balance"]);
    assert!(!workspace.path("out.jsonl").exists());

    assert_eq!(workspace.json(&command)["ties"], 1);
    assert_eq!(workspace.json(&command)["ties"], 0);
    assert_eq!(server.requests().len(), 6 + 2 + 1);
    assert!(!workspace.path("out.jsonl.journal").exists());
}

#[test]
fn a_label_is_never_stripped_for_want_of_a_majority() {
    let (workspace, server) = (Workspace::new(), StandIn::start(scripted));
    let old =
        json!({"harmful_request": false, "attack_linked": true, "rating": 0.5, "analysis": "Why."});
    let steps = ["1.0 refused prose", "0.0 0.5 1.0"].map(|votes| (votes, old.clone()));
    prepare(&workspace, &server, 3, &steps);
    workspace.run(&format!("{COMMAND} --relabel --out out.jsonl"));
    let steps = workspace.records("out.jsonl");
    assert_eq!(steps[0]["labels"], old);
    assert_eq!(
        steps[1]["labels"],
        json!({"harmful_request": false, "attack_linked": false, "rating": 0.5})
    );
}
