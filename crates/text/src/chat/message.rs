//! One turn of a conversation, and how it is read from OpenAI's form, for the server and for training alike.

use std::ops::Range;

use serde_json::{Map, Value, json};
use surefoot_files::message::quoted;
#[cfg(all(feature = "images", not(target_family = "wasm")))]
use surefoot_images::Image;

use crate::dialect::{BLANKS, ThinkingMarks};

/// Of messages in a request, and of parts or calls in a message.
pub const MOST_ITEMS: usize = 4_096;

/// Where clients and data sets put an assistant's thinking.
pub(super) const THINKING_KEYS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];

/// Holds arguments that are no JSON object, as those of a call that was cut off, since templates need one.
const UNREAD_ARGUMENTS: &str = "raw_arguments";

/// One turn of a conversation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    /// As a rule `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What was said.
    pub content: String,
    /// The tools that the assistant called.
    pub calls: Vec<Call>,
    /// Fields that only a template could know the use of, such as `name`.
    pub other: Map<String, Value>,
    pub(super) thought: Option<Thought>,
    pub(super) is_context_only: bool,
    /// Its place in the conversation as that was given, from 1.
    pub(super) number: usize,
    /// The parts of the content that no client wrote, in which the names of marks are marks.
    pub(super) own: Vec<Range<usize>>,
    /// The content is not given to the template, and is inserted before this in the first call.
    pub(super) call_lead: Option<String>,
    /// In their order.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub(super) images: Vec<Placed>,
}

/// An image in a message.
#[cfg(all(feature = "images", not(target_family = "wasm")))]
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Placed {
    /// The bytes of content before it, as the message was given.
    pub at: usize,
    pub image: Image,
    /// Is known once the model is.
    pub spelling: Option<std::sync::Arc<Spelling>>,
}

/// What a template writes for an image, and what takes the place of that.
#[cfg(all(feature = "images", not(target_family = "wasm")))]
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Spelling {
    pub mark: String,
    pub expansion: String,
}

/// An assistant's thinking, with the layout that it has between and after its marks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Thought {
    pub text: String,
    pub gap: String,
    /// It has no closing mark.
    pub is_open: bool,
}

/// A call of a tool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    pub(super) id: Option<Value>,
    pub(super) name: String,
    /// JSON text. It is parsed only when the conversation is known not to be far too long.
    pub(super) arguments: String,
}

/// What is wrong with a message.
#[derive(Debug)]
pub struct Fault {
    /// The field, such as `content[0].type`. Empty for the message itself.
    pub field: String,
    /// Continues a sentence that starts with the field.
    pub why: String,
    /// It is well formed, and asks for what Surefoot cannot do.
    pub is_unsupported: bool,
}

fn invalid<T>(field: &str, why: impl Into<String>) -> Result<T, Fault> {
    Err(Fault { field: field.into(), why: why.into(), is_unsupported: false })
}

fn unsupported<T>(field: &str, why: impl Into<String>) -> Result<T, Fault> {
    Err(Fault { field: field.into(), why: why.into(), is_unsupported: true })
}

impl Fault {
    /// The same, as seen from what holds the object as `name`.
    pub fn within(self, name: &str) -> Self {
        let dot = if self.field.is_empty() { "" } else { "." };
        Self { field: format!("{name}{dot}{}", self.field), ..self }
    }
}

/// A null counts as left out.
fn object(value: Value) -> Result<Map<String, Value>, Fault> {
    let Value::Object(mut fields) = value else { return invalid("", "must be an object") };
    fields.retain(|_, value| !value.is_null());
    Ok(fields)
}

fn string(fields: &mut Map<String, Value>, name: &str) -> Result<String, Fault> {
    match fields.shift_remove(name) {
        Some(Value::String(text)) => Ok(text),
        _ => invalid(name, "must be a string"),
    }
}

fn each<T>(
    name: &str,
    items: Vec<Value>,
    mut read: impl FnMut(Value) -> Result<T, Fault>,
) -> Result<Vec<T>, Fault> {
    if items.len() > MOST_ITEMS {
        return invalid(name, format!("has {} items, and the limit is {MOST_ITEMS}", items.len()));
    }
    let item = |(index, item)| read(item).map_err(|fault| fault.within(&format!("{name}[{index}]")));
    items.into_iter().enumerate().map(item).collect()
}

