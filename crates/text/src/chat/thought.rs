//! How a template wants to be given an assistant's earlier thinking.

use serde_json::{Map, Value, json};

use super::message::THINKING_KEYS;
use super::probe::{probe, simple_tool};
use crate::{ChatOptions, ChatTemplate};

#[derive(Clone, Copy)]
enum Place {
    Field(&'static str),
    /// The content is a list of blocks, of which the first is the thinking.
    Blocks,
}

/// Where the thinking goes in a message.
#[derive(Clone, Copy)]
pub(super) struct ThoughtForm {
    place: Place,
    /// Whether the template writes it in a conversation's last turn: one without a call, and one with.
    is_written: [bool; 2],
    /// The template refuses an assistant's turn without it, though it may be empty.
    pub is_required: bool,
}

impl ThoughtForm {
    fn at(place: Place) -> Self {
        Self { place, is_written: [false; 2], is_required: false }
    }

    /// The first of the known forms whose thinking comes out of the template.
    pub fn of(template: &ChatTemplate) -> Self {
        let (thought, decoy, user) = (probe(1), probe(2), json!({ "role": "user", "content": "Go on." }));
        let tool = simple_tool("Any.");
        let function = json!({ "name": tool["function"]["name"], "arguments": { "a": "b" } });
        let call = json!({ "id": "call00000", "type": "function", "function": function });
        let result = json!({ "role": "tool", "tool_call_id": call["id"], "name": function["name"], "content": "Done." });
        let is_written = |place, has_call: bool| {
            let mut fields = Map::from_iter([("role".to_owned(), json!("assistant"))]);
            Self::at(place).put(&mut fields, thought.clone(), if has_call { "" } else { "Yes." }.into());
            // A template that knows no blocks may print the list whole.
            if let Some(block) = fields["content"].get_mut(0) {
                block["decoy"] = json!(decoy);
            }
            fields.extend(has_call.then(|| ("tool_calls".to_owned(), json!([call]))));
            let messages = [user.clone(), fields.into(), result.clone()];
            let tools = has_call.then(|| vec![tool.clone()]);
            let options = ChatOptions { generation_prompt: has_call, tools, ..ChatOptions::default() };
            let text = template.render(&messages[..2 + usize::from(has_call)], &options).unwrap_or_default();
            text.contains(&thought) && !text.contains(&decoy)
        };
        let fields = THINKING_KEYS.into_iter().chain(["thought", "think"]).map(Place::Field);
        let literals = template.literals();
        let is_named = |place: &Place| match place {
            Place::Field(key) => literals.contains(key),
            Place::Blocks => literals.contains("\nthinking\n"),
        };
        let found = fields.chain([Place::Blocks]).filter(is_named).find_map(|place| {
            let [alone, with_call] = [false, true].map(|has_call| is_written(place, has_call));
            let unthinking = [user.clone(), json!({ "role": "assistant", "content": "Yes." })];
            let options = ChatOptions { generation_prompt: false, ..ChatOptions::default() };
            let is_required = alone && template.render(&unthinking, &options).is_err();
            (alone || with_call).then_some(Self {
                place,
                is_written: [alone, alone || with_call],
                is_required,
            })
        });
        // One of the template's variables may yet make it write the usual field.
        found.unwrap_or(Self::at(Place::Field(THINKING_KEYS[0])))
    }

    /// Whether the template writes the thinking of a conversation's last turn.
    pub fn is_written(self, has_call: bool) -> bool {
        self.is_written[usize::from(has_call)]
    }

    /// Gives a message its content and its thinking.
    pub fn put(self, fields: &mut Map<String, Value>, thought: String, content: String) {
        match self.place {
            Place::Field(key) => {
                fields.extend([("content".into(), content.into()), (key.into(), thought.into())])
            }
            Place::Blocks => {
                let text = (!content.is_empty()).then(|| json!({ "type": "text", "text": content }));
                let blocks = [json!({ "type": "thinking", "thinking": thought })].into_iter().chain(text);
                fields.insert("content".into(), blocks.collect());
            }
        }
    }
}
