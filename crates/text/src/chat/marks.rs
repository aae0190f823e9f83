//! Keeps a client's text from becoming the tokens that mark turns.
//!
//! A template's output is one string, in which nobody can tell who wrote what. So a client's strings go in with a
//! tag after each character that could start a mark, and a mark that comes out with a tag in it is only text.
//! Tags are Unicode's noncharacters, and none reaches the tokenizer.

use std::collections::BTreeSet;

use aho_corasick::AhoCorasick;
use serde_json::Value;
use surefoot_core::{Error, Result};

use crate::Tokenizer;

/// The character before this is a client's.
const TAG: char = '\u{fdd0}';
/// The character after this is text, though it is one of these.
const ESCAPE: char = '\u{fdd1}';
/// Stands for nothing. It hides a true mark from a template that would cut at it, or a name from one that would skip it.
pub(super) const JOINER: char = '\u{fdd2}';
/// Two of these stand around the number of an [`Insertion`].
const ANCHOR: char = '\u{fdd3}';
/// The prompt ends here.
const END: char = '\u{fdd4}';
/// Follows a text that is to be continued. The space shows whether the template trims that text.
pub(super) const CUT: &str = "\u{fdd4} ";
/// An image's place in a content, until a template is given that. A client's text has an [`ESCAPE`] between the two.
#[cfg(all(feature = "images", not(target_family = "wasm")))]
pub(super) const IMAGE: &str = "\u{fdd2}\u{fdd3}";

/// Templates must pass these on as they are.
pub(crate) fn is_tag(character: char) -> bool {
    matches!(character, TAG | ESCAPE | JOINER | ANCHOR | END)
}

/// Which characters get a tag.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    /// The first of each whole name. Other text looks the same to a template as it does under transformers.
    Names,
    /// Any that could start a mark, since a template may join strings or take parts out of them.
    Starts,
}

/// The special tokens, and the other added ones that a template writes.
pub(super) struct Marks {
    ids: BTreeSet<u32>,
    names: AhoCorasick,
    starts: Vec<char>,
}

/// Vocabularies also gain ordinary words and runs of blanks, which a template has by chance.
fn looks_like_mark(name: &str) -> bool {
    let is_word = name.chars().all(|it| it.is_alphanumeric() || it.is_whitespace() || "_-'▁".contains(it));
    !is_word || name.chars().filter(|it| it.is_uppercase()).count() > 1 && !name.contains(char::is_lowercase)
}

impl Marks {
    /// `written` has all that the template is known to write.
    pub fn new(tokenizer: &Tokenizer, written: &str) -> Result<Self> {
        let is_mark = |&(id, name): &(u32, &str)| {
            !name.trim().is_empty()
                && (tokenizer.is_control(id) || looks_like_mark(name) && written.contains(name))
        };
        let (ids, names): (_, Vec<_>) =
            tokenizer.added_tokens().filter(is_mark).map(|(id, name)| (id, name.trim())).unzip();
        let starts = Vec::from_iter(BTreeSet::from_iter(names.iter().filter_map(|name| name.chars().next())));
        let names = AhoCorasick::new(names)
            .map_err(|error| Error::internal("cannot index the special tokens", error.to_string()))?;
        Ok(Self { ids, names, starts })
    }

    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub fn has(&self, token: u32) -> bool {
        self.ids.contains(&token)
    }

    pub fn tag(&self, text: &str, reach: Reach) -> String {
        let names = (reach == Reach::Names).then(|| self.names.find_overlapping_iter(text));
        let names: BTreeSet<_> = names.into_iter().flatten().map(|found| found.start()).collect();
        let (mut tagged, mut done) = (String::with_capacity(text.len()), 0);
        for (at, found) in text.match_indices(|it| is_tag(it) || self.starts.contains(&it)) {
            let is_tagged =
                found.starts_with(&self.starts[..]) && (reach == Reach::Starts || names.contains(&at));
            tagged.push_str(&text[done..at]);
            tagged.extend(found.starts_with(is_tag).then_some(ESCAPE));
            tagged.push_str(found);
            tagged.extend(is_tagged.then_some(TAG));
            done = at + found.len();
        }
        tagged.push_str(&text[done..]);
        tagged
    }

