//! JSON Lines, objects one after another in any layout, or one array of them.
//!
//! A row's end is found by counting brackets, and `serde_json` then parses that row alone. So an array of any
//! size takes the memory of a row, and each row has its line and its own spelling.

use serde::de::{DeserializeOwned, IgnoredAny};

use crate::fault::{Fault, Place};
use crate::text::{Lines, TextFile};

/// So many characters at the start of a file show whether it is JSON.
const OPENING: usize = 1024;

const FIX: &str = "Mend it: give one whole object on each line, or one array of objects.";

/// With [`IgnoredAny`] for `T`, a row is only checked.
pub struct JsonRow<T> {
    pub place: Place,
    pub value: T,
    /// As the file has it, since parsing may round its numbers.
    pub source: String,
}

pub fn not_an_object(place: Place, detail: &str) -> Fault {
    Fault::new(format!("{place} is not a JSON object{detail}"), FIX).or_as_lines()
}

/// The first characters of the file that are not white space.
pub fn opening(file: &TextFile) -> String {
    let (mut lines, mut opening) = (file.lines(), String::new());
    // A fault is reported when the file is read.
    while opening.len() < OPENING
        && let Ok(text) = lines.peek()
        && !text.is_empty()
    {
        opening.extend(text.chars().filter(|&character| !is_space(character)).take(OPENING));
        let count = text.len();
        lines.consume(count);
    }
    opening
}

/// Whether the file starts with an object, be it broken, or an array of objects, or is an array of strings.
pub fn is_json(file: &TextFile) -> bool {
    let opening = opening(file);
    if opening.starts_with("[\"") {
        return read::<IgnoredAny>(file, &mut |_| Ok(())).is_ok();
    }
    let rows = opening.strip_prefix('[').unwrap_or(&opening).trim_start_matches("{}").trim_start_matches(',');
    rows.starts_with("{\"") && rows.contains("\":")
}

/// Files that were joined end to end keep their byte-order marks, and DOS marks the end of a file.
fn is_space(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\u{feff}' | '\x1a')
}

/// Moves to the next character that is not white space.
fn advance(lines: &mut Lines) -> Result<Option<char>, Fault> {
    loop {
        let text = lines.peek()?;
        let rest = text.trim_start_matches(is_space);
        let (count, next) = (text.len() - rest.len(), rest.chars().next());
        lines.consume(count);
        if count == 0 || next.is_some() {
            return Ok(next);
        }
    }
}

pub fn read<T: DeserializeOwned>(
    file: &TextFile,
    each: &mut dyn FnMut(JsonRow<T>) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let mut lines = file.lines();
    if advance(&mut lines)? == Some('[') {
        return array(&mut lines, each);
    }
    while advance(&mut lines)?.is_some() {
        let place = Place::Line(lines.number + 1);
        each(row(&mut lines, place)?)?;
    }
    Ok(())
}

fn array<T: DeserializeOwned>(
    lines: &mut Lines,
    each: &mut dyn FnMut(JsonRow<T>) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let (opened, mut count) = (lines.number + 1, 0);
    // Each turn starts at the bracket or at a comma.
    loop {
        lines.consume(1);
        let before = lines.number;
        if advance(lines)?.is_some_and(|next| next != ']') {
            count += 1;
            let place = if lines.number > before { Place::Line(lines.number + 1) } else { Place::Row(count) };
            each(row(lines, place)?)?;
        }
        let why = match advance(lines)? {
            Some(',') => continue,
            Some(']') => break,
            Some(_) => format!("a comma is missing after row {count}, on line {}", lines.number + 1),
            None => format!("the array that opens on line {opened} is not closed"),
        };
        return Err(Fault::new(why, FIX));
    }
    lines.consume(1);
    let Some(_) = advance(lines)? else { return Ok(()) };
    let detail = format!(", but an array that more follows, on line {}", lines.number + 1);
    Err(not_an_object(Place::Line(opened), &detail))
}

fn row<T: DeserializeOwned>(lines: &mut Lines, place: Place) -> Result<JsonRow<T>, Fault> {
    let (first, mut source, mut scan) = (lines.number + 1, String::new(), Scan::default());
    while source.len() <= lines.longest_row {
        let text = lines.peek()?;
        let end = scan.end(text.as_bytes());
        let count = end.unwrap_or(text.len());
        source += &text[..count];
        lines.consume(count);
        if end.is_some() || count == 0 {
            break;
        }
    }
    let is_long = source.len() > lines.longest_row;
    match serde_json::from_str(&source) {
        Ok(value) if !is_long => Ok(JsonRow { place, value, source }),
        Err(error) if !(is_long && error.is_eof()) => {
            let message = error.to_string();
            let cause = message.split(" at line ").next().unwrap_or_default();
            let cause = cause.replace("recursion limit exceeded", "it is nested too deeply");
            // A line end that cuts a string is counted as the start of the next line.
            let at = match (error.line() as u64, error.column()) {
                (2, 0) => "at its end".to_owned(),
                (..=1, column) => format!("at its character {column}"),
                (line, column) => format!("on line {}", first + line - 1 - u64::from(column == 0)),
            };
            Err(not_an_object(place, &format!(": it is not valid JSON {at} ({cause})")))
        }
        _ => Err(lines.too_long(place)),
    }
}

/// The keys of a valid JSON object, each with its value as it is spelled there.
///
/// A parsed list of small values would take forty times the memory of its text.
pub fn members(object: &str) -> impl Iterator<Item = (String, &str)> {
    let mut rest = object;
    // Each key and each value follows one mark: the opening brace, a comma or a colon.
    let mut next = move || {
        let text = rest.trim_start().strip_prefix(['{', ',', ':'])?.trim_start();
        let (item, after) = text.split_at_checked(Scan::default().end(text.as_bytes())?)?;
        rest = after;
        Some(item)
    };
    std::iter::from_fn(move || {
        let (key, value) = (next()?, next()?);
        // Half a surrogate pair is no character, and stays as it is spelled.
        Some((serde_json::from_str(key).unwrap_or_else(|_| key.trim_matches('"').to_owned()), value))
    })
}

/// Looks for the end of a value that comes in pieces.
#[derive(Default)]
struct Scan {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    /// In a number or a word that stands in no brackets.
    is_bare: bool,
}

impl Scan {
    /// How many of `bytes` belong to the value, if it ends among them or is seen to be broken.
    fn end(&mut self, bytes: &[u8]) -> Option<usize> {
        let mut at = 0;
        while at < bytes.len() {
            if std::mem::take(&mut self.is_escaped) {
                at += 1;
                continue;
            }
            if self.in_string {
                at += memchr::memchr3(b'"', b'\\', b'\n', &bytes[at..])?;
            }
            let byte = bytes[at];
            at += 1;
            match byte {
                b'\\' if self.in_string => self.is_escaped = true,
                b'\n' if self.in_string => return Some(at),
                b',' | b']' | b'}' | b' ' | b'\t' | b'\n' if self.is_bare => return Some(at - 1),
                _ if self.is_bare => {}
                b'"' => self.in_string = !self.in_string,
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => self.depth = self.depth.saturating_sub(1),
                _ => self.is_bare = self.depth == 0,
            }
            if self.depth == 0 && !self.in_string && !self.is_bare {
                return Some(at);
            }
        }
        None
    }
}
