//! `/tokenize`: the tokens of a text or a conversation, for any kind of model.
//!
//! llama.cpp's clients send `content`, vLLM's `prompt` or `messages`, and TEI's `inputs`. Each has its own defaults,
//! and gets its own shape of reply.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};
use surefoot::serving::{self, EncodeOptions, Encoded, Tokenizer};
use surefoot::{EmbedOptions, Message, Options, Task, Tool, given};

use super::options::input_type;
use super::{PLACES, texts};
use crate::app::App;
use crate::error::{ApiError, Result};
use crate::exchange::sampling::template_arguments;
use crate::exchange::tools::MOST_TOOLS;
use crate::fields::Fields;
use crate::http::response::{self, with_list};
use crate::models::{Lease, Offer};

/// Tokens that one reply spells out, each of which takes some hundred bytes.
const MOST_PIECES: usize = 250_000;

/// In bytes. Finding where a text's tokens lie takes some 250 bytes of memory for each of its own.
const LONGEST_WITH_OFFSETS: usize = 250_000;

enum Request {
    Content { text: String, with_pieces: bool, framing: Framing },
    Prompt { text: String, with_names: bool, framing: Framing },
    Messages { messages: Vec<Message>, with_names: bool, options: Box<Options> },
    Inputs { texts: Vec<String>, framing: Framing },
}

/// What is put around a text.
struct Framing {
    adds_special: bool,
    /// For the prefix that an encoder would give it.
    options: EmbedOptions,
}

pub async fn tokenize(State(app): State<Arc<App>>, mut fields: Fields) -> Result<Response> {
    let usual = if fields.peek("inputs").is_some() { Task::Embed } else { Task::Generate };
    let offer = app.models.requested_for_any_task(&mut fields, usual)?;
    let named = Arc::clone(&offer);
    let request = app.queue.prepare(move || Request::read(fields, &named)).await?;
    let places = app.queue.enter(PLACES)?;
    let lease = app.models.lease(offer).await?;
    let answer = move || {
        let _places = places;
        request.answer(&lease).map(response::json_text)
    };
    app.queue.prepare(answer).await
}

impl Request {
    fn read(mut fields: Fields, offer: &Offer) -> Result<Self> {
        let request = if let Some(inputs) = fields.value("inputs") {
            let adds_special = fields.flag("add_special_tokens")?.unwrap_or(true);
            Self::Inputs {
                texts: short_texts(inputs)?,
                framing: Framing::read(&mut fields, offer, adds_special)?,
            }
        } else if let Some(text) = fields.text("content")? {
            fields.only("parse_special", json!(true))?;
            let (with_pieces, adds_special) = (fields.flag("with_pieces")?, fields.flag("add_special")?);
            let framing = Framing::read(&mut fields, offer, adds_special.unwrap_or(false))?;
            Self::Content { text, with_pieces: with_pieces.unwrap_or(false), framing }
        } else {
            Self::read_as_vllm(&mut fields, offer)?
        };
        fields.finish().map(|()| request)
    }

    fn read_as_vllm(fields: &mut Fields, offer: &Offer) -> Result<Self> {
        let with_names = fields.flag("return_token_strs")?.unwrap_or(false);
        if let Some(text) = fields.text("prompt")? {
            let adds_special = fields.flag("add_special_tokens")?.unwrap_or(true);
            return Ok(Self::Prompt {
                text,
                with_names,
                framing: Framing::read(fields, offer, adds_special)?,
            });
        }
        let messages = fields.list("messages", Message::MOST_ITEMS, Message::read)?;
        if messages.is_empty() {
            return Err(fields.invalid("prompt", "is missing. Give it, or 'content', 'inputs' or 'messages'"));
        }
        if offer.task != Task::Generate {
            return Err(fields.invalid("messages", "needs a model that generates"));
        }
        fields.only("add_generation_prompt", json!(true))?;
        fields.only("continue_final_message", json!(false))?;
        fields.only("add_special_tokens", json!(false))?;
        let options = offer.options().tools(fields.list("tools", MOST_TOOLS, Tool::read)?);
        let options = template_arguments(fields, options)?;
        fields.refuse("chat_template", "is not supported: the server's own is used")?;
        Ok(Self::Messages { messages, with_names, options: options.into() })
    }

