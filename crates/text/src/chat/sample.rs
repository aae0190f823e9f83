//! Short conversations that show what a template writes.

use serde_json::{Value, json};

use crate::dialect::{CallStyle, ThinkingMarks};
use crate::{ChatOptions, ChatTemplate};

const TOOL: &str = "probe";
const DESCRIPTION: &str = "Sounds the template.";
const THOUGHT: &str = "Weighs the question.";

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
        let [system, user] = ["system", "user"].map(|role| json!({ "role": role, "content": "Go on." }));
        let reply = json!({ "role": "assistant", "content": "Yes.", "reasoning_content": THOUGHT });
        // Mistral's templates insist on an id of nine characters.
        let call =
            json!({ "id": "call00000", "type": "function", "function": { "name": TOOL, "arguments": {} } });
        let result = json!({ "role": "tool", "tool_call_id": call["id"], "content": "Done." });
        let call = json!({ "role": "assistant", "content": "", "tool_calls": [call] });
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

    /// `None` also if the model is not shown its tools.
    pub fn call_style(&self) -> Option<CallStyle> {
        let is_written = |style: &CallStyle| {
            let open = if *style == CallStyle::Tagged { style.open() } else { "" };
            self.call.contains(&format!("{open}{}", style.written_head(TOOL)))
        };
        CallStyle::ALL.into_iter().find(is_written).filter(|_| self.call.contains(DESCRIPTION))
    }

    /// Whether a prompt ends with the opening mark.
    pub fn opens_thinking(&self, marks: ThinkingMarks) -> bool {
        self.prompt.trim_end().ends_with(marks.open)
    }
}
