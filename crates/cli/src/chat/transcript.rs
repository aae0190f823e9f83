//! A conversation, and the file that keeps one: `{"messages": [..]}`, as OpenAI's API and `finetune` take it.

use std::path::Path;

use serde_json::{Value, json};
use surefoot::tools::read_text;
use surefoot::{Error, ErrorKind, Image, Message, Result};

use crate::output_file::OutputFile;

/// Room for seven of the largest images, in base64.
const LARGEST_FILE: u64 = 500_000_000;

/// A message, with the JSON that is saved of it, so that a loaded one loses nothing.
#[derive(Clone)]
pub struct Turn {
    pub message: Message,
    json: Value,
}

impl Turn {
    pub fn new(role: &str, text: &str, images: &[Image]) -> Self {
        let urls = images.iter().filter_map(Image::data_url);
        let parts = urls.map(|url| json!({ "type": "image_url", "image_url": { "url": url } }));
        let content = match images {
            [] => json!(text),
            _ => parts.chain([json!({ "type": "text", "text": text })]).collect(),
        };
        let message = images.iter().cloned().fold(Message::new(role, text), Message::with_image);
        Self { message, json: json!({ "role": role, "content": content }) }
    }
}

#[derive(Clone, Default)]
pub struct Transcript {
    pub system: Option<Turn>,
    pub turns: Vec<Turn>,
}

impl Transcript {
    fn all(&self) -> impl Iterator<Item = &Turn> {
        self.system.iter().chain(&self.turns)
    }

    /// Its messages, and then `next`.
    pub fn with(&self, next: &Turn) -> Vec<Message> {
        self.all().chain([next]).map(|turn| turn.message.clone()).collect()
    }

    /// How often the user has spoken.
    pub fn rounds(&self) -> usize {
        self.turns.iter().filter(|turn| turn.message.role() == "user").count()
    }

    /// Drops all that comes before the user's second turn.
    pub fn drop_oldest(&mut self) {
        let mut users = self.turns.iter().enumerate().filter(|(_, turn)| turn.message.role() == "user");
        let end = users.nth(1).map_or(self.turns.len(), |(at, _)| at);
        self.turns.drain(..end);
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let mut file = OutputFile::create(path, &["json", "jsonl"])?;
        let messages = Vec::from_iter(self.all().map(|turn| &turn.json));
        file.append(format!("{}\n", json!({ "messages": messages })).as_bytes())?;
        file.commit()
    }

    /// The file may also be the list of messages alone.
    pub fn load(path: &Path) -> Result<Self> {
        let refusal = |why: String| {
            Error::new(
                ErrorKind::Input,
                format!("cannot load {}", path.display()),
                why,
                "Name a file that /save has written.",
            )
        };
        let text = read_text(path, LARGEST_FILE, ErrorKind::Input)?;
        let mut document: Value = serde_json::from_str(&text)
            .map_err(|error| refusal(format!("it is not one JSON document ({error})")))?;
        let list = document.get_mut("messages").map(Value::take).unwrap_or(document);
        let Value::Array(list) = list else { return Err(refusal("it has no list of messages".into())) };
        let turn = |(json, number): (Value, usize)| match Message::from_json(json.clone()) {
            Ok(message) => Ok(Turn { message, json }),
            Err(error) => Err(refusal(format!("message {number} is not valid: {}", error.problem().why()))),
        };
        let mut turns =
            list.into_iter().zip(1..).map(turn).collect::<Result<Vec<_>>>()?.into_iter().peekable();
        let system = turns.next_if(|turn| ["system", "developer"].contains(&turn.message.role()));
        Ok(Self { system, turns: turns.collect() })
    }
}
