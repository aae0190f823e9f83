//! `input` and `previous_response_id`: from items to a conversation.

use std::collections::HashSet;

use serde_json::{Value, json};
use surefoot::{Image, Message};

use super::items::locate;
use super::store::{History, Store};
use super::tools::{INPUT, SEARCH, Tools, flat_name};
use crate::error::Result;
use crate::exchange::tools::MOST_TOOLS;
use crate::exchange::{Content, Setting, read_image, unseal};
use crate::fields::Fields;
use crate::models::Offer;

/// A turn may be several items: its thinking, its text and each call.
const MOST_ITEMS: usize = 4 * Message::MOST_ITEMS;

/// The whole conversation. The tools that it loads are added to `tools`.
pub fn read(fields: &mut Fields, store: &Store, tools: &mut Tools, offer: &Offer) -> Result<History> {
    let previous = fields.text("previous_response_id")?.map(|id| store.get(&id)).transpose();
    let previous = previous.map_err(|error| error.about("previous_response_id"))?;
    let history = previous.map(|stored| stored.history.clone()).unwrap_or_default();
    if history.conversation.images().next().is_some() {
        offer.require_sight("previous_response_id")?;
    }
    for (text, is_listed) in &history.tools {
        let item = serde_json::from_str(text).unwrap_or_default();
        tools.add(fields.inner("previous_response_id", item)?.objects("tools", MOST_TOOLS)?, *is_listed)?;
    }
    let mut reader = Reader { history, store, tools, offer, referred: HashSet::new() };
    match fields.peek("input") {
        Some(Value::String(_)) => reader.history.conversation.say("user", fields.require_text("input")?),
        Some(Value::Array(_)) | None => {
            fields.objects("input", MOST_ITEMS)?.into_iter().try_for_each(|item| reader.item(item))?
        }
        Some(_) => return Err(fields.invalid("input", "must be a string or a list of objects")),
    }
    Ok(reader.history)
}

struct Reader<'a> {
    history: History,
    store: &'a Store,
    tools: &'a mut Tools,
    offer: &'a Offer,
    referred: HashSet<(String, usize)>,
}

impl Reader<'_> {
    fn item(&mut self, mut item: Fields) -> Result<()> {
        let conversation = &mut self.history.conversation;
        let is_bare_id = item.peek("id").is_some() && item.peek("role").is_none();
        match item.text("type")?.as_deref().unwrap_or(if is_bare_id { "item_reference" } else { "message" }) {
            "message" => {
                let role = item.require_word("role", &["user", "assistant", "system", "developer"])?;
                conversation.say(
                    if role == "developer" { "system" } else { role },
                    content(&mut item, "content", Setting::Message(self.offer))?,
                );
            }
            "reasoning" => {
                let sealed = item.text("encrypted_content")?.and_then(|sealed| unseal(&sealed));
                let [content, summary]: [Option<Result<_>>; 2] = ["content", "summary"].map(|name| {
                    item.has_items(name).then(|| Ok(self::content(&mut item, name, Setting::Text)?.text))
                });
                conversation.think(&content.or(sealed.map(Ok)).or(summary).transpose()?.unwrap_or_default());
                item.pass(&["content", "summary"]);
            }
            "function_call" => conversation.call(
                item.require_text("call_id")?,
                flat_name(&mut item)?,
                item.require_text("arguments")?,
            ),
            "custom_tool_call" => {
                let arguments = json!({ INPUT: item.require_text("input")? }).to_string();
                conversation.call(item.require_text("call_id")?, flat_name(&mut item)?, arguments);
            }
            "function_call_output" | "custom_tool_call_output" => {
                conversation.result(
                    item.require_text("call_id")?,
                    content(&mut item, "output", Setting::Result(self.offer))?,
                );
                item.pass(&["name", "namespace"]);
            }
            "tool_search_call" if item.peek("call_id").is_some() => {
                let arguments = item.value("arguments").unwrap_or_else(|| json!({}));
                conversation.call(item.require_text("call_id")?, SEARCH.into(), arguments.to_string());
            }
            "tool_search_output" | "additional_tools" => {
                // Tools that come before anything else are where the template would put them.
                let is_listed = conversation.is_empty();
                self.history.tools.push((json!({ "tools": item.peek("tools") }).to_string(), is_listed));
                let loaded = self.tools.add(item.objects("tools", MOST_TOOLS)?, is_listed)?;
                match item.text("call_id")? {
                    Some(id) if loaded.is_empty() => conversation.result(id, "No tool was found.".to_owned()),
                    Some(id) => conversation.result(id, loaded),
                    None => conversation.say("system", loaded),
                }
                item.pass(&["role"]);
            }
            "item_reference" => {
                let id = item.require_text("id")?;
                let unknown = || item.invalid("id", "is no item of a response that this server has stored");
                let (response, index) = locate(&id).ok_or_else(unknown)?;
                let stored = self.store.get(&response).map_err(|error| error.about(&item.path("id")))?;
                let block = stored.output.get(index).ok_or_else(unknown)?;
                // A short request could otherwise stand for a text of any length.
                if !self.referred.insert((response, index)) {
                    return Err(item.invalid("id", "refers to an item for the second time"));
                }
                conversation.add(block);
            }
            other => return item.ignore(&format!("type={other}")),
        }
        item.pass(&["id", "status", "phase", "execution"]);
        item.finish()
    }
}

/// The parts in the field `name`.
fn content(item: &mut Fields, name: &str, setting: Setting) -> Result<Content> {
    if item.peek(name).is_none() {
        return Err(item.invalid(name, "is missing, and must be a string or a list of objects"));
    }
    let each = |mut part: Fields| {
        let text = match part.require_text("type")?.as_str() {
            "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text" => {
                part.require_text("text")?
            }
            "refusal" => part.require_text("refusal")?,
            kind @ "input_image" => return setting.image(part, kind, image),
            kind @ ("input_file" | "input_audio") => return setting.unseen(&part, kind),
            other => return part.ignore(&format!("type={other}")).map(|()| Content::default()),
        };
        part.pass(&["annotations", "logprobs", "parsed"]);
        part.finish().map(|()| text.into())
    };
    item.parts(name, "input_text")?.into_iter().map(each).collect()
}

fn image(part: &mut Fields) -> Result<Image> {
    part.refuse("file_id", "is not supported: this server keeps no files. Give 'image_url' as a data URL")?;
    let url = part.require_text("image_url")?;
    // The model sees every image in as much detail as it takes.
    if let Some(detail) =
        part.text("detail")?.filter(|it| !["auto", "high", "original"].contains(&it.as_str()))
    {
        part.ignore(&format!("detail={detail}"))?;
    }
    read_image(part, "image_url", &url, Image::from_data_url)
}
