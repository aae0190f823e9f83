//! Puts a conversation through the chat template, with its tools and its level of thinking.

use serde_json::{Map, Value};
use surefoot_core::{Error, ErrorKind, Result};
use surefoot_text::ChatOptions;
use surefoot_text::chat::{ChatFormat, ChatPrompt, Fault};

use super::message::Message;
use super::prompt::Prepared;
use super::refusal::{Refusal, invalid, unsupported};
use super::tools::ToolOptions;
use crate::scheduler::Partings;

/// The variables that every template is given anyway.
const OWN_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

/// A setting, and the variable of the templates that have levels of thinking.
const EFFORT: &str = "reasoning_effort";
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// The options that only a conversation can have.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct TemplateOptions {
    pub think: Option<bool>,
    pub effort: Option<String>,
    pub arguments: Map<String, Value>,
    pub tools: ToolOptions,
}

impl TemplateOptions {
    pub fn check(&self) -> Result<(), Fault> {
        if let Some(name) = OWN_VARIABLES.iter().find(|name| self.arguments.contains_key(**name)) {
            return invalid("chat_template_kwargs", format!("cannot set '{name}'"));
        }
        if self.effort.as_deref().is_some_and(|effort| !EFFORTS.contains(&effort)) {
            return invalid(EFFORT, format!("must be one of {}", EFFORTS.join(", ")));
        }
        self.tools.check()
    }

    /// For a prompt that is no conversation.
    pub fn require_none(&self) -> Result<()> {
        let (what, kind) = match self {
            Self { think: Some(_), .. } => ("cannot turn thinking on or off", "a switch"),
            _ if *self == Self::default() => return Ok(()),
            _ => ("cannot use tools, a reasoning effort or template arguments", "the work"),
        };
        let why = format!("that is {kind} of the chat template, and this prompt does not use it");
        Err(Error::new(ErrorKind::Usage, what, why, "Chat, or leave the setting out."))
    }

    /// What the effort makes of the template's switch.
    fn switch(&self, format: &ChatFormat) -> Result<Option<bool>, Fault> {
        let Some(effort) = &self.effort else { return Ok(self.think) };
        let (thinks, has_switch) = (effort != "none", format.template().has_thinking_switch());
        let argument = self.arguments.get("enable_thinking");
        if !thinks && argument.is_some_and(|switch| switch != false) {
            return invalid(EFFORT, "contradicts 'enable_thinking'");
        }
        if !thinks && self.think == Some(true) {
            return invalid(EFFORT, "contradicts 'think'");
        }
        if !thinks && !has_switch && format.can_think() {
            return unsupported(EFFORT, "cannot be none: the chat template has no such switch");
        }
        // Clients send an effort by default, so a switch that was set on purpose goes before it.
        Ok(self.think.or((has_switch && argument.is_none()).then_some(thinks)))
    }

    /// The prompt, with the tools whose calls are read out of the reply. If no call may be made, the model is not
    /// told of any tool.
    pub fn render(
        &self,
        messages: &[Message],
        format: &ChatFormat,
        context: usize,
        finds_partings: bool,
    ) -> Result<Prepared, Refusal> {
        self.check()?;
        let has_tools = self.tools.callable().next().is_some();
        if (has_tools || messages.iter().any(|it| it.uses_tools)) && format.call_style().is_none() {
            let why = "cannot be used: the model's chat template writes calls as neither Qwen 2.5's JSON nor Llama 3's";
            return Ok(unsupported("tools", why)?);
        }
        if has_tools && !cfg!(feature = "grammar") {
            return Ok(unsupported("tools", "cannot be used: this build lacks the grammar feature")?);
        }
        let mut variables = self.arguments.clone();
        if let Some(effort) = &self.effort {
            variables.entry(EFFORT).or_insert(effort.as_str().into());
        }
        let tools = has_tools.then(|| self.tools.definitions());
        let options = ChatOptions { think: self.switch(format)?, tools, variables, ..ChatOptions::default() };
        let turns = messages.iter().map(|it| it.turn.clone()).collect();
        let (ChatPrompt { tokens, thinking }, [conversation, turn]) = match finds_partings {
            true => format.prompt_with_partings(turns, &options, context)?,
            false => (format.prompt(turns, &options, context)?, [None; 2]),
        };
        let partings = Partings { conversation, turn };
        let callable = self.tools.callable_in(format);
        Ok(Prepared { tokens, thinking, callable, partings, ..Prepared::default() })
    }
}
