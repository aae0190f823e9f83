//! The patterns of the tables, and how the start of a text, which may not all have come, is matched against one.

use super::{BLANKS, MOST_BLANKS};

/// The most characters of a key or an id.
pub const LONGEST_WORD: usize = 128;
/// No key has these, nor a control character, nor the one that ends it. None starts with a space or a `'`.
pub const NOT_IN_KEYS: &str = "<>\"(){},";

/// One piece of a [`Frame`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    /// Exactly this.
    Text(String),
    /// A place for blanks, and those that templates write there.
    Layout(String),
    /// A tool's name. If it comes twice, it is the same.
    Name,
    /// Letters, digits, `_` and `-`, which mean nothing to us.
    Id,
    /// The name of an argument, which this character follows.
    Key(char),
}

/// The text around a reply's own words, in all the ways that a model may write it. The first is its template's.
///
/// In a pattern, `«a¦b»` is either text, and `$name`, `$id` and `$key` stand for those [pieces](Piece). Blanks are
/// layout, unless they are a space between two words. `~` is a place for layout where templates write none, and
/// every frame starts with such a place.
#[derive(Clone, Debug)]
pub struct Frame {
    /// Each way.
    pub spellings: Vec<Vec<Piece>>,
}

/// Whether a text starts with a [`Frame`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found<'a> {
    /// It does, whatever text is still to come.
    Whole {
        /// The bytes that it takes, without any layout at its end.
        len: usize,
        /// The name or the key in it.
        word: &'a str,
    },
    /// More text could complete it.
    Partly,
    /// It does not.
    No,
}

impl Found<'_> {
    /// Of two matches, the one that is complete first, as it would be if the text came a character at a time.
    pub fn or(self, other: Self) -> Self {
        let rank = |found: &Self| match *found {
            Self::Whole { len, .. } => len,
            Self::Partly => usize::MAX - 1,
            Self::No => usize::MAX,
        };
        std::cmp::min_by_key(self, other, rank)
    }

    fn partly_if(may_go_on: bool) -> Self {
        if may_go_on { Self::Partly } else { Self::No }
    }
}

fn word_length(text: &str, is_part: impl Fn(char) -> bool) -> Option<usize> {
    let end = text.char_indices().take(LONGEST_WORD + 1).find(|&(_, it)| !is_part(it));
    end.map(|(at, _)| at).or(text.chars().nth(LONGEST_WORD).map(|_| 0))
}

/// The bytes of the key that `text` starts with, which is 0 if it starts with none. `None` if the key may go on.
pub fn key_length(text: &str, end: char) -> Option<usize> {
    let has_start = !text.starts_with([' ', '\'']);
    word_length(text, |it| has_start && it != end && it >= ' ' && !NOT_IN_KEYS.contains(it))
}

/// Whether `text` starts with layout and `mark`.
pub fn follow_mark(text: &str, mark: &str) -> Found<'static> {
    let rest = text.trim_start_matches(BLANKS);
    match text.len() - rest.len() {
        blanks @ ..=MOST_BLANKS if rest.starts_with(mark) => {
            Found::Whole { len: blanks + mark.len(), word: "" }
        }
        blanks => Found::partly_if(blanks <= MOST_BLANKS && mark.starts_with(rest)),
    }
}

/// Multiplies the choices of a pattern out.
fn spell_out(pattern: &str) -> Vec<String> {
    let parts = pattern.split_once('«').and_then(|(before, rest)| Some((before, rest.split_once('»')?)));
    let Some((before, (choices, after))) = parts else { return vec![pattern.into()] };
    let ends = spell_out(after);
    choices.split('¦').flat_map(|choice| ends.iter().map(move |end| [before, choice, end].concat())).collect()
}

fn pieces(spelling: &str) -> Vec<Piece> {
    let (mut pieces, mut rest) = (vec![Piece::Layout(String::new())], spelling);
    while let Some(character) = rest.chars().next() {
        let key = Piece::Key(rest.get("$key".len()..).and_then(|it| it.chars().next()).unwrap_or_default());
        let words = [("$name", Piece::Name), ("$id", Piece::Id), ("$key", key)];
        if let Some((name, piece)) = words.into_iter().find(|(name, _)| rest.starts_with(name)) {
            pieces.push(piece);
            rest = &rest[name.len()..];
            continue;
        }
        let follows_word = spelling[..spelling.len() - rest.len()].ends_with(char::is_alphanumeric);
        rest = &rest[character.len_utf8()..];
        let parts_words = character == ' ' && follows_word && rest.starts_with(char::is_alphanumeric);
        let is_layout = character == '~' || BLANKS.contains(&character) && !parts_words;
        let written = String::from_iter(Some(character).filter(|&it| it != '~'));
        match (pieces.last_mut(), is_layout) {
            (Some(Piece::Layout(text)), true) | (Some(Piece::Text(text)), false) => *text += &written,
            (_, true) => pieces.push(Piece::Layout(written)),
            (_, false) => pieces.push(Piece::Text(written)),
        }
    }
    pieces
}

