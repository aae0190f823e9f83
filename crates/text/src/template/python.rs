//! What transformers adds to Jinja, and what Python does differently from MiniJinja.

use std::fmt::{self, Write};

use minijinja::value::{Kwargs, Rest, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};

/// The filters around a `+` in a template that marks text as safe. Python escapes what is added to such text.
pub(super) const BEFORE_ADDING: &str = "_before_adding";
pub(super) const AFTER_ADDING: &str = "_after_adding";

pub(super) fn refusal(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, why.into())
}

/// An environment in which templates behave as under transformers. `now` is [`super::ChatOptions::now`].
pub(super) fn environment(now: Option<i64>) -> Environment<'static> {
    let mut environment = Environment::new();
    // These would print whole values, unmetered.
    environment.set_debug(false);
    environment.remove_global("debug");
    environment.remove_filter("pprint");

    environment.set_unknown_method_callback(method);
    environment.add_function("raise_exception", |message: &str| -> Result<(), Error> {
        Err(refusal("it raised an exception").with_source(Raised(message.to_owned())))
    });
    environment.add_function("strftime_now", move |format: &str| strftime(now, format));
    environment.add_filter("tojson", tojson);
    environment.add_filter("string", |value: &Value| text(value));
    environment.add_filter("trim", |value: &Value, characters: Option<&str>| {
        let stripped = |character| characters.map_or(is_space(character), |all| all.contains(character));
        text(value).as_str().unwrap_or_default().trim_matches(stripped).to_owned()
    });
    environment.add_filter("join", join);
    environment.add_filter(BEFORE_ADDING, |left: Value, right: Value| {
        let is_safe = left.is_safe() || right.is_safe();
        let [left, right] = [left, right].map(|it| if is_safe { escaped(it) } else { it });
        vec![is_safe.into(), left, right]
    });
    environment.add_filter(AFTER_ADDING, |is_safe: bool, sum: Value| match sum.as_str() {
        Some(text) if is_safe => Value::from_safe_string(text.into()),
        _ => sum,
    });
    for name in ["upper", "lower", "capitalize", "replace"] {
        environment.add_filter(name, move |state: &State, value: &Value, arguments: Rest<Value>| {
            method(state, &text(value), name, &arguments)
        });
    }
    for name in ["length", "count"] {
        environment.add_filter(name, |value: &Value| {
            if value.is_undefined() { Ok(0) } else { minijinja::filters::length(value) }
        });
    }
    environment.add_filter("items", |value: &Value| {
        if value.is_undefined() { Ok(Vec::<Value>::new().into()) } else { minijinja::filters::items(value) }
    });
    for name in ["iterable", "sequence"] {
        use ValueKind::*;
        environment.add_test(name, |value: &Value| {
            matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
        });
    }
    environment
        .add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    environment
}

fn escaped(value: Value) -> Value {
    let Some(text) = value.as_str().filter(|_| !value.is_safe()) else { return value };
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    entities
        .into_iter()
        .fold(text.to_owned(), |text, (character, entity)| text.replace(character, entity))
        .into()
}

#[derive(Debug)]
struct Raised(String);

