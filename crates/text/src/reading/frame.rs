//! Matches the start of a text, which may not all have come, against marks with blanks between them.

use crate::dialect::{BLANKS, MOST_BLANKS, Piece};

pub(super) enum Found {
    /// They take `len` bytes. `choices` has the spelling of each.
    Whole {
        len: usize,
        choices: Vec<usize>,
    },
    /// More text could complete them.
    Partly,
    No,
}

/// The text after the blanks that it starts with, unless they are too many to be layout.
fn after_blanks(text: &str) -> Option<&str> {
    Some(text.trim_start_matches(BLANKS)).filter(|rest| text.len() - rest.len() <= MOST_BLANKS)
}

pub(super) fn follow_mark(text: &str, mark: &str) -> Found {
    match after_blanks(text) {
        Some(rest) if rest.starts_with(mark) => {
            Found::Whole { len: text.len() - rest.len() + mark.len(), choices: vec![] }
        }
        Some(rest) if mark.starts_with(rest) => Found::Partly,
        _ => Found::No,
    }
}

pub(super) fn follow(text: &str, pieces: &[Piece]) -> Found {
    let (mut rest, mut choices) = (text, vec![]);
    for piece in pieces {
        let Some(next) = after_blanks(rest) else { return Found::No };
        let found =
            piece.spellings.iter().enumerate().find_map(|(index, it)| Some((index, next.strip_prefix(it)?)));
        let (choice, after) = match found {
            Some(found) => found,
            None if piece.spellings.iter().any(|it| it.starts_with(next)) => return Found::Partly,
            None if piece.is_optional => (0, rest),
            None => return Found::No,
        };
        choices.push(choice);
        rest = after;
    }
    Found::Whole { len: text.len() - rest.len(), choices }
}
