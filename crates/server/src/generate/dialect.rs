//! How a model writes its thinking and its tool calls, as its own tokenizer and template show.

use serde_json::json;
use surefoot_engine::{Model, Thinking};
use surefoot_models::{ChatOptions, ChatTemplate};

use crate::error::{ApiError, Result};

pub const THINK_OPEN: &str = "<think>";
pub const THINK_CLOSE: &str = "</think>";
pub const CALL_OPEN: &str = "<tool_call>";

/// A way to write a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallStyle {
    /// Qwen's: any number of calls, each between tags, among other text.
    Tagged,
    /// Llama 3's: the whole reply is one JSON object, perhaps after this special token.
    Bare(Option<u32>),
}

impl CallStyle {
    /// All that comes before the arguments of a call of `name`.
    pub fn head(self, name: &str) -> String {
        match self {
            Self::Tagged => format!("{CALL_OPEN}\n{{\"name\": \"{name}\", \"arguments\": "),
            Self::Bare(_) => format!("{{\"name\": \"{name}\", \"parameters\": "),
        }
    }

    /// All that comes after them.
    pub fn tail(self) -> &'static str {
        match self {
            Self::Tagged => "}\n</tool_call>",
            Self::Bare(_) => "}",
        }
    }
}

pub struct Dialect {
    thinking: Option<Thinking>,
    call_style: Option<CallStyle>,
}

impl Dialect {
    pub fn of(model: &Model) -> surefoot_core::Result<Self> {
        let tokenizer = model.tokenizer()?;
        let [open, close] =
            [THINK_OPEN, THINK_CLOSE].map(|name| tokenizer.id(name).filter(|&id| !tokenizer.is_special(id)));
        let thinking = open.and(close).map(|close| Thinking { open, close });
        let shown = model.template().ok().and_then(sample_call).unwrap_or_default();
        let tag = tokenizer.id("<|python_tag|>").filter(|&id| tokenizer.is_special(id));
        let call_style = [CallStyle::Tagged, CallStyle::Bare(tag)]
            .into_iter()
            .find(|style| shown.contains(&style.head("probe")));
        Ok(Self { thinking, call_style })
    }

    pub fn call_style(&self) -> Result<CallStyle> {
        let why =
            "cannot be used: this model's chat template writes calls in neither Qwen's way nor Llama 3's";
        self.call_style.ok_or_else(|| ApiError::unsupported("tools", why))
    }

    /// What thinking may follow `prompt`. A template may have begun it, or have closed it to turn it off.
    pub fn thinking_after(&self, prompt: &str) -> Option<Thinking> {
        let (thinking, prompt) = (self.thinking?, prompt.trim_end());
        let open = thinking.open.filter(|_| !prompt.ends_with(THINK_OPEN));
        (!prompt.ends_with(THINK_CLOSE)).then_some(Thinking { open, ..thinking })
    }
}

/// A conversation with a call in it, if the template shows the model its tools.
fn sample_call(template: &ChatTemplate) -> Option<String> {
    let parameters = json!({ "type": "object", "properties": {} });
    let function =
        json!({ "name": "probe", "description": "Sounds the template.", "parameters": parameters });
    let call =
        json!({ "id": "call_0", "type": "function", "function": { "name": "probe", "arguments": {} } });
    let messages = [
        json!({ "role": "user", "content": "Go on." }),
        json!({ "role": "assistant", "content": "", "tool_calls": [call] }),
    ];
    let tools = Some(vec![json!({ "type": "function", "function": function })]);
    let options = ChatOptions { generation_prompt: false, tools, ..ChatOptions::default() };
    template.render(&messages, &options).ok().filter(|text| text.contains("Sounds the template."))
}