impl fmt::Display for Raised {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Raised {}

/// The message, if the template itself called `raise_exception`.
pub(super) fn raised(error: &Error) -> Option<&str> {
    let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    causes.find_map(|cause| cause.downcast_ref::<Raised>()).map(|raised| raised.0.as_str())
}

fn strftime(now: Option<i64>, format: &str) -> Result<String, Error> {
    const LONGEST_FORMAT: usize = 200;
    let given =
        now.and_then(|seconds| chrono::DateTime::from_timestamp(seconds, 0)).map(|time| time.naive_utc());
    let (time, mut text) = (given.unwrap_or_else(|| chrono::Local::now().naive_local()), String::new());
    if format.len() > LONGEST_FORMAT || write!(text, "{}", time.format(format)).is_err() {
        return Err(refusal("strftime_now was given a format that is not supported"));
    }
    Ok(text)
}

/// Python counts the four separator controls as white space too.
fn is_space(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\x1c'..='\x1f')
}

/// The methods that `minijinja_contrib` lacks, or in which it counts bytes where Python counts characters.
fn method(state: &State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let others = || minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments);
    if let (ValueKind::Seq, "index", [wanted]) = (value.kind(), name, arguments) {
        let index = value.try_iter()?.position(|item| item == *wanted);
        return index.map(Value::from).ok_or_else(|| refusal("the item is not in the list"));
    }
    let Some(text) = value.as_str() else { return others() };
    Ok(match (name, arguments) {
        ("strip", []) => text.trim_matches(is_space).into(),
        ("lstrip", []) => text.trim_start_matches(is_space).into(),
        ("rstrip", []) => text.trim_end_matches(is_space).into(),
        ("removeprefix", _) => text.strip_prefix(from_args::<(&str,)>(arguments)?.0).unwrap_or(text).into(),
        ("removesuffix", _) => text.strip_suffix(from_args::<(&str,)>(arguments)?.0).unwrap_or(text).into(),
        ("find" | "rfind" | "index", _) => {
            let (part, skip): (&str, Option<usize>) = from_args(arguments)?;
            let start = text.char_indices().nth(skip.unwrap_or(0)).map_or(text.len(), |(start, _)| start);
            match if name == "rfind" { text[start..].rfind(part) } else { text[start..].find(part) } {
                Some(offset) => text[..start + offset].chars().count().into(),
                None if name == "index" => return Err(refusal("substring not found")),
                None => (-1).into(),
            }
        }
        ("count", _) => text.matches(from_args::<(&str,)>(arguments)?.0).count().into(),
        ("split" | "rsplit", _) => split(text, arguments, name == "rsplit")?,
        ("partition" | "rpartition", _) => {
            let (separator,): (&str,) = from_args(arguments)?;
            let (halves, whole) = match name {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            halves.map_or(whole, |(before, after)| [before, separator, after]).into_iter().collect()
        }
        _ => return others(),
    })
}

fn split(text: &str, arguments: &[Value], from_end: bool) -> Result<Value, Error> {
    let (positional, keywords): (&[Value], Kwargs) = from_args(arguments)?;
    let (separator, most): (Option<&str>, Option<i32>) = from_args(positional)?;
    let (separator, most) = (separator.or(keywords.get("sep")?), most.or(keywords.get("maxsplit")?));
    keywords.assert_all_used()?;
    let most = most.and_then(|most| usize::try_from(most).ok()).map_or(usize::MAX, |most| most + 1);
    let mut pieces: Vec<_> = match separator {
        Some(separator) if from_end => text.rsplitn(most, separator).collect(),
        Some(separator) => text.splitn(most, separator).collect(),
        None => {
            let (mut pieces, mut rest) = (Vec::new(), text);
            loop {
                rest = if from_end {
                    rest.trim_end_matches(is_space)
                } else {
                    rest.trim_start_matches(is_space)
                };
                let cut = match from_end {
                    _ if rest.is_empty() => break pieces,
                    _ if pieces.len() + 1 == most => None,
                    true => rest.rsplit_once(is_space).map(|(rest, piece)| (piece, rest)),
                    false => rest.split_once(is_space),
                };
                let piece;
                (piece, rest) = cut.unwrap_or((rest, ""));
                pieces.push(piece);
            }
        }
    };
    if from_end {
        pieces.reverse();
    }
    Ok(pieces.into_iter().collect())
}

fn join(items: &Value, arguments: Rest<Value>) -> Result<String, Error> {
    let (positional, keywords): (&[Value], Kwargs) = from_args(&arguments)?;
    let (separator,): (Option<&str>,) = from_args(positional)?;
    let attribute: Option<&str> = keywords.get("attribute")?;
    keywords.assert_all_used()?;
    let part = |item| {
        attribute
            .into_iter()
            .flat_map(|path| path.split('.'))
            .try_fold(item, |item: Value, name| item.get_attr(name))
    };
    let texts = items.try_iter()?.map(|item| Ok(text(&part(item)?).to_string()));
    Ok(texts.collect::<Result<Vec<_>, Error>>()?.join(separator.unwrap_or_default()))
}

/// Python's `str`.
pub(super) fn text(value: &Value) -> Value {
    match value.kind() {
        ValueKind::String => value.clone(),
        ValueKind::Undefined => "".into(),
        _ => Notation::default().written(value).into(),
    }
}

pub(super) fn json(value: &Value) -> String {
    Notation { json: true, ..Notation::default() }.written(value)
}

/// transformers' `tojson`, which is Python's `json.dumps` with no escaping of HTML or of non-ASCII text.
fn tojson(value: &Value, arguments: Rest<Value>) -> Result<String, Error> {
    let (ascii, keywords): (Option<bool>, Kwargs) = from_args(&arguments)?;
    if value.is_undefined() {
        return Err(refusal("tojson was given an undefined value"));
    }
    let indent = keywords.get::<Option<Value>>("indent")?.filter(|indent| !indent.is_none());
    let notation = Notation {
        json: true,
        ascii: keywords.get::<Option<bool>>("ensure_ascii")?.or(ascii) == Some(true),
        sorted: keywords.get::<Option<bool>>("sort_keys")? == Some(true),
        indent: indent
            .map(|indent| indent.as_usize().map_or_else(|| indent.to_string(), |width| " ".repeat(width))),
        separators: keywords.get::<Option<Vec<String>>>("separators")?.and_then(|pair| pair.try_into().ok()),
    };
    keywords.assert_all_used()?;
    Ok(notation.written(value))
}

/// Writes values as Python's `repr` does, or as its `json.dumps`.
#[derive(Default)]
struct Notation {
    json: bool,
    ascii: bool,
    sorted: bool,
    indent: Option<String>,
    /// After an item, and after a key.
    separators: Option<[String; 2]>,
}

impl Notation {
    fn written(&self, value: &Value) -> String {
        let mut text = String::new();
        self.write(value, 0, &mut text);
        text
    }