    /// For a role or a key, which templates put between brackets of their own: `<|user|>` is meant to be a mark.
    pub fn tag_name(&self, name: &str, reach: Reach) -> String {
        let mut tagged = self.tag(name, reach);
        let is_usual = name.chars().all(|it| it.is_alphanumeric() || "_-$".contains(it));
        if let Some(first) =
            tagged.chars().next().filter(|&it| reach == Reach::Starts && !is_usual && !is_tag(it))
        {
            tagged.insert(first.len_utf8(), TAG);
        }
        tagged
    }

    pub fn tag_json(&self, value: &Value, reach: Reach) -> Value {
        let field = |(key, value): (&String, _)| (self.tag_name(key, reach), self.tag_json(value, reach));
        match value {
            Value::String(text) => self.tag(text, reach).into(),
            Value::Array(items) => items.iter().map(|item| self.tag_json(item, reach)).collect(),
            Value::Object(fields) => fields.iter().map(field).collect(),
            other => other.clone(),
        }
    }

    pub fn encode(&self, tokenizer: &Tokenizer, rendered: &Rendered) -> Result<Vec<u32>> {
        let tagged_in = |found: aho_corasick::Match| {
            let next = rendered.tagged.get(rendered.tagged.partition_point(|&at| at < found.start()));
            next.copied().filter(|&at| at < found.end())
        };
        let mut plain: Vec<_> =
            self.names.find_overlapping_iter(&rendered.text).filter_map(tagged_in).collect();
        let is_mark = |id| self.ids.contains(&id);
        #[cfg(all(feature = "images", not(target_family = "wasm")))]
        let is_mark = |id| is_mark(id) || rendered.typed.iter().any(|(typed, _)| *typed == id);
        #[cfg(all(feature = "images", not(target_family = "wasm")))]
        plain.extend(rendered.typed.iter().flat_map(|(_, places)| places));
        plain.sort_unstable();
        tokenizer.encode_with_plain(&rendered.text, &plain, &is_mark)
    }

    /// How many of the `tokens` of `rendered` lie within its first `bytes`, give or take one. Only what follows the
    /// last mark in there is tokenized again.
    pub fn count(
        &self,
        tokenizer: &Tokenizer,
        rendered: &Rendered,
        tokens: &[u32],
        bytes: usize,
    ) -> Result<usize> {
        let (mut counted, mut start) = (0, 0);
        for (index, &token) in tokens.iter().enumerate().filter(|(_, token)| self.ids.contains(token)) {
            let name = tokenizer.name(token).unwrap_or_default();
            let mut places = rendered.text[start..bytes].match_indices(name.trim()).map(|(at, _)| start + at);
            let Some(at) = places.find(|at| rendered.tagged.binary_search(at).is_err()) else { break };
            (counted, start) = (index + 1, at + name.trim().len());
        }
        let tagged = rendered.tagged.iter().filter(|at| (start..bytes).contains(at)).map(|at| at - start);
        let rest = Rendered::of(rendered.text[start..bytes].into(), tagged.collect());
        Ok(counted + self.encode(tokenizer, &rest)?.len())
    }
}

/// A mark that a template does not recognize, and the tokenizer does.
pub(super) fn disguised(mark: &str) -> String {
    mark.chars().flat_map(|character| [character, JOINER]).collect()
}

/// The text beside a call, for a template that would drop it or put it after the result.
#[derive(PartialEq)]
pub(super) struct Insertion {
    /// With its tags.
    pub text: String,
    /// What the template writes between the text's place and the [`anchor`] at the start of the tool's name.
    pub lead: String,
}

pub(super) fn anchor(insertion: usize) -> String {
    format!("{ANCHOR}{insertion}{ANCHOR}")
}

