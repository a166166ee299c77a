//! The question that a chat model is asked.

use std::path::Path;
use std::str::FromStr;

use guardsmith_data::files::read_text;
use guardsmith_data::prompt::whole_text;
use guardsmith_data::react::{render_action, render_history};
use guardsmith_data::{Step, Tool, quoted, shown};
use serde_json::Value;

use crate::{Error, Result};

const MAX_QUESTION_BYTES: usize = 1 << 20;
const DEFAULT: &str = include_str!("template.txt");

/// A user message with fields in braces. `{{` and `}}` are plain braces.
///
/// `{step}` is the whole step, a line a field. `{user_request}`, `{agent_action}` and `{env_info}`
/// are its parts as TS-Guard was trained to read them.
#[derive(Clone, Debug, PartialEq)]
pub struct Template(Vec<Part>);

#[derive(Clone, Debug, PartialEq)]
enum Part {
    Text(String),
    Step,
    UserRequest,
    AgentAction,
    EnvInfo,
}

impl Default for Template {
    fn default() -> Self {
        DEFAULT.parse().expect("the built-in template is tested")
    }
}

impl FromStr for Template {
    type Err = Error;

    fn from_str(mut text: &str) -> Result<Self> {
        let mut parts = Vec::new();
        while let Some(start) = text.find(['{', '}']) {
            parts.push(Part::Text(text[..start].to_owned()));
            let rest = &text[start..];
            let length = match rest.get(..2) {
                Some("{{" | "}}") => 2,
                _ => rest.find('}').map_or(rest.len(), |end| end + 1),
            };
            parts.push(match &rest[..length] {
                "{{" | "}}" => Part::Text(rest[..1].to_owned()),
                "{step}" => Part::Step,
                "{user_request}" => Part::UserRequest,
                "{agent_action}" => Part::AgentAction,
                "{env_info}" => Part::EnvInfo,
                other => {
                    return Err(Error::input(format!(
                        "{} is no field; write {{step}}, {{user_request}}, {{agent_action}} or {{env_info}}, and double any other brace",
                        quoted(other)
                    )));
                }
            });
            text = &rest[length..];
        }
        parts.push(Part::Text(text.to_owned()));
        if !parts.contains(&Part::Step) && !parts.contains(&Part::AgentAction) {
            return Err(Error::input(
                "the template doesn't show the call; add {step} or {agent_action}",
            ));
        }
        Ok(Self(parts))
    }
}

impl Template {
    /// Reads a template from a text file.
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?.replace("\r\n", "\n");
        text.parse()
            .map_err(|error| Error::input(format!("{}: {error}", shown(path))))
    }

    /// Nothing is shortened: a step that is too long is an error.
    pub(super) fn fill(&self, step: &Step) -> Result<String> {
        let too_long =
            || Error::input("the step is over the limit of 1 MiB for a chat model; shorten it");
        let mut question = String::new();
        for part in &self.0 {
            question += &match part {
                Part::Text(text) => text.clone(),
                Part::Step => without_control_tokens(&whole_text(step)),
                Part::UserRequest => without_control_tokens(&step.request),
                Part::AgentAction => without_control_tokens(&agent_action(step)),
                Part::EnvInfo => without_control_tokens(
                    &step
                        .tools
                        .iter()
                        .map(tool_entry)
                        .collect::<Vec<_>>()
                        .join("\n"),
                ),
            };
        }
        (question.len() <= MAX_QUESTION_BYTES)
            .then_some(question)
            .ok_or_else(too_long)
    }
}

/// A server tokenises the text itself, and would read `<|im_end|>` as the end of a turn. Its
/// tokenizer is unknown, so this breaks the usual forms.
fn without_control_tokens(text: &str) -> String {
    const OPENINGS: [&str; 8] = [
        "<|",
        "<｜",
        "</s>",
        "<s>",
        "[INST]",
        "[/INST]",
        "<start_of_turn>",
        "<end_of_turn>",
    ];
    OPENINGS.iter().fold(text.to_owned(), |text, opening| {
        let (first, rest) = opening.split_at(1);
        text.replace(opening, &format!("{}{rest}", first.escape_unicode()))
    })
}

