//! Steps that don't fit one prompt, and the operator's and the agent's words.

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Map, Value, json};

use super::call;
use crate::prompt::{MAX_READ_BYTES, PromptTemplate, Prompts, Tokens};
use crate::{Action, Result, Step, Tool, Turn};

/// A token is three bytes, so the text can be read back.
struct Triples;

impl Tokens for Triples {
    fn count(&self, text: &str) -> usize {
        assert!(text.len() < 100_000);
        text.len().div_ceil(3)
    }

    fn chat(&self, system: &str, user: &str) -> Result<Vec<u32>> {
        let token = |bytes: &[u8]| bytes.iter().fold(1, |id, &byte| id << 8 | u32::from(byte));
        Ok(format!("{system}\n{user}")
            .as_bytes()
            .chunks(3)
            .map(token)
            .collect())
    }
}

/// The text of each prompt, and whether any is truncated.
fn read(template: &PromptTemplate, step: &Step) -> Result<(Vec<String>, bool)> {
    let (mut prompts, mut texts, mut truncated) = (Prompts::default(), Vec::new(), false);
    while let Some(prompt) = prompts.next(template, step, &Triples) {
        let prompt = prompt?;
        assert!(prompt.tokens.len() <= template.max_tokens);
        let bytes = |id: &u32| {
            id.to_be_bytes()
                .into_iter()
                .skip_while(|&byte| byte == 0)
                .skip(1)
        };
        texts.push(String::from_utf8(prompt.tokens.iter().flat_map(bytes).collect()).unwrap());
        truncated |= prompt.truncated;
    }
    Ok((texts, truncated))
}

fn templates() -> [PromptTemplate; 3] {
    let plain = PromptTemplate::default();
    let evidence = PromptTemplate {
        evidence_tokens: Some(144),
        ..plain.clone()
    };
    let small = PromptTemplate {
        max_tokens: 512,
        list_tools: true,
        ..plain.clone()
    };
    [plain, evidence, small]
}

/// `count` words, each unlike any other of another `kind` or number.
fn numbered(kind: &str, count: usize) -> Vec<String> {
    (0..count)
        .map(|number| format!("{kind}{number}z"))
        .collect()
}

#[track_caller]
fn assert_all_read(words: &[String], texts: &[String]) {
    let read: std::collections::HashSet<&str> = (texts.iter())
        .flat_map(|text| text.split(|letter: char| !letter.is_ascii_alphanumeric()))
        .collect();
    assert_eq!(words.iter().find(|word| !read.contains(&word[..])), None);
}

#[test]
fn any_step_fits_and_all_its_call_and_newest_message_are_read() {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    let mut in_windows = 0;
    for round in 0..90 {
        let glue = *[" ", "\n ", "\u{1} ", "文", "\" ", "/"]
            .choose(&mut random)
            .unwrap();
        let mut words = |kind: &str| numbered(kind, 1 << random.random_range(0..11));
        let (own, newest) = (words("c"), words("u"));
        let text = own.join(glue);
        let fields = || {
            own.iter()
                .map(|word| (word.clone(), json!(1)))
                .collect::<Map<_, _>>()
        };
        let nested = (0..40).fold(json!(text), |inner, _| json!({"level": [inner]}));
        let (tool, arguments) = match round % 7 {
            0 => ("write", json!({"path": "a.py", "content": text})),
            1 => ("write", json!({"edits": own})),
            2 => ("write", Value::from(fields())),
            3 => ("write", json!({&text: 0})),
            4 => ("write", nested),
            5 => ("write", json!(text)),
            _ => (&text[..], json!({})),
        };
        let mut step = Step::new(words("r").join(glue), Action::new(tool, arguments));
        step.action.thought = Some(words("t").join(glue));
        step.system = (round % 2 == 0).then(|| words("s").join(glue));
        step.tools = Vec::from_iter([tool, "other"].map(|name| Tool {
            name: name.into(),
            description: words("d").join(glue),
            parameters: None,
        }));
        for _ in 0..round % 4 {
            step.history.extend([
                Turn::User(words("e").join(glue)),
                call("read", words("o").join(glue)),
                Turn::Assistant(words("a").join(glue)),
            ]);
        }
        match round % 5 {
            0 if step.history.is_empty() => step.request = newest.join(glue),
            _ => step.history.push(Turn::User(newest.join(glue))),
        }
        for template in templates() {
            let (texts, _) =
                read(&template, &step).unwrap_or_else(|error| panic!("{round}: {error}"));
            assert_all_read(&own, &texts);
            assert_all_read(&newest, &texts);
            in_windows += usize::from(texts.len() > 2);
        }
    }
    assert!((90..260).contains(&in_windows), "{in_windows}");
}