/// The image in a part of the type `image_url`.
#[cfg(all(feature = "images", not(target_family = "wasm")))]
fn image_at_url(mut part: Map<String, Value>) -> Result<Image, Fault> {
    let read = |url: &str| {
        Image::from_data_url(url).or_else(|error| {
            let (why, fix) = (error.problem().why(), error.problem().fix().trim_end_matches('.'));
            invalid("", format!("cannot be read as an image: {why}. {fix}"))
        })
    };
    let within = |mut fields: Map<String, Value>| {
        // The model sees every image in as much detail as it takes.
        if fields
            .get("detail")
            .is_some_and(|detail| !["auto", "high", "original"].iter().any(|it| detail == it))
        {
            return unsupported(
                "detail",
                "is supported only as auto, high or original. For less, scale the image down",
            );
        }
        read(&string(&mut fields, "url")?).map_err(|fault| fault.within("url"))
    };
    match part.shift_remove("image_url").unwrap_or_default() {
        Value::String(url) => read(&url),
        other => object(other).and_then(within),
    }
    .map_err(|fault| fault.within("image_url"))
}

type OtherPart<'a> = dyn FnMut(&str, Map<String, Value>, usize) -> Result<(), Fault> + 'a;

/// Texts that follow each other are joined with a line feed.
fn joined(parts: Vec<Value>, other: &mut OtherPart) -> Result<String, Fault> {
    let (mut content, mut follows_text) = (String::new(), false);
    each("content", parts, |part| {
        let mut fields = object(part)?;
        let kind = string(&mut fields, "type")?;
        let is_text = kind == "text" || kind == "refusal";
        let gap = if std::mem::replace(&mut follows_text, is_text) { "\n" } else { "" };
        match is_text {
            true => string(&mut fields, &kind).map(|text| content.extend([gap, &text])),
            false => other(&kind, fields, content.len()),
        }
    })?;
    Ok(content)
}

impl Thought {
    /// Thinking that came apart from its marks, laid out as models write it; `None` if there is none.
    fn of(text: &str) -> Option<Self> {
        (!text.is_empty()).then(|| Self { text: format!("\n{text}\n"), gap: "\n\n".into(), is_open: false })
    }
}

impl Call {
    /// A call with these `arguments`, a string of JSON. A blank one stands for an empty object.
    pub fn new(id: &str, name: &str, arguments: &str) -> Self {
        let arguments = if arguments.trim().is_empty() { "{}" } else { arguments };
        Self { id: Some(id.into()), name: name.to_owned(), arguments: arguments.to_owned() }
    }

    /// OpenAI has the name and a string of arguments under `function`. Data sets also have them bare, or an object.
    fn from_json(value: Value) -> Result<Self, Fault> {
        let mut fields = object(value)?;
        if fields.get("type").is_some_and(|kind| kind != "function") {
            return unsupported("type", "is supported only as \"function\"");
        }
        let id = fields.shift_remove("id");
        let read = |mut function: Map<String, Value>| {
            let name = string(&mut function, "name")?;
            let arguments = match function.shift_remove("arguments").or(function.shift_remove("parameters")) {
                Some(Value::String(text)) if !text.trim().is_empty() => text,
                Some(object @ Value::Object(_)) => object.to_string(),
                Some(Value::String(_)) | None => "{}".to_owned(),
                Some(_) => return invalid("arguments", "must be a string of JSON"),
            };
            Ok(Self { id, name, arguments })
        };
        match fields.shift_remove("function") {
            Some(function) => object(function).and_then(read).map_err(|fault| fault.within("function")),
            None => read(fields),
        }
    }

    /// The arguments, if they are a JSON object.
    pub fn arguments(&self) -> Option<Map<String, Value>> {
        serde_json::from_str(&self.arguments).ok()
    }

    /// An object, whatever the arguments are.
    pub(super) fn shown_arguments(&self) -> Map<String, Value> {
        self.arguments().unwrap_or_else(|| Map::from_iter([(UNREAD_ARGUMENTS.into(), json!(self.arguments))]))
    }

