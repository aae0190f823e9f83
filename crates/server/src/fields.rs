//! Reads a request's parameters one by one, so that any that nobody read is refused, or named as ignored.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use surefoot::{Fault, Message, Prompt};

use crate::error::{ApiError, Result};
use crate::http::ignored::Ignored;

/// The most bytes of a request beside its images. Text takes many times its size in memory and in time.
pub const LARGEST_TEXT: usize = 8_000_000;

/// What is left of a JSON object. A null counts as left out.
pub struct Fields {
    /// Where the object lies in the request, such as `messages[2]`. Empty for the request itself.
    path: String,
    left: Map<String, Value>,
    /// Takes what nobody read, on a route that does not refuse it.
    ignored: Option<Ignored>,
    /// The bytes of the whole request that have not turned out to be images.
    text_bytes: Arc<AtomicUsize>,
}

impl Fields {
    /// Those of a request whose body had so many `bytes`.
    pub fn new(mut left: Map<String, Value>, bytes: usize) -> Self {
        left.retain(|_, value| !value.is_null());
        Self { path: String::new(), left, ignored: None, text_bytes: Arc::new(bytes.into()) }
    }

    /// The fields of another object in the same request.
    fn at(&self, path: String, value: Value) -> Result<Self> {
        let Value::Object(mut left) = value else {
            return Err(ApiError::invalid(&path, "must be an object"));
        };
        left.retain(|_, value| !value.is_null());
        Ok(Self { path, left, ignored: self.ignored.clone(), text_bytes: Arc::clone(&self.text_bytes) })
    }

    pub fn tolerant(self, ignored: Option<Ignored>) -> Self {
        Self { ignored, ..self }
    }

    /// The fields of `value`, which was taken out of the parameter `name`.
    pub fn inner(&self, name: &str, value: Value) -> Result<Self> {
        self.at(self.path(name), value)
    }

    /// The full name of the parameter `name`.
    pub fn path(&self, name: &str) -> String {
        if self.path.is_empty() { name.into() } else { format!("{}.{name}", self.path) }
    }

    pub fn invalid(&self, name: &str, why: impl Display) -> ApiError {
        ApiError::invalid(&self.path(name), why)
    }

