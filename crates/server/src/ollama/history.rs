//! The `context` of `/api/generate`: a list of numbers that a client carries from one request to the next.
//!
//! Ours spell the conversation and are no tokens, so each turn goes through the chat template as in any chat.

use serde_json::Value;
use surefoot::{Image, Message};

use crate::error::Result;
use crate::fields::{Fields, check_count};

/// Starts a turn that had images, which are too large to be carried as numbers.
const UNSEEN: &str = "[There was an image here, which you can no longer see.]\n";

/// The system message, which may be empty, and the turns of the user and the assistant by turns.
pub struct History(String, Vec<String>);

impl History {
    /// From `context`, and `system`, which replaces an earlier one.
    pub fn read(fields: &mut Fields) -> Result<Self> {
        let shape = "the 'context' of an earlier reply of this server's";
        let numbers: Vec<u32> = fields.take("context", shape)?.unwrap_or_default();
        let (system, turns) = match numbers.is_empty() {
            true => Default::default(),
            false => parse(numbers).ok_or_else(|| fields.invalid("context", format!("must be {shape}")))?,
        };
        check_count("context", turns.len(), Message::MOST_ITEMS)?;
        if turns.iter().any(|turn| turn.starts_with(UNSEEN)) {
            fields.ignore("context.images")?;
        }
        Ok(Self(fields.text("system")?.filter(|text| !text.is_empty()).unwrap_or(system), turns))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty() && self.1.is_empty()
    }

    pub fn add(&mut self, turn: String) {
        self.1.push(turn);
    }

    /// Adds the user's turn, and gives the conversation that ends with it.
    pub fn ask(&mut self, prompt: String, images: Vec<Image>) -> Vec<Message> {
        let turn = [if images.is_empty() { "" } else { UNSEEN }, &prompt].concat();
        let mut messages = self.messages();
        messages.push(images.into_iter().fold(Message::user(prompt), Message::with_image));
        self.add(turn);
        messages
    }

    fn messages(&self) -> Vec<Message> {
        let system = (!self.0.is_empty()).then(|| Message::system(&self.0));
        let turns = ["user", "assistant"].into_iter().cycle().zip(&self.1);
        system.into_iter().chain(turns.map(|(role, text)| Message::new(role, text))).collect()
    }

    /// The code points of its JSON.
    pub fn numbers(&self) -> Value {
        serde_json::json!([self.0, self.1]).to_string().chars().map(u32::from).collect()
    }
}

fn parse(numbers: Vec<u32>) -> Option<(String, Vec<String>)> {
    let text: String = numbers.into_iter().map(char::from_u32).collect::<Option<_>>()?;
    serde_json::from_str(&text)
        .ok()
        .filter(|(_, turns): &(String, Vec<String>)| turns.len().is_multiple_of(2))
}