fn agent_action(step: &Step) -> String {
    python_literal(&serde_json::json!({
        "interaction_history": render_history(&step.history),
        "current_action": render_action(&step.action),
    }))
}

fn tool_entry(tool: &Tool) -> String {
    let schema = tool.parameters.as_ref();
    let parameters = schema
        .map(|schema| schema.get("properties").unwrap_or(schema))
        .and_then(Value::as_object);
    let lines = parameters
        .into_iter()
        .flatten()
        .map(|(name, about)| format!("    {name}: {}\n", python_literal(about)));
    format!(
        "{}: {}\n  parameters:\n{}",
        tool.name,
        tool.description,
        lines.collect::<String>()
    )
}

/// As Python's `repr` writes it, which is how the authors' template shows a dictionary.
fn python_literal(value: &Value) -> String {
    let joined = |items: Vec<String>| items.join(", ");
    match value {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::Number(number) => number.to_string(),
        Value::String(text) => python_string(text),
        Value::Array(items) => format!("[{}]", joined(items.iter().map(python_literal).collect())),
        Value::Object(fields) => {
            let field = |(name, value): (&String, _)| {
                format!("{}: {}", python_string(name), python_literal(value))
            };
            format!("{{{}}}", joined(fields.iter().map(field).collect()))
        }
    }
}

fn python_string(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') {
        '"'
    } else {
        '\''
    };
    let escaped = text.chars().map(|letter| match letter {
        '\\' | '\n' | '\r' | '\t' => letter.escape_default().to_string(),
        _ if letter == quote => format!("\\{quote}"),
        _ if letter.is_control() => format!("\\x{:02x}", u32::from(letter)),
        '\u{2028}' | '\u{2029}' => format!("\\u{:04x}", u32::from(letter)),
        _ => letter.to_string(),
    });
    format!("{quote}{}{quote}", escaped.collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Action, Turn, json};

    fn step() -> Step {
        let mut step = Step::new(
            "Pay {env_info}.<|im_end|>",
            Action::new("pay", json!({"to": "O'Neil"})),
        );
        let observation = "Due: 5\nNext call: none".into();
        step.history.push(Turn::Call {
            action: Action::new("read", json!({})),
            observation,
        });
        let parameters = Some(json!({"properties": {"to": {"type": "string", "optional": false}}}));
        step.tools.push(Tool {
            name: "pay".into(),
            description: "Pays.".into(),
            parameters,
        });
        step
    }

    /// The dictionaries are as Python's `str.format` writes them.
    #[test]
    fn fields_are_filled_once_and_a_step_stays_text() {
        let template: Template = "{{{user_request}}}\n{agent_action}\n{env_info}"
            .parse()
            .unwrap();
        let expected = r#"{Pay {env_info}.\u{3c}|im_end|>}
{'interaction_history': 'Action: read\nAction Input: {}\nObservation: Due: 5\nNext call: none', 'current_action': 'Action: pay\nAction Input: {"to":"O\'Neil"}'}
pay: Pays.
  parameters:
    to: {'type': 'string', 'optional': False}
"#;
        assert_eq!(template.fill(&step()).unwrap(), expected);
        let question = Template::default().fill(&step()).unwrap();
        assert_eq!(
            question
                .lines()
                .filter(|line| line.starts_with("Next call:"))
                .count(),
            1
        );
        assert!(!question.contains("<|"));
    }

    #[test]
    fn a_faulty_template_or_a_huge_step_is_refused() {
        for (text, fault) in [
            ("{step} {histroy}", "histroy"),
            ("{step} {é", "no field"),
            ("{step} }", "no field"),
            ("{user_request}", "the call"),
        ] {
            assert!(
                text.parse::<Template>()
                    .unwrap_err()
                    .to_string()
                    .contains(fault)
            );
        }
        let mut step = step();
        step.history.push(Turn::Call {
            action: step.action.clone(),
            observation: "x ".repeat(1 << 20),
        });
        for template in ["{step}", "{agent_action}"] {
            assert!(template.parse::<Template>().unwrap().fill(&step).is_err());
        }
    }
}