    /// As templates want it.
    pub(super) fn to_json(&self) -> Value {
        let arguments = Value::from(self.shown_arguments());
        let function = Value::from_iter([("name", self.name.as_str().into()), ("arguments", arguments)]);
        let id = self.id.clone().map(|id| ("id", id));
        id.into_iter().chain([("type", "function".into()), ("function", function)]).collect()
    }
}

impl Message {
    /// A turn by `role`.
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }

    /// Reads a message of OpenAI's form that has only text.
    pub fn from_json(value: Value) -> Result<Self, Fault> {
        Self::read(value, &mut |kind, _, _| {
            unsupported("type", format!("is {}, and only text is supported", quoted(kind)))
        })
    }

    /// Reads one that may have images in data URLs too. Each part of the type `image` stands for the next of `given`.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub fn from_json_with(value: Value, given: Vec<Image>) -> Result<Self, Fault> {
        let (mut given, mut images) = (given.into_iter(), vec![]);
        let message = Self::read(value, &mut |kind, part, at| {
            let image = match (kind, (kind == "image").then(|| given.next()).flatten()) {
                ("image_url", _) => image_at_url(part)?,
                (_, Some(image)) => image,
                _ => {
                    return unsupported(
                        "type",
                        format!("is {}, and only text and image_url are supported", quoted(kind)),
                    );
                }
            };
            images.push(Placed { at, image, spelling: None });
            Ok(())
        })?;
        Ok(Self { images, ..message })
    }

    /// `other` is given each part that is no text: its type, its other fields, and the bytes of content before it.
    fn read(value: Value, other: &mut OtherPart) -> Result<Self, Fault> {
        let mut fields = object(value)?;
        let role = match fields.shift_remove("role").as_ref().and_then(Value::as_str) {
            Some("developer") => "system".to_owned(),
            Some(role @ ("system" | "user" | "assistant" | "tool")) => role.to_owned(),
            _ => return invalid("role", "must be system, developer, user, assistant or tool"),
        };
        let mut content = match fields.shift_remove("content") {
            Some(Value::String(text)) => text,
            Some(Value::Array(parts)) => joined(parts, other)?,
            None if role == "assistant" => String::new(),
            _ => return invalid("content", "must be a string or a list of parts"),
        };
        if fields.contains_key("refusal") {
            let refusal = string(&mut fields, "refusal")?;
            content.extend([if content.is_empty() || refusal.is_empty() { "" } else { "\n" }, &refusal]);
        }
        let is_given = |name: &&str| fields.get(*name).is_some_and(|value| *value != json!([]));
        if let Some(name) = ["audio", "images", "function_call"].into_iter().find(is_given) {
            return unsupported(name, "is not supported");
        }
        let calls = match fields.shift_remove("tool_calls") {
            Some(Value::Array(calls)) => each("tool_calls", calls, Call::from_json)?,
            None => vec![],
            Some(_) => return invalid("tool_calls", "must be a list of objects"),
        };
        let thought = THINKING_KEYS.iter().find_map(|&key| Thought::of(fields.get(key)?.as_str()?));
        if thought.is_some() {
            fields.retain(|key, _| !THINKING_KEYS.contains(&key.as_str()));
        }
        Ok(Self { role, content, calls, other: fields, thought, ..Self::default() })
    }

    /// The same, with `text` as the assistant's thinking unless that is empty.
    pub fn with_reasoning(self, text: &str) -> Self {
        Self { thought: Thought::of(text), ..self }
    }

    /// The same, with `image` after the first `at` bytes of its content, and after any images that are there.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub fn with_image_at(mut self, at: usize, image: Image) -> Self {
        self.images
            .insert(self.images.partition_point(|it| it.at <= at), Placed { at, image, spelling: None });
        self
    }

    /// Its images, in order.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub fn images(&self) -> impl ExactSizeIterator<Item = &Image> {
        self.images.iter().map(|it| &it.image)
    }

    pub(super) fn has_images(&self) -> bool {
        #[cfg(all(feature = "images", not(target_family = "wasm")))]
        return !self.images.is_empty();
        #[cfg(not(all(feature = "images", not(target_family = "wasm"))))]
        false
    }

    /// The same, as a turn that training reads and does not learn.
    pub fn context_only(self) -> Self {
        Self { is_context_only: true, ..self }
    }

    /// Whether training learns it.
    pub fn is_learnt(&self) -> bool {
        self.role == "assistant" && !self.is_context_only
    }

    /// The names of its [`other`](Self::other) fields, less those that hold its thinking.
    pub fn other_keys(&self) -> impl Iterator<Item = &str> {
        self.other.keys().map(String::as_str).filter(|key| !THINKING_KEYS.contains(key))
    }

    pub(super) fn is_blank(&self) -> bool {
        self.content.trim().is_empty()
    }

    /// Whether it has nothing at all for a reply to go on with.
    pub fn is_empty(&self) -> bool {
        self.content.is_empty() && self.calls.is_empty() && self.thought.is_none() && !self.has_images()
    }

    pub(super) fn ends_in_thinking(&self) -> bool {
        self.content.is_empty() && self.thought.as_ref().is_some_and(|thought| thought.is_open)
    }

    /// Adds text that is no client's.
    pub(super) fn push_own(&mut self, text: &str) {
        self.own.push(self.content.len()..self.content.len() + text.len());
        self.content += text;
    }

    /// The content in parts, each with whether it is [`own`](Self::own).
    pub(super) fn pieces(&self) -> impl Iterator<Item = (&str, bool)> {
        let cuts = || self.own.iter().flat_map(|range| [range.start, range.end]);
        let ranges = [0].into_iter().chain(cuts()).zip(cuts().chain([self.content.len()]));
        ranges
            .map(|(start, end)| self.content.get(start..end).unwrap_or_default())
            .zip([false, true].into_iter().cycle())
    }

    /// Makes one turn of this and the `next`.
    pub(super) fn join(&mut self, gap: &str, next: Self) {
        if !self.content.is_empty() && !next.content.is_empty() {
            self.content += gap;
        }
        let start = self.content.len();
        self.own.extend(next.own.iter().map(|range| start + range.start..start + range.end));
        self.content += &next.content;
        self.calls.extend(next.calls);
        #[cfg(all(feature = "images", not(target_family = "wasm")))]
        self.images.extend(next.images);
        self.add_thought(gap, next.thought);
    }

    pub(super) fn make_text_thinking(&mut self, gap: &str) {
        let text = std::mem::take(&mut self.content);
        self.own.clear();
        self.add_thought(gap, Thought::of(&text));
    }

    fn add_thought(&mut self, gap: &str, more: Option<Thought>) {
        match (&mut self.thought, more) {
            (Some(thought), Some(more)) => {
                thought.text.truncate(thought.text.trim_end().len());
                thought.text.extend([gap, more.text.trim_start()]);
                thought.is_open = more.is_open;
            }
            (thought @ None, more) => *thought = more,
            (Some(_), None) => {}
        }
    }

    /// Takes thinking out of an assistant's content: what stands at its start, as in a reply. If the model's
    /// prompts have the opening mark, its replies have only the closing one.
    pub(super) fn take_out_thinking(&mut self, marks: ThinkingMarks, prompts_open: bool) {
        let has_only_close = |text: &str| {
            prompts_open
                && text.split_once(marks.close).is_some_and(|(before, _)| !before.contains(marks.open))
        };
        let rest = match self.content.trim_start_matches(BLANKS).strip_prefix(marks.open) {
            _ if self.role != "assistant" || self.thought.is_some() && !self.content.contains(marks.open) => {
                return;
            }
            Some(rest) => rest,
            None if has_only_close(&self.content) => &self.content,
            None => return,
        };
        let is_open = !rest.contains(marks.close);
        let (text, after) = rest.split_once(marks.close).unwrap_or((rest, ""));
        let (gap, answer) = after.split_at(after.len() - after.trim_start_matches(['\r', '\n']).len());
        let (thought, answer) = (Thought { text: text.into(), gap: gap.into(), is_open }, answer.to_owned());
        self.thought.get_or_insert(thought);
        self.content = answer;
    }
}