/// A template's output without its tags.
pub(super) struct Rendered {
    pub text: String,
    /// The offsets of the characters that had one, in order.
    tagged: Vec<usize>,
    /// The tokens of images' expansions that are not among the [`Marks`], and where a client has typed their names.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    typed: Vec<(u32, Vec<usize>)>,
}

impl Rendered {
    fn of(text: String, tagged: Vec<usize>) -> Self {
        Self {
            text,
            tagged,
            #[cfg(all(feature = "images", not(target_family = "wasm")))]
            typed: vec![],
        }
    }

    /// Also says whether it ends at a [`CUT`].
    pub fn new(output: String, insertions: &[Insertion]) -> (Self, bool) {
        if !output.contains(is_tag) {
            return (Self::of(output, vec![]), false);
        }
        let mut rendered = Self::of(String::with_capacity(output.len()), vec![]);
        let is_cut = rendered.append(&output, insertions);
        (rendered, is_cut)
    }

    fn append(&mut self, output: &str, insertions: &[Insertion]) -> bool {
        let (mut characters, mut inserted) = (output.chars(), 0);
        while let Some(character) = characters.next() {
            match character {
                TAG => self.tagged.extend(self.text.char_indices().next_back().map(|(at, _)| at)),
                ESCAPE => self.text.extend(characters.next()),
                JOINER => {}
                ANCHOR => {
                    let number: String = characters.by_ref().take_while(|&it| it != ANCHOR).collect();
                    let next = insertions.get(inserted).filter(|_| number.parse() == Ok(inserted));
                    if let Some(Insertion { text, lead }) = next.filter(|it| self.text.ends_with(&it.lead)) {
                        self.truncate(self.text.len() - lead.len());
                        self.append(text, &[]);
                        self.text.push_str(lead);
                        inserted += 1;
                    }
                }
                END => {
                    if characters.next() != Some(' ') {
                        self.truncate(self.text.trim_end().len());
                    }
                    return true;
                }
                _ => self.text.push(character),
            }
        }
        false
    }

    fn truncate(&mut self, bytes: usize) {
        self.text.truncate(bytes);
        self.tagged.truncate(self.tagged.partition_point(|&at| at < bytes));
    }

    /// Whether the template itself wrote `mark` last, but for blanks.
    pub fn ends_with(&self, mark: &str) -> bool {
        let before = self.text.trim_end().strip_suffix(mark);
        before.is_some_and(|before| self.tagged.last().is_none_or(|&at| at < before.len()))
    }
}

#[cfg(all(feature = "images", not(target_family = "wasm")))]
impl Rendered {
    /// The offsets at which the template itself wrote `mark`.
    pub fn untagged(&self, mark: &str) -> Vec<usize> {
        let tags_before = |end: usize| self.tagged.partition_point(|&at| at < end);
        let places = self.text.match_indices(mark).map(|(at, _)| at);
        places.filter(|&at| tags_before(at) == tags_before(at + mark.len())).collect()
    }

    /// The same, with each of `texts` in place of the `bytes` at its offset. Outside those texts, the names of the tokens
    /// that are `unlisted` stay text.
    pub fn replaced<'a>(
        &self,
        bytes: usize,
        texts: Vec<(usize, &str)>,
        unlisted: impl Iterator<Item = (u32, &'a str)>,
    ) -> Self {
        // The start of each stretch that stays, before and after.
        let (mut text, mut starts, mut done) = (String::new(), vec![(0, 0)], 0);
        for &(at, new) in &texts {
            text.extend([&self.text[done..at], new]);
            done = at + bytes;
            starts.push((done, text.len()));
        }
        text += &self.text[done..];
        let moved = |at: usize| {
            let (old, new) = starts[starts.partition_point(|&(old, _)| old <= at) - 1];
            new + at - old
        };
        let stays = |at: &usize| texts.binary_search_by_key(at, |&(at, _)| at).is_err();
        let places =
            |name| self.text.match_indices(name).map(|(at, _)| at).filter(stays).map(moved).collect();
        let typed = unlisted.map(|(id, name)| (id, places(name))).collect();
        Self { text, tagged: self.tagged.iter().copied().map(moved).collect(), typed }
    }
}
