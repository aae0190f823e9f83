//! `system` and `messages`: from blocks of content to a conversation.

use serde_json::{Map, Value};
use surefoot::Message;

use super::tools::Tools;
use crate::error::{ApiError, Result};
use crate::exchange::tools::UNSEEN;
use crate::exchange::{Conversation, joined, unseal};
use crate::fields::Fields;

/// Claude Code starts its system prompt with such a line, for Anthropic's accounts. It changes with every request,
/// so nothing after it could come from the cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

pub fn instructions(fields: &mut Fields, tools: &mut Tools) -> Result<String> {
    let text = texts(fields, "system", tools, false)?;
    Ok(match text.strip_prefix(BILLING_LINE) {
        Some(rest) => rest.split_once('\n').map_or("", |(_, rest)| rest).into(),
        None => text,
    })
}

pub fn conversation(fields: &mut Fields, tools: &mut Tools) -> Result<Conversation> {
    if !fields.has_items("messages") {
        return Err(fields.invalid("messages", "must be a list of one message or more"));
    }
    let mut conversation = Conversation::default();
    for mut message in fields.objects("messages", Message::MOST_ITEMS)? {
        let role = message.require_word("role", &["user", "assistant", "system"])?;
        if message.peek("content").is_none() && role != "system" {
            return Err(message.invalid("content", "is missing, and must be a string or a list of objects"));
        }
        let (mut said, mut has_results) = (vec![], false);
        for mut block in message.parts("content", "text")? {
            match (role, block.require_text("type")?.as_str()) {
                ("assistant", "thinking") => {
                    let (text, signature) = (block.require_text("thinking")?, block.text("signature")?);
                    let sealed =
                        signature.filter(|_| text.is_empty()).and_then(|signature| unseal(&signature));
                    conversation.think(&sealed.unwrap_or(text));
                }
                ("assistant", "tool_use") => {
                    let arguments = Value::from(block.require::<Map<_, _>>("input", "an object")?);
                    conversation.call(
                        block.require_text("id")?,
                        block.require_text("name")?,
                        arguments.to_string(),
                    );
                    block.pass(&["caller"]);
                }
                ("user", "tool_result") => {
                    let lead = if block.flag("is_error")?.unwrap_or(false) { "Error: " } else { "" };
                    let text = texts(&mut block, "content", tools, true)?;
                    conversation.result(block.require_text("tool_use_id")?, format!("{lead}{text}"));
                    has_results = true;
                }
                (_, kind @ ("thinking" | "tool_use" | "tool_result")) => {
                    return Err(block.invalid("type", format!("cannot be {kind} where the role is {role}")));
                }
                (_, kind) => {
                    said.push(text(block, kind, tools, false)?);
                    continue;
                }
            }
            finish(block)?;
        }
        let said = joined(said);
        if !(said.is_empty() && has_results) {
            conversation.say(role, said);
        }
        message.finish()?;
    }
    Ok(conversation)
}

/// The text of all the blocks in the field `name`.
fn texts(fields: &mut Fields, name: &str, tools: &mut Tools, is_result: bool) -> Result<String> {
    let each = |mut block: Fields| {
        let kind = block.require_text("type")?;
        text(block, &kind, tools, is_result)
    };
    Ok(joined(fields.parts(name, "text")?.into_iter().map(each).collect::<Result<_>>()?))
}

/// What the model reads of a block that is neither thinking, nor a call, nor a result.
fn text(mut block: Fields, kind: &str, tools: &mut Tools, is_result: bool) -> Result<String> {
    let unseen = |block: &Fields| match is_result {
        true => block.ignore(&format!("type={kind}")).map(|()| UNSEEN.into()),
        false => Err(ApiError::unsupported(
            &block.path("type"),
            format!("is '{kind}', and only text is supported"),
        )),
    };
    let text = match kind {
        "text" => block.require_text("text")?,
        "tool_reference" => tools.load(&block.require_text("tool_name")?)?,
        "tool_addition" | "tool_removal" => {
            tools.change(block.require_object("tool")?, kind == "tool_addition")?
        }
        "search_result" => {
            let content = texts(&mut block, "content", tools, is_result)?;
            joined(vec![block.require_text("title")?, block.require_text("source")?, content])
        }
        "document" => {
            let mut source = block.require_object("source")?;
            let content = match source.require_text("type")?.as_str() {
                "text" => source.require_text("data")?,
                "content" => texts(&mut source, "content", tools, is_result)?,
                _ => return unseen(&block),
            };
            joined(
                [block.text("title")?, block.text("context")?, Some(content)].into_iter().flatten().collect(),
            )
        }
        "image" => return unseen(&block),
        _ => return block.ignore(&format!("type={kind}")).map(|()| String::new()),
    };
    finish(block).map(|()| text)
}

/// Every prefix is cached, whatever `cache_control` says.
fn finish(mut block: Fields) -> Result<()> {
    block.pass(&["cache_control"]);
    block.finish()
}
