//! Tells a command from a message, and gathers one that spans lines.

use surefoot::Result;

use crate::terminal::{Terminal, Typed};

const QUOTES: &str = "\"\"\"";

#[derive(Debug, PartialEq, Eq)]
pub enum Line<'a> {
    /// A slash and a word, and what follows them.
    Command(&'a str, &'a str),
    Message(&'a str),
}

impl<'a> Line<'a> {
    /// A path and a comment in code start with a slash too, and are messages.
    pub fn of(line: &'a str) -> Self {
        let Some(rest) = line.trim_end().strip_prefix('/') else {
            return Self::Message(
                line.strip_prefix(' ').filter(|rest| rest.starts_with('/')).unwrap_or(line),
            );
        };
        let (word, more) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        let is_word = word.chars().all(|character| character.is_alphanumeric() || "_-?".contains(character));
        if is_word { Self::Command(word, more.trim_start()) } else { Self::Message(line) }
    }
}

/// `text`, or if it starts with three quotes, all up to the line that ends with three. `None` if the user gives up.
pub fn whole(text: &str, terminal: &mut Terminal) -> Result<Option<String>> {
    // A pasted docstring that something follows is closed already, and is no block.
    let Some(start) =
        text.strip_prefix(QUOTES).filter(|rest| !rest.trim_end().trim_end_matches(QUOTES).contains(QUOTES))
    else {
        return Ok(Some(text.into()));
    };
    let mut block = start.to_owned();
    loop {
        if let Some(inner) = block.trim_end().strip_suffix(QUOTES) {
            return Ok(Some(inner.trim_matches('\n').into()));
        }
        let Typed::Line(line) = terminal.read("... ")? else { return Ok(None) };
        block.extend(["\n", &line]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_looks_like_a_command_never_goes_to_the_model() {
        assert_eq!(Line::of("/set temperature 0 "), Line::Command("set", "temperature 0"));
        assert_eq!(Line::of("/load-model2"), Line::Command("load-model2", ""));
        for text in ["/etc/hosts is empty", "// why?", "/* a */", "a /b", "  indented"] {
            assert_eq!(Line::of(text), Line::Message(text));
        }
        assert_eq!(Line::of(" /no_think Why?"), Line::Message("/no_think Why?"));
    }
}
