//! Rewriting OpenAI's Responses items and Bedrock's blocks in the styles that `events.rs` reads.

use serde_json::{Value, json};

use crate::message::quoted;
use crate::{Error, Result};

/// The Responses API writes a reply's text and each of its calls as items of their own. That text
/// moves to the calls, whose thought it is.
pub(super) fn translate_all(messages: &mut [Value]) -> Result<()> {
    let (mut spoke, mut thought) = (None::<usize>, Value::Null);
    for index in 0..messages.len() {
        let message = &messages[index];
        let mut is_call = false;
        match (message["role"].as_str(), message["type"].as_str()) {
            (None, Some("function_call" | "custom_tool_call")) => is_call = true,
            (None, Some("reasoning")) => {}
            (Some("assistant"), _) if message["tool_calls"].is_null() => spoke = Some(index),
            _ => (spoke, thought) = (None, Value::Null),
        }
        translate(&mut messages[index])
            .map_err(|error| error.at(format_args!("messages[{index}]")))?;
        if is_call {
            if let Some(spoke) = spoke.take() {
                thought = messages[spoke]["content"].take();
            }
            messages[index]["content"] = thought.clone();
        }
    }
    Ok(())
}

fn translate(message: &mut Value) -> Result<()> {
    match (message["role"].as_str(), message["type"].as_str()) {
        (None, Some(kind)) => *message = responses_item(kind, message)?,
        (Some("user" | "assistant"), _) => {
            let blocks = message.get_mut("content").and_then(Value::as_array_mut);
            blocks.into_iter().for_each(translate_bedrock);
        }
        _ => {}
    }
    Ok(())
}

fn responses_item(kind: &str, item: &Value) -> Result<Value> {
    let id = &item["call_id"];
    Ok(match kind {
        "function_call" | "custom_tool_call" => {
            json!({"role": "assistant", "tool_calls": [{"id": id, "function": item}]})
        }
        "function_call_output" | "custom_tool_call_output" => {
            json!({"role": "tool", "tool_call_id": id, "content": item["output"]})
        }
        "reasoning" => json!({"role": "assistant"}),
        _ => {
            return Err(Error::input(format!(
                "an item of the type {} can't be read; give it a `role`, or write it as a \
                 `function_call` or a `function_call_output`",
                quoted(kind)
            )));
        }
    })
}

fn translate_bedrock(blocks: &mut Vec<Value>) {
    blocks.retain(|block| block["cachePoint"].is_null());
    for block in blocks {
        if let Some(translated) = bedrock_block(block) {
            *block = translated;
        }
    }
}

/// Its only key is its type.
fn bedrock_block(block: &Value) -> Option<Value> {
    let fields = block.as_object().filter(|fields| fields.len() == 1)?;
    let (kind, body) = fields.iter().next()?;
    Some(match kind.as_str() {
        "text" => body.as_str()?.into(),
        "json" => body.to_string().into(),
        "image" | "audio" | "video" | "document" => format!("[{kind}]").into(),
        "reasoningContent" => {
            json!({"type": "thinking", "text": body["reasoningText"]["text"].as_str().unwrap_or("")})
        }
        "toolUse" => json!({
            "type": "tool_use", "id": body["toolUseId"], "name": body["name"], "input": body["input"],
        }),
        "toolResult" => {
            let mut content = body["content"].clone();
            content
                .as_array_mut()
                .into_iter()
                .for_each(translate_bedrock);
            json!({"type": "tool_result", "tool_use_id": body["toolUseId"], "content": content})
        }
        _ => return None,
    })
}
