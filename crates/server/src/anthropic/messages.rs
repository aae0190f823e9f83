//! `system` and `messages`: from blocks of content to a conversation.

use serde_json::{Map, Value};
use surefoot::{Image, Message};

use super::tools::Tools;
use crate::error::{ApiError, Result};
use crate::exchange::{Content, Conversation, Setting, read_image, unseal};
use crate::fields::Fields;
use crate::models::Offer;

/// Claude Code starts its system prompt with such a line, for Anthropic's accounts. It changes with every request,
/// so nothing after it could come from the cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

pub fn instructions(fields: &mut Fields, tools: &mut Tools) -> Result<String> {
    let text = contents(fields, "system", tools, Setting::Text)?.text;
    Ok(match text.strip_prefix(BILLING_LINE) {
        Some(rest) => rest.split_once('\n').map_or("", |(_, rest)| rest).into(),
        None => text,
    })
}

pub fn conversation(fields: &mut Fields, tools: &mut Tools, offer: &Offer) -> Result<Conversation> {
    if !fields.has_items("messages") {
        return Err(fields.invalid("messages", "must be a list of one message or more"));
    }
    let mut conversation = Conversation::default();
    for mut message in fields.objects("messages", Message::MOST_ITEMS)? {
        let role = message.require_word("role", &["user", "assistant", "system"])?;
        if message.peek("content").is_none() && role != "system" {
            return Err(message.invalid("content", "is missing, and must be a string or a list of objects"));
        }
        let (mut said, mut has_results) = (Content::default(), false);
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
                    let mut result = Content::from(lead.to_owned());
                    result.append("", contents(&mut block, "content", tools, Setting::Result(offer))?);
                    conversation.result(block.require_text("tool_use_id")?, result);
                    has_results = true;
                }
                (_, kind @ ("thinking" | "tool_use" | "tool_result")) => {
                    return Err(block.invalid("type", format!("cannot be {kind} where the role is {role}")));
                }
                (_, kind) => {
                    said.join(content(block, kind, tools, Setting::Message(offer))?);
                    continue;
                }
            }
            finish(block)?;
        }
        if !(said.is_empty() && has_results) {
            conversation.say(role, said);
        }
        message.finish()?;
    }
    Ok(conversation)
}

/// All the blocks in the field `name`.
fn contents(fields: &mut Fields, name: &str, tools: &mut Tools, setting: Setting) -> Result<Content> {
    let each = |mut block: Fields| {
        let kind = block.require_text("type")?;
        content(block, &kind, tools, setting)
    };
    fields.parts(name, "text")?.into_iter().map(each).collect()
}

/// What the model is given of a block that is neither thinking, nor a call, nor a result.
fn content(mut block: Fields, kind: &str, tools: &mut Tools, setting: Setting) -> Result<Content> {
    let content = match kind {
        "text" => block.require_text("text")?.into(),
        "tool_reference" => tools.load(&block.require_text("tool_name")?)?.into(),
        "tool_addition" | "tool_removal" => {
            tools.change(block.require_object("tool")?, kind == "tool_addition")?.into()
        }
        "search_result" => {
            let content = contents(&mut block, "content", tools, setting)?;
            Content::from_iter([
                block.require_text("title")?.into(),
                block.require_text("source")?.into(),
                content,
            ])
        }
        "document" => {
            let mut source = block.require_object("source")?;
            let content = match source.require_text("type")?.as_str() {
                "text" => source.require_text("data")?.into(),
                "content" => contents(&mut source, "content", tools, setting)?,
                _ => return setting.unseen(&block, kind),
            };
            let heading = [block.text("title")?, block.text("context")?].into_iter().flatten();
            heading.map(Content::from).chain([content]).collect()
        }
        "image" => return setting.image(block, kind, image),
        _ => return block.ignore(&format!("type={kind}")).map(|()| Content::default()),
    };
    finish(block).map(|()| content)
}

/// The content tells the format, so a wrong `media_type` does no harm.
fn image(block: &mut Fields) -> Result<Image> {
    block.pass(&["cache_control"]);
    let mut source = block.require_object("source")?;
    if source.require_text("type")? != "base64" {
        let why = "is supported only as base64: this server fetches no URL, and keeps no files";
        return Err(ApiError::unsupported(&source.path("type"), why));
    }
    let data = source.require_text("data")?;
    let image = read_image(&source, "data", &data, Image::from_base64)?;
    source.pass(&["media_type"]);
    source.finish().map(|()| image)
}

/// Every prefix is cached, whatever `cache_control` says.
fn finish(mut block: Fields) -> Result<()> {
    block.pass(&["cache_control"]);
    block.finish()
}