    pub fn value(&mut self, name: &str) -> Option<Value> {
        self.left.shift_remove(name)
    }

    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.left.get(name)
    }

    pub fn has_items(&self, name: &str) -> bool {
        self.left.get(name).and_then(Value::as_array).is_some_and(|items| !items.is_empty())
    }

    /// `shape` says what a `T` is, as in "must be a string".
    pub fn take<T: DeserializeOwned>(&mut self, name: &str, shape: &str) -> Result<Option<T>> {
        let parsed = self.value(name).map(serde_json::from_value).transpose();
        parsed.map_err(|_| self.invalid(name, format!("must be {shape}")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str, shape: &str) -> Result<T> {
        self.take(name, shape)?.ok_or_else(|| self.invalid(name, format!("is missing, and must be {shape}")))
    }

    pub fn text(&mut self, name: &str) -> Result<Option<String>> {
        self.take(name, "a string")
    }

    pub fn require_text(&mut self, name: &str) -> Result<String> {
        self.require(name, "a string")
    }

    /// One of `words`.
    pub fn word(&mut self, name: &str, words: &[&'static str]) -> Result<Option<&'static str>> {
        let Some(value) = self.value(name) else { return Ok(None) };
        let found = words.iter().copied().find(|&word| value == word);
        found.map(Some).ok_or_else(|| self.invalid(name, format!("must be one of {}", words.join(", "))))
    }

    pub fn require_word(&mut self, name: &str, words: &[&'static str]) -> Result<&'static str> {
        let word = self.word(name, words)?;
        word.ok_or_else(|| self.invalid(name, format!("is missing, and must be one of {}", words.join(", "))))
    }

    pub fn flag(&mut self, name: &str) -> Result<Option<bool>> {
        self.take(name, "true or false")
    }

    pub fn number(&mut self, name: &str, range: RangeInclusive<f32>) -> Result<Option<f32>> {
        let shape = format!("a number from {} to {}", range.start(), range.end());
        match self.take(name, &shape)? {
            Some(number) if !range.contains(&number) => Err(self.invalid(name, format!("must be {shape}"))),
            number => Ok(number),
        }
    }

    /// Some clients write every number with a point, so 5.0 is taken for 5.
    pub fn integer(&mut self, name: &str, range: RangeInclusive<i64>) -> Result<Option<i64>> {
        let Some(value) = self.value(name) else { return Ok(None) };
        let whole = value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64);
        let number = value.as_i64().or(whole).filter(|number| range.contains(number));
        number.map(Some).ok_or_else(|| match range.into_inner() {
            (i64::MIN, _) => self.invalid(name, "must be a whole number"),
            (least, i64::MAX) => self.invalid(name, format!("must be a whole number, {least} or more")),
            (least, most) => self.invalid(name, format!("must be a whole number from {least} to {most}")),
        })
    }

    /// A whole number from `least` to `most`, which may be `usize::MAX` for no bound.
    pub fn count(&mut self, name: &str, least: usize, most: usize) -> Result<Option<usize>> {
        let count = self.integer(name, least as i64..=i64::try_from(most).unwrap_or(i64::MAX))?;
        Ok(count.map(|count| usize::try_from(count).unwrap_or(usize::MAX)))
    }

    pub fn object(&mut self, name: &str) -> Result<Option<Self>> {
        self.value(name).map(|value| self.inner(name, value)).transpose()
    }

    pub fn require_object(&mut self, name: &str) -> Result<Self> {
        self.object(name)?.ok_or_else(|| self.invalid(name, "is missing, and must be an object"))
    }

    /// A list of at most `most` objects, each read by the library. One that is left out is empty.
    pub fn list<T>(
        &mut self,
        name: &str,
        most: usize,
        read: fn(Value) -> Result<T, Fault>,
    ) -> Result<Vec<T>> {
        self.items(name, most)?
            .map(|(path, item)| read(item).map_err(|fault| fault.within(&path).into()))
            .collect()
    }

    /// A list of at most `most` objects. One that is left out is empty.
    pub fn objects(&mut self, name: &str, most: usize) -> Result<Vec<Self>> {
        self.items(name, most)?.map(|(path, item)| self.at(path, item)).collect()
    }

    /// The objects of a message's content. A string stands for one, whose type is `kind` and whose text it is.
    pub fn parts(&mut self, name: &str, kind: &str) -> Result<Vec<Self>> {
        match self.left.get(name) {
            Some(Value::String(_)) => {
                let part = [("type", Some(Value::from(kind))), ("text", self.value(name))];
                Ok(vec![self.inner(name, part.into_iter().collect())?])
            }
            Some(Value::Array(_)) | None => self.objects(name, Message::MOST_ITEMS),
            Some(_) => Err(self.invalid(name, "must be a string or a list of objects")),
        }
    }

    /// The items of a list, each with its path.
    fn items(&mut self, name: &str, most: usize) -> Result<impl Iterator<Item = (String, Value)> + use<>> {
        let (path, items) = match self.value(name) {
            None => (String::new(), vec![]),
            Some(Value::Array(items)) => (self.path(name), items),
            Some(_) => return Err(self.invalid(name, "must be a list of objects")),
        };
        check_count(&path, items.len(), most)?;
        Ok(items.into_iter().enumerate().map(move |(index, item)| (format!("{path}[{index}]"), item)))
    }

    /// Accepts parameters that cannot change the result.
    pub fn pass(&mut self, names: &[&str]) {
        self.left.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// Accepts a parameter only with the value that asks for what is done anyway.
    pub fn only(&mut self, name: &str, neutral: Value) -> Result<()> {
        match self.value(name) {
            Some(value) if value != neutral => {
                Err(ApiError::unsupported(&self.path(name), format!("is supported only as {neutral}")))
            }
            _ => Ok(()),
        }
    }

    /// Refuses a parameter that would change the result. `why` continues a sentence that starts with its name.
    pub fn refuse(&mut self, name: &str, why: &str) -> Result<()> {
        self.value(name).map_or(Ok(()), |_| Err(ApiError::unsupported(&self.path(name), why)))
    }

    /// Names `what`, a parameter or such as `type=web_search`, as ignored; or refuses it, if the route does that.
    pub fn ignore(&self, what: &str) -> Result<()> {
        let why = "is not supported. Leave it out: this route ignores no parameter";
        let ignored = self.ignored.as_ref().ok_or_else(|| ApiError::unsupported(&self.path(what), why))?;
        ignored.add(&self.path(what));
        Ok(())
    }

    /// Frees so many `bytes` of the request from [`LARGEST_TEXT`].
    pub fn count_as_image(&self, bytes: usize) {
        self.text_bytes.store(self.text_bytes.load(Relaxed).saturating_sub(bytes), Relaxed);
    }

    /// [Ignores](Self::ignore) whatever has not been read. Of a whole request, it also checks the size of the text.
    pub fn finish(self) -> Result<()> {
        if self.path.is_empty() && self.text_bytes.load(Relaxed) > LARGEST_TEXT {
            let message =
                format!("Beside its images, the body is larger than the limit of {LARGEST_TEXT} bytes.");
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message));
        }
        self.left.keys().try_for_each(|name| self.ignore(name))
    }

    /// A text or a list of ids, or a list of at most `most` of either.
    pub fn inputs(&mut self, name: &str, most: usize) -> Result<Vec<Input>> {
        let input = |value: Value| match value {
            Value::String(text) => Some(Input::Text(text)),
            ids => serde_json::from_value(ids).ok().map(Input::Tokens),
        };
        let items = match self.value(name).unwrap_or_default() {
            Value::Array(items) if !items.first().is_some_and(Value::is_number) => items,
            one => vec![one],
        };
        check_count(&self.path(name), items.len(), most)?;
        let inputs = items.into_iter().map(input).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty());
        inputs.ok_or_else(|| self.invalid(name, "must be a string, a list of token ids, or a list of either"))
    }
}

/// Something to compute on.
pub enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

impl Input {
    pub fn as_prompt(&self) -> Prompt<'_> {
        match self {
            Self::Text(text) => Prompt::Text(text),
            Self::Tokens(tokens) => Prompt::Tokens(tokens),
        }
    }
}

pub fn check_count(path: &str, count: usize, most: usize) -> Result<()> {
    if count <= most {
        return Ok(());
    }
    Err(ApiError::invalid(path, format!("has {count} items, and the limit is {most}")))
}