    fn write(&self, value: &Value, depth: usize, text: &mut String) {
        let items = || value.try_iter().into_iter().flatten();
        match value.kind() {
            ValueKind::String => self.quote(value.as_str().unwrap_or_default(), text),
            ValueKind::None | ValueKind::Undefined if self.json => text.push_str("null"),
            ValueKind::Bool if self.json => text.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number if !value.is_integer() => text.push_str(&float(value)),
            ValueKind::Seq | ValueKind::Iterable => {
                self.enclose(['[', ']'], items().map(|item| (None, item)).collect(), depth, text);
            }
            ValueKind::Map => {
                let mut entries: Vec<_> = items()
                    .map(|key| (Some(key.clone()), value.get_item(&key).unwrap_or_default()))
                    .collect();
                if self.sorted {
                    entries.sort_by_cached_key(|(key, _)| key.as_ref().map(Value::to_string));
                }
                self.enclose(['{', '}'], entries, depth, text);
            }
            _ => text.push_str(&value.to_string()),
        }
    }

    fn enclose(
        &self,
        [open, close]: [char; 2],
        entries: Vec<(Option<Value>, Value)>,
        depth: usize,
        text: &mut String,
    ) {
        let usual = [if self.indent.is_some() { "," } else { ", " }, ": "];
        let [comma, colon] =
            self.separators.as_ref().map_or(usual, |given| given.each_ref().map(String::as_str));
        let line = |depth| {
            self.indent.as_ref().map(|indent| format!("\n{}", indent.repeat(depth))).unwrap_or_default()
        };
        text.push(open);
        for (index, (key, item)) in entries.iter().enumerate() {
            text.extend([if index == 0 { "" } else { comma }, &line(depth + 1)]);
            if let Some(key) = key {
                match key.as_str() {
                    None if self.json => self.quote(&key.to_string().to_lowercase(), text),
                    _ => self.write(key, depth + 1, text),
                }
                text.push_str(colon);
            }
            self.write(item, depth + 1, text);
        }
        if !entries.is_empty() {
            text.push_str(&line(depth));
        }
        text.push(close);
    }

    fn quote(&self, string: &str, text: &mut String) {
        let mark = if self.json || (string.contains('\'') && !string.contains('"')) { '"' } else { '\'' };
        text.push(mark);
        for character in string.chars() {
            let code = u32::from(character);
            match character {
                '\n' => text.push_str("\\n"),
                '\r' => text.push_str("\\r"),
                '\t' => text.push_str("\\t"),
                '\x08' if self.json => text.push_str("\\b"),
                '\x0c' if self.json => text.push_str("\\f"),
                _ if character == mark || character == '\\' => text.extend(['\\', character]),
                ' '..='~' => text.push(character),
                _ if crate::chat::marks::is_tag(character) => text.push(character),
                _ if self.json && (code < 0x20 || self.ascii) => {
                    text.extend(
                        character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")),
                    );
                }
                _ if self.json || is_printable(character) => text.push(character),
                _ if code <= 0xff => text.push_str(&format!("\\x{code:02x}")),
                _ if code <= 0xffff => text.push_str(&format!("\\u{code:04x}")),
                _ => text.push_str(&format!("\\U{code:08x}")),
            }
        }
        text.push(mark);
    }
}

/// Rust escapes the same characters as Python, and combining marks too, but those only at a string's start.
fn is_printable(character: char) -> bool {
    String::from_iter(['a', character]).escape_debug().count() == 2
}

/// Python changes to exponents at the same sizes as Rust's `{:?}`, but gives them a sign and two digits.
fn float(value: &Value) -> String {
    let text = format!("{:?}", f64::try_from(value.clone()).unwrap_or(f64::NAN));
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