/// Matches `pieces` from the byte `at` of `text`.
fn walk<'a>(
    pieces: &[Piece],
    text: &'a str,
    mut at: usize,
    mut word: &'a str,
    names: &[String],
) -> Found<'a> {
    for (index, piece) in pieces.iter().enumerate() {
        let (rest, after) = (&text[at..], &pieces[index + 1..]);
        let is_last = || after.iter().all(|it| matches!(it, Piece::Layout(_)));
        at += match piece {
            Piece::Layout(_) if is_last() => break,
            Piece::Layout(_) => match rest.len() - rest.trim_start_matches(BLANKS).len() {
                blanks @ ..=MOST_BLANKS => blanks,
                _ => return Found::No,
            },
            Piece::Text(mark) if rest.starts_with(mark) => mark.len(),
            Piece::Text(mark) => return Found::partly_if(mark.starts_with(rest)),
            Piece::Name => {
                let is_in_names = |it: char| it.is_ascii_alphanumeric() || "_-.:".contains(it);
                let go_on = |name: &String| match rest.strip_prefix(name).filter(|more| !more.is_empty()) {
                    Some(more) if is_last() && more.starts_with(is_in_names) => Found::No,
                    Some(_) => walk(after, text, at + name.len(), &rest[..name.len()], names),
                    None => Found::partly_if(name.starts_with(rest)),
                };
                let names = names.iter().filter(|name| word.is_empty() || *name == word);
                return names.map(go_on).fold(Found::No, Found::or);
            }
            Piece::Id => match word_length(rest, |it| it.is_ascii_alphanumeric() || "_-".contains(it)) {
                Some(len @ 1..) => len,
                len => return Found::partly_if(len.is_none()),
            },
            &Piece::Key(end) => match key_length(rest, end) {
                Some(len @ 1..) => {
                    word = &rest[..len];
                    len
                }
                len => return Found::partly_if(len.is_none()),
            },
        };
    }
    Found::Whole { len: at, word }
}

impl Frame {
    /// Reads a pattern.
    pub fn new(pattern: &str) -> Self {
        Self { spellings: spell_out(pattern).iter().map(|spelling| pieces(spelling)).collect() }
    }

    /// This and then the frame of `pattern`.
    pub fn then(&self, pattern: &str) -> Self {
        let ends = Self::new(pattern).spellings;
        let join = |start: &Vec<Piece>| Vec::from_iter(ends.iter().map(|end| [&start[..], end].concat()));
        Self { spellings: self.spellings.iter().flat_map(join).collect() }
    }

    /// Whether `text` starts with it, where a name is one of `names`.
    pub fn follow<'a>(&self, text: &'a str, names: &[String]) -> Found<'a> {
        self.spellings.iter().map(|pieces| walk(pieces, text, 0, "", names)).fold(Found::No, Found::or)
    }

    /// The different texts that it starts with, each with the frame of what follows.
    pub fn by_marks(&self) -> Vec<(String, Self)> {
        let mut marks = Vec::<(String, Self)>::new();
        for spelling in &self.spellings {
            let [_, Piece::Text(mark), rest @ ..] = &spelling[..] else { continue };
            match marks.iter_mut().find(|(known, _)| known == mark) {
                Some((_, frame)) => frame.spellings.push(rest.into()),
                None => marks.push((mark.clone(), Self { spellings: vec![rest.into()] })),
            }
        }
        marks
    }

    /// The text that it starts with as templates write it.
    pub fn mark(&self) -> String {
        self.by_marks().into_iter().next().map(|(mark, _)| mark).unwrap_or_default()
    }

    /// As templates write it, with `word` for the name or the key.
    pub fn written(&self, word: &str) -> String {
        let pieces = self.spellings.first().into_iter().flatten();
        String::from_iter(pieces.map(|piece| match piece {
            Piece::Text(text) | Piece::Layout(text) => text,
            Piece::Name | Piece::Key(_) => word,
            Piece::Id => "0",
        }))
    }
}