    /// The text of the reply.
    fn answer(self, lease: &Lease) -> Result<String> {
        let tokenizer = serving::tokenizer(lease.model(), lease.offer().adapter)?;
        let head = |count: usize| json!({ "model": lease.name(), "count": count, "max_model_len": lease.model().context() });
        let (ids, with_names) = match self {
            Self::Inputs { texts, framing } => return with_offsets(&texts, &framing, lease, tokenizer),
            Self::Content { text, with_pieces: true, framing } => {
                let ids = framing.encode(&text, false, lease, tokenizer)?.ids;
                check_pieces("with_pieces", ids.len())?;
                let pieces: Vec<_> = ids.iter().map(|&id| piece(id, tokenizer).to_string()).collect();
                return Ok(with_list(&head(ids.len()), "tokens", &pieces));
            }
            Self::Content { text, framing, .. } => {
                (framing.encode(&text, false, lease, tokenizer)?.ids, false)
            }
            Self::Prompt { text, with_names, framing } => {
                (framing.encode(&text, false, lease, tokenizer)?.ids, with_names)
            }
            Self::Messages { messages, with_names, options } => (
                lease.generator()?.tokenize_with(&*lease.offer().instructed(&messages), &options)?,
                with_names,
            ),
        };
        let mut document = head(ids.len());
        if with_names {
            check_pieces("return_token_strs", ids.len())?;
            document["token_strs"] = ids.iter().map(|&id| tokenizer.name(id)).collect();
        }
        // Millions of ids would take gigabytes as a tree of values.
        let ids = serde_json::to_string(&ids).unwrap_or_default();
        Ok(with_list(&document, "tokens", &[ids.trim_matches(['[', ']']).into()]))
    }
}

fn short_texts(inputs: Value) -> Result<Vec<String>> {
    let texts = texts("inputs", inputs)?;
    match texts.iter().map(String::len).find(|&bytes| bytes > LONGEST_WITH_OFFSETS) {
        None => Ok(texts),
        Some(bytes) => {
            let why = format!("has a text of {bytes} bytes, and the limit is {LONGEST_WITH_OFFSETS}");
            Err(ApiError::invalid("inputs", format!("{why}. Send it as 'prompt' to count its tokens")))
        }
    }
}

fn check_pieces(name: &str, count: usize) -> Result<()> {
    if count <= MOST_PIECES {
        return Ok(());
    }
    Err(ApiError::invalid(
        name,
        format!("asks for the text of over {MOST_PIECES} tokens, which is the limit"),
    ))
}

/// A token with its text, or with its bytes if they are only part of a character.
fn piece(id: u32, tokenizer: &Tokenizer) -> Value {
    let name = tokenizer.name(id).filter(|_| tokenizer.is_special(id));
    match name.map_or_else(|| String::from_utf8(tokenizer.bytes(id)), Ok) {
        Ok(text) => json!({ "id": id, "piece": text }),
        Err(error) => json!({ "id": id, "piece": error.into_bytes() }),
    }
}

/// For each text, its tokens with the bytes that they cover. Those that were put around it cover none.
fn with_offsets(texts: &[String], framing: &Framing, lease: &Lease, tokenizer: &Tokenizer) -> Result<String> {
    let (mut lists, mut count) = (vec![], 0);
    for text in texts {
        let Encoded { ids, offsets, .. } = framing.encode(text, true, lease, tokenizer)?;
        count += ids.len();
        check_pieces("inputs", count)?;
        let tokens = ids.into_iter().zip(offsets).map(|(id, range)| {
            let special = tokenizer.is_special(id);
            let range = Some(range).filter(|range| range.end > 0);
            let covered = range.clone().and_then(|range| text.get(range)).map(String::from);
            let (start, stop) = range.map(|range| (range.start, range.end)).unzip();
            let text = covered.or_else(|| tokenizer.name(id));
            json!({ "id": id, "text": text, "special": special, "start": start, "stop": stop }).to_string()
        });
        lists.push(format!("[{}]", tokens.collect::<Vec<_>>().join(",")));
    }
    Ok(format!("[{}]", lists.join(",")))
}

impl Framing {
    fn read(fields: &mut Fields, offer: &Offer, adds_special: bool) -> Result<Self> {
        if offer.task == Task::Generate {
            return Ok(Self { adds_special, options: EmbedOptions::new() });
        }
        let (name, kind) = (fields.text("prompt_name")?, input_type(fields)?);
        // The model's default prompt is part of what is put around a text.
        let none = (!adds_special && kind.is_none()).then_some("");
        Ok(Self {
            adds_special,
            options: given!(EmbedOptions::new(), prompt: none, prompt_name: name, input_type: kind),
        })
    }

    /// The offsets, if they are wanted, are within `text` itself.
    fn encode(&self, text: &str, offsets: bool, lease: &Lease, tokenizer: &Tokenizer) -> Result<Encoded> {
        let prefix = serving::prefix(lease.model(), &self.options)?;
        let (whole, options) = ([prefix, text].concat(), EncodeOptions { limit: None, offsets });
        let mut encoded = match self.adds_special {
            false => tokenizer.encode_part(&whole, options)?,
            // A prompt that starts with its own BOS gets no second one.
            true if !offsets && lease.offer().task == Task::Generate => {
                Encoded { ids: tokenizer.encode(&whole, true)?, ..Encoded::default() }
            }
            true => tokenizer.encode_input(&whole, None, options)?,
        };
        let in_text = |at: usize| at.saturating_sub(prefix.len());
        encoded.offsets.iter_mut().for_each(|range| *range = in_text(range.start)..in_text(range.end));
        Ok(encoded)
    }
}