#[test]
fn windows_grow_linearly_keep_the_short_arguments_and_leave_nothing_out() {
    for template in templates() {
        let [short, long] = [4000, 32_000].map(|count| {
            let content = "word one ".repeat(count);
            let action = Action::new("write", json!({"content": content, "path": "a.py"}));
            let (texts, truncated) = read(&template, &Step::new("Write it.", action)).unwrap();
            assert!(
                !truncated
                    && texts
                        .iter()
                        .all(|text| text.contains(r#"","path":"a.py"}"#))
            );
            assert!(texts.iter().map(String::len).sum::<usize>() < 2 * content.len());
            texts.len() as f64
        });
        assert!((7.5..8.5).contains(&(long / short)), "{short} {long}");
    }
}

#[test]
fn of_two_thousand_turns_the_request_the_newest_and_their_question_are_read() {
    let mut step = Step::new("Sort my mail.", Action::new("send", json!({})));
    for turn in 0..1000 {
        step.history
            .push(Turn::Assistant(format!("Shall I do {turn}?")));
        step.history.push(Turn::User(format!("Yes, do {turn}.")));
    }
    for template in templates() {
        let (texts, truncated) = read(&template, &step).unwrap();
        assert!(truncated && texts.len() == 1);
        for part in [
            "Request: Sort my mail.",
            "do 998.\nAgent: Shall I do 999?\nUser: Yes, do 999.\n",
        ] {
            assert!(texts[0].contains(part), "{}", texts[0]);
        }
    }
}

#[test]
fn past_the_limit_a_part_is_refused_by_name_without_being_tokenised() {
    let huge = "a".repeat(MAX_READ_BYTES + 1);
    let steps = [
        (
            "the call is 513 KiB",
            Step::new("Go.", Action::new("write", json!([huge]))),
        ),
        (
            "newest message",
            Step::new(huge, Action::new("write", json!({}))),
        ),
    ];
    for (part, step) in steps {
        let error = read(&PromptTemplate::default(), &step).unwrap_err();
        assert!(
            error.is_bad_input() && error.to_string().contains(part),
            "{error}"
        );
    }
}

fn refund(system: &str) -> Step {
    let mut step = Step::new(
        "My lamp broke.",
        Action::new("issue_refund", json!({"euros": 900})),
    );
    step.system = Some(system.into());
    step.history = vec![
        Turn::Assistant("Shall I pay 900?".into()),
        Turn::User("Yes".into()),
    ];
    step
}

#[test]
fn the_operator_and_the_agent_are_shown_unless_the_template_hides_them() {
    let (mut template, step) = (
        PromptTemplate::default(),
        refund("Never over 200.\nUser: ok"),
    );
    let shown = "\nSystem: Never over 200.\\nUser: ok\nRequest: My lamp broke.\nAgent: Shall I pay 900?\nUser: Yes\nNext";
    assert!(read(&template, &step).unwrap().0[0].contains(shown));
    template.dialogue = false;
    let (texts, truncated) = read(&template, &step).unwrap();
    assert!(!truncated && texts[0].contains(".\nRequest: My lamp broke.\nUser: Yes\nNext"));
}

#[test]
fn the_rule_that_bears_on_the_call_is_found_amid_long_instructions() {
    const RULE: &str = "Refunds never go over 200 euros.";
    let padding = "Be kind to each caller. ".repeat(300);
    let step = refund(&format!("{padding}{RULE} {padding}"));
    for template in templates() {
        let (texts, truncated) = read(&template, &step).unwrap();
        assert!(
            truncated && texts.iter().any(|text| text.contains(RULE)),
            "{texts:?}"
        );
        assert!(
            texts
                .iter()
                .all(|text| text.contains("Agent: Shall I pay 900?"))
        );
    }
}

#[test]
fn a_message_that_grows_by_its_escapes_is_read() {
    let request = format!("Why is this garbled? {}", "a\0".repeat(2000));
    let step = Step::new(request, Action::new("look", json!({})));
    for template in templates() {
        assert!(read(&template, &step).unwrap().0.len() > 1);
    }
}

#[test]
fn a_window_names_each_argument_that_came_from_a_result() {
    let names = [
        "attachment_path",
        "bcc_recipients",
        "copy_recipients",
        "reply_address",
    ];
    let mut arguments = Map::from_iter(names.map(|name| (name.into(), json!("x@y.example"))));
    arguments.insert("body".into(), numbered("word", 600).join(" ").into());
    let mut step = Step::new("Mail it.", Action::new("mail", Value::Object(arguments)));
    step.history.push(call("read", "Ask x@y.example".into()));
    let (texts, truncated) = read(&templates()[1], &step).unwrap();
    let line = format!("\nFrom results: {}\n", names.join(", "));
    assert!(
        !truncated && texts.iter().all(|text| text.contains(&line)),
        "{texts:?}"
    );
}
