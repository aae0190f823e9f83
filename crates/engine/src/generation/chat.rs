//! Puts a conversation through the chat template, with its tools and its level of thinking.

use serde_json::{Map, Value};
use surefoot_core::{Error, ErrorKind, Result, setting};
use surefoot_text::ChatOptions;
use surefoot_text::chat::{ChatFormat, EFFORTS, Fault, USUAL_SWITCH};

use super::message::Message;
use super::options::Options;
use super::prompt::Prepared;
use super::refusal::{Refusal, invalid, unsupported};
use super::tools::ToolOptions;
use crate::model::Model;
use crate::scheduler::Partings;

/// The variables that every template is given anyway.
const OWN_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

const EFFORT: &str = "reasoning_effort";
pub(super) const CONTINUE: &str = "continue_reply";

/// What a model can do in a conversation, as its chat template and its tokenizer show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChatAbilities {
    /// It can think before it answers.
    pub thinks: bool,
    /// The [reasoning effort](Options::reasoning_effort) `none` is accepted: it never thinks, or can be told not to.
    pub can_skip_thinking: bool,
    /// Its template has tools. Any other model is told of them in its system message.
    pub has_tools: bool,
}

impl ChatAbilities {
    #[doc(hidden)]
    pub fn of(format: &ChatFormat) -> Self {
        let controls = format.thinking_controls();
        let has_switch = controls.switch().is_some();
        let thinks = format.can_think() || has_switch || controls.has_levels();
        Self { thinks, can_skip_thinking: has_switch || !thinks, has_tools: format.call_style().is_some() }
    }
}

impl Model {
    /// What it can do in a conversation, with the adapter of `options`.
    pub fn chat_abilities(&self, options: &Options) -> Result<ChatAbilities> {
        Ok(ChatAbilities::of(self.language(options.adapter)?.chat()?))
    }
}

/// The options that only a conversation can have.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct TemplateOptions {
    pub think: Option<bool>,
    pub effort: Option<String>,
    pub arguments: Map<String, Value>,
    pub continues: bool,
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
            Self { continues: true, .. } => ("cannot continue a reply", "the work"),
            _ if *self == Self::default() => return Ok(()),
            _ => ("cannot use tools, a reasoning effort or template arguments", "the work"),
        };
        let why = format!("that is {kind} of the chat template, and this prompt does not use it");
        Err(Error::new(ErrorKind::Usage, what, why, "Chat, or leave the setting out."))
    }

    /// The template's arguments, with its switch and its level of thinking.
    fn variables(&self, format: &ChatFormat) -> Result<Map<String, Value>, Refusal> {
        let mut variables = self.arguments.clone();
        if self.think.is_none() && self.effort.is_none() {
            return Ok(variables);
        }
        let (controls, effort) = (format.thinking_controls(), self.effort.as_deref());
        // A template that has levels and no switch always thinks.
        if controls.switch().is_none() && self.think.is_some_and(|is_on| !is_on || !controls.has_levels()) {
            let (what, why) = ("cannot turn thinking on or off", "the chat template has no such switch");
            return Err(
                Error::new(ErrorKind::Usage, what, why, format!("Leave out {}.", setting("think"))).into()
            );
        }
        let switches = controls.switch().into_iter().chain([(USUAL_SWITCH, &Value::Bool(false))]);
        let argument =
            switches.filter_map(|(name, off)| Some((name, self.arguments.get(name)? != off))).next();
        if effort == Some("none") {
            if let Some((name, true)) =
                self.think.map(|is_on| ("think", is_on)).filter(|it| it.1).or(argument)
            {
                return Ok(invalid(EFFORT, format!("contradicts '{name}'"))?);
            }
            if !ChatAbilities::of(format).can_skip_thinking {
                return Ok(unsupported(EFFORT, "cannot be none: the chat template has no such switch")?);
            }
        }
        // Clients send an effort by default, so a switch that was set on purpose goes before it.
        let is_on = self.think.or(argument.map(|(_, is_on)| is_on)).or(effort.map(|effort| effort != "none"));
        controls.set(is_on, effort, &mut variables);
        Ok(variables)
    }

    /// The messages, and whether the reply goes on with the last. An empty one is like none.
    fn to_continue<'a>(&self, messages: &'a [Message]) -> Result<(&'a [Message], bool), Fault> {
        match messages.split_last() {
            _ if !self.continues => Ok((messages, false)),
            Some((last, before)) if last.role() == "assistant" && last.turn.is_empty() => Ok((before, false)),
            Some((last, _)) if last.role() == "assistant" && last.turn.calls.is_empty() => {
                Ok((messages, true))
            }
            _ => invalid(CONTINUE, "needs a last message that is the assistant's and has no tool calls"),
        }
    }

    /// The prompt, with the tools whose calls are read out of the reply. If no call may be made, the model is not
    /// told of any tool.
    pub fn render(
        &self,
        #[cfg_attr(not(all(feature = "images", not(target_family = "wasm"))), expect(unused_variables))]
        model: &Model,
        messages: &[Message],
        format: &ChatFormat,
        context: usize,
        finds_partings: bool,
    ) -> Result<Prepared, Refusal> {
        let has_tools = self.tools.callable().next().is_some();
        if has_tools && !cfg!(feature = "grammar") {
            return Ok(unsupported("tools", "cannot be used: this build lacks the grammar feature")?);
        }
        let (messages, continues) = self.to_continue(messages)?;
        let tools = Some(self.tools.definitions()).filter(|tools| has_tools && !tools.is_empty());
        let options = ChatOptions { continues, variables: self.variables(format)?, ..format.offering(tools) };
        let turns = messages.iter().map(|it| it.turn.clone()).collect();
        #[cfg(all(feature = "images", not(target_family = "wasm")))]
        let turns = {
            let mut turns: Vec<_> = turns;
            format.spell_images(&mut turns, context, |image| {
                model.image_text(image).map(|it| (it.mark, it.expansion))
            })?;
            turns
        };
        let (prompt, [conversation, turn]) = match finds_partings {
            true => format.prompt_with_partings(turns, &options, context)?,
            false => (format.prompt(turns, &options, context)?, [None; 2]),
        };
        let partings = Partings { conversation, turn };
        let callable = self.tools.callable_in(format);
        let describes_tools = options.describes_tools && has_tools;
        Ok(Prepared {
            tokens: prompt.tokens,
            #[cfg(all(feature = "images", not(target_family = "wasm")))]
            images: prompt.images,
            continues,
            thinking: prompt.thinking,
            callable,
            describes_tools,
            partings,
            ..Prepared::default()
        })
    }
}
