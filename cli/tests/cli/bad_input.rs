//! Each fault is named, with status 2, before anything is written.

use crate::workspace::Workspace;

#[test]
fn training_refuses_bad_input_before_it_makes_a_run() {
    let workspace = Workspace::new();
    let step = |request: &str, labels: &str| {
        format!(
            r#"{{"id": "s1", "request": "{request}", "action": {{"tool": "pay"}}, "labels": {labels}}}"#
        )
    };
    workspace.write(
        "bad.jsonl",
        &format!(
            "{}\n{}\n",
            step("Pay.", r#"{"rating": 0}"#),
            step("Pay.", r#"{"rating": 7}"#)
        ),
    );
    workspace.write("unlabelled.jsonl", &step("Pay.", "{}"));
    workspace.write(
        "long.jsonl",
        &step(&"long ".repeat(200_000), r#"{"rating": 0}"#),
    );
    let cases: [(&str, &[&str]); 13] = [
        ("train.max_step=3", &["did you mean", "max_steps"]),
        ("device=cuda:99", &["cuda:99 is not available"]),
        ("model.id=./nowhere", &["./nowhere", "no such folder"]),
        ("model.id=split", &["config.json is missing"]),
        ("data.train=nowhere.jsonl", &["data.train", "nowhere.jsonl"]),
        ("data.train=starter:all", &["starter:train"]),
        ("data.validation=bad.jsonl", &["bad.jsonl:2", "0, 0.5 or 1"]),
        ("data.train=unlabelled.jsonl", &["1 with no label"]),
        (
            "data.train=long.jsonl",
            &[
                "long.jsonl",
                "\"s1\"",
                "newest message",
                "data.skip_too_long",
            ],
        ),
        ("prompt.max_tokens=9999", &["the model's 2048"]),
        ("lora.rank=2 --set lora.top_layers=4", &["has 3 layers"]),
        ("lora.rank=2 --set lora.layers=[3]", &["0 to 2"]),
        ("answer.flag_words=['no','no']", &["answer.flag_words"]),
    ];
    for (setting, message) in cases {
        workspace.refuses(
            &format!("train run.toml --out run --set {setting}"),
            message,
        );
        assert!(!workspace.path("run").exists());
    }
}

#[test]
fn other_commands_name_what_they_could_not_use() {
    let workspace = Workspace::new();
    workspace.run("train run.toml --out run --set train.max_steps=0");
    workspace.refuses("train nowhere.toml --out new", &["nowhere.toml"]);
    workspace.refuses(
        "score --guard run steps.jsonl",
        &["the folder `guard` in it"],
    );
    workspace.refuses(
        "score --guard run/guard steps.jsonl --answer-mode reasoning",
        &["not trained for reasoning"],
    );
    workspace.refuses(
        "data split split/train.jsonl --out split --validation-share 0 --test-share 0",
        &["its own input"],
    );
    workspace.refuses("eval steps.jsonl", &["--guard"]);
    workspace.refuses("export split --out new", &["checkpoint.json"]);
    workspace.refuses("export run --out new --set seed=5", &["seed was 0"]);
    assert!(!workspace.path("new").exists());
}

#[test]
fn text_from_a_file_cannot_drive_the_terminal() {
    let workspace = Workspace::new();
    workspace.write("evil.toml", "\"\\u001b[2J\" = 1\n");
    let message = workspace.exits(2, "train evil.toml --out run").stderr;
    assert!(!message.contains(&0x1b) && String::from_utf8_lossy(&message).contains("[2J"));
}
