//! Short conversations that show what a template writes.

use serde_json::{Value, json};

use crate::dialect::{
    Arguments, CallStyle, Channels, Dialect, Found, Frame, Framing, Place, ThinkingMarks, Wrapper,
};
use crate::{ChatOptions, ChatTemplate, Tokenizer};

const TOOL: &str = "probe";
const DESCRIPTION: &str = "Sounds the template.";
const REQUEST: &str = "Go on.";
const ANSWER: &str = "Yes.";
const VALUE: &str = "Fathoms";
const THOUGHT: &str = "Weighs the question.";

/// The sample call is looked for within so many characters.
const LONGEST_TURN: usize = 1_000;

pub(super) fn tool(name: &str) -> Value {
    let parameters = json!({ "type": "object", "properties": {} });
    json!({ "type": "function", "function": { "name": name, "description": DESCRIPTION, "parameters": parameters } })
}

/// What a template makes of each. One that it refuses is empty.
pub(super) struct Samples {
    prompt: String,
    after_system: String,
    reply: String,
    call: String,
    after_call: String,
}

impl Samples {
    pub fn of(template: &ChatTemplate) -> Self {
        let render = |messages: &[&Value], generation_prompt, has_tools: bool| {
            let tools = has_tools.then(|| vec![tool(TOOL)]);
            let options = ChatOptions { generation_prompt, tools, ..ChatOptions::default() };
            template.render(messages, &options).unwrap_or_default()
        };
        let [system, user] = ["system", "user"].map(|role| json!({ "role": role, "content": REQUEST }));
        let reply = json!({ "role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT });
        // Mistral's templates insist on an id of nine characters.
        let call = json!({ "id": "call00000", "type": "function", "function": { "name": TOOL, "arguments": { "a": VALUE } } });
        let result = json!({ "role": "tool", "tool_call_id": call["id"], "content": "Done." });
        let call =
            json!({ "role": "assistant", "content": "", "reasoning_content": THOUGHT, "tool_calls": [call] });
        Self {
            prompt: render(&[&user], true, false),
            after_system: render(&[&system, &user], true, false),
            reply: render(&[&user, &reply], false, false),
            call: render(&[&user, &call], false, true),
            after_call: render(&[&user, &call, &result], true, true),
        }
    }

    pub fn joined(&self) -> String {
        [&self.prompt, &self.after_system, &self.reply, &self.call, &self.after_call]
            .map(String::as_str)
            .join("\n")
    }

    /// What the samples show; and where they show nothing, the template's `literals` and the tokenizer.
    pub fn dialect(&self, literals: &str, tokenizer: &Tokenizer) -> Dialect {
        let is_written = |channels: &&Channels| {
            self.reply.contains(&[channels.start, &channels.answer_header(), ANSWER].concat())
        };
        let channels = Channels::ALL.iter().find(is_written);
        let (joined, all) = (self.joined(), || ThinkingMarks::ALL.into_iter());
        let marks_in = |text: &str| all().find(|marks| text.contains(marks.close));
        let are_tokens =
            |marks: &ThinkingMarks| tokenizer.id(marks.open).and(tokenizer.id(marks.close)).is_some();
        let thinking = channels.map(Channels::thinking_marks).or(marks_in(&joined)).or(marks_in(literals));
        let wrapper_in =
            |text: &str| Wrapper::ALL.iter().find(|it| text.contains(it.open) && text.contains(it.close));
        let wrapped = wrapper_in(&self.reply).or(wrapper_in(literals)).map(Framing::Wrapped);
        let is_asked = |style: &&CallStyle| {
            style.asked_by.is_some_and(|words| self.call.contains(words)) && !self.call.contains(VALUE)
        };
        let calls = self.written_style().or_else(|| CallStyle::ALL.iter().copied().find(is_asked));
        Dialect {
            thinking: thinking.or_else(|| ThinkingMarks::COMMON.into_iter().find(are_tokens)),
            framing: channels.map(Framing::Channels).or(wrapped).unwrap_or_default(),
            // A way of calling is of no use if the model is not shown its tools.
            calls: calls.filter(|it| {
                self.call.contains(DESCRIPTION) && (it.place != Place::Message || channels.is_some())
            }),
        }
    }

    /// The style in which the sample call is written.
    fn written_style(&self) -> Option<&'static CallStyle> {
        let (_, turn) = self.call.rsplit_once(REQUEST)?;
        let names = [TOOL.to_owned()];
        let is_written = |style: &&CallStyle| {
            let mut start = Frame::new(style.open).then(style.head).then(match style.arguments {
                Arguments::Json => "{",
                Arguments::Raw { key, .. } | Arguments::Literals { key, .. } => key,
            });
            // Another spelling could be a part of another style's call, but not of another's header.
            if style.place != Place::Message {
                start.spellings.truncate(1);
            }
            let end = Frame::new(style.tail).then(style.close);
            let after = |frame: &Frame, from: usize| {
                let whole = |(at, _)| match frame.follow(&turn[from + at..], &names) {
                    Found::Whole { len, .. } => Some(from + at + len),
                    _ => None,
                };
                turn[from..].char_indices().take(LONGEST_TURN).find_map(whole)
            };
            after(&start, 0).and_then(|at| after(&end, at)).is_some()
        };
        CallStyle::ALL.iter().copied().find(is_written)
    }

    /// The header of an answer, with the start of its message if a prompt lacks that.
    pub fn answer_opening(&self, channels: &Channels) -> String {
        let start = if self.prompt.ends_with(channels.start) { "" } else { channels.start };
        [start, &channels.answer_header()].concat()
    }

    /// Whether a prompt ends with the opening mark.
    pub fn opens_thinking(&self, marks: ThinkingMarks) -> bool {
        self.prompt.trim_end().ends_with(marks.open)
    }
}
