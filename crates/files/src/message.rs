//! Errors about a model's files, and text from them that is safe to show.

use std::fmt::Display;
use std::path::Path;

use surefoot_core::{Error, ErrorKind, Result, Spelling};

/// A path as a message has it.
pub fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

/// Text from a file or a server, made safe for a terminal and short enough for a message.
pub fn printable(text: &str) -> String {
    const LONGEST: usize = 400;
    let mut shown = String::new();
    for (count, character) in text.chars().enumerate() {
        match character {
            _ if count == LONGEST => return shown + "…",
            // The second group reverses the direction of the text that follows.
            '\0'..='\x1f' | '\x7f'..='\u{9f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                shown.extend(character.escape_default());
            }
            _ => shown.push(character),
        }
    }
    shown
}

/// How much of a name from a file is shown in a message.
const SHOWN_CHARS: usize = 100;

/// Text from a file, fit for a message: in quotes, bounded, and with control characters escaped.
pub fn quoted(text: &str) -> String {
    let mut chars = text.chars();
    let shown: String = chars.by_ref().take(SHOWN_CHARS).collect();
    format!("{shown:?}{}", if chars.next().is_some() { "…" } else { "" })
}

/// The error for a model that is nowhere to be had.
pub fn cannot_find(name: impl Display, why: impl Into<String>, fix: impl Into<String>) -> Error {
    Error::new(ErrorKind::Model, format!("cannot find {name}"), why, fix)
}

/// The error for a model's file or folder that is missing, or is not what it must be.
pub(crate) fn cannot_open(name: &str, why: impl Into<String>, fix: impl Into<String>) -> Error {
    Error::new(ErrorKind::Model, format!("cannot open {name}"), why, fix)
}

/// The error for a fault within one of a model's files.
pub fn cannot_read(file: impl Display, why: impl Into<String>, fix: &str) -> Error {
    Error::new(ErrorKind::Model, format!("cannot read {file}"), why, fix)
}

/// The error for a file whose contents contradict its format.
pub fn damaged(file: &str, why: impl Into<String>) -> Error {
    cannot_read(file, why, "The file is damaged: download or convert it again.")
}

/// Refuses a file that goes past one of the stated limits.
pub fn check_limit(file: &str, what: &str, found: u64, limit: u64) -> Result<u64> {
    let fix =
        "No model is known to need this much, so the file is probably damaged: download or convert it again.";
    match found <= limit {
        true => Ok(found),
        false => Err(cannot_read(file, format!("{what} is {found}, and the limit is {limit}"), fix)),
    }
}

/// The error for a file of `actual` bytes that should have `expected`.
pub(crate) fn cut_short(file: &str, expected: u64, actual: u64) -> Error {
    let why = format!("it is cut short: at least {expected} bytes are expected, and it has {actual}");
    cannot_read(file, why, "Download or copy it again.")
}

/// Says what a file is, if its first bytes are those of something often found in a model's place.
pub fn refuse_impostor(file: &str, head: &[u8]) -> Result<()> {
    let text = head.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(head).trim_ascii_start();
    let starts =
        |prefix: &str| text.get(..prefix.len()).is_some_and(|t| t.eq_ignore_ascii_case(prefix.as_bytes()));
    let (why, fix) = if starts("version https://git-lfs") {
        (
            "it is a Git LFS pointer, not the file that it points to",
            "Install Git LFS and run `git lfs pull` in that repository.",
        )
    } else if ["<!doctype", "<html", "<head", "<?xml"].into_iter().any(starts) {
        (
            "it is an HTML or XML page, probably an error page that was saved in the file's place",
            "Download it again from its direct link (/resolve/, not /blob/), signed in if the model is gated.",
        )
    } else if head.starts_with(b"PK\x03\x04") || head.starts_with(b"\x80\x02\x8a\x0a") {
        (
            "it is a zip archive or a PyTorch pickle, and Surefoot never unpickles anything",
            "Load it with transformers and call save_pretrained, which writes safetensors.",
        )
    } else if ["lmgg", "fmgg", "tjgg"].into_iter().any(starts) {
        ("it is in the GGML format that GGUF replaced", "Download a GGUF file of the same model.")
    } else {
        return Ok(());
    };
    Err(cannot_read(file, why, fix))
}

/// The error for a model that is sound, but that Surefoot does not compute.
pub fn unsupported(file: &str, why: impl Into<String>, fix: impl Into<String>) -> Error {
    Error::new(ErrorKind::Model, format!("cannot use {file}"), why, fix)
}

/// A part of a remedy that only the command line offers; for other callers, nothing.
pub fn on_command_line(text: &str) -> &str {
    if Spelling::current() == Spelling::Flags { text } else { "" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_never_reach_a_terminal() {
        assert_eq!(printable("é\x1b[2J\n\u{202e}"), r"é\u{1b}[2J\n\u{202e}");
        assert_eq!(printable(&"x".repeat(1000)).chars().count(), 401);
    }
}
