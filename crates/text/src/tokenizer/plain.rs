//! Tokenizes a text in which some names of added tokens are only text.

use std::cell::RefCell;

use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Token};

use super::words::{Merged, Words};
use super::{Result, Tokenizer, cannot_tokenize, contained};
use crate::beside::beside;

/// Takes a character's place while added tokens are looked for. It is one of Unicode's noncharacters.
const STAND_IN: char = '\u{fdef}';

/// From this length on, the [quick way](super::words) pays for compiling its pattern, and a thread for its start.
pub(crate) const LONG_BYTES: usize = 16 << 10;

/// Each thread merges the common words again, so more would gain little.
const MOST_THREADS: usize = 4;

/// Some of a text with where it starts, and the offsets in the whole text of its characters that are plain.
type Portion<'a> = (&'a str, usize, &'a [usize]);

impl Tokenizer {
    /// The ids of `text`, with nothing around it. The characters at the rising offsets `plain` are part of
    /// no added token. `is_mark` tells the tokens that merging must not arrive at either.
    pub(crate) fn encode_with_plain(
        &self,
        text: &str,
        mut plain: &[usize],
        is_mark: &(dyn Fn(u32) -> bool + Sync),
    ) -> Result<Vec<u32>> {
        let (mut portions, mut start) = (Vec::new(), 0);
        for portion in self.portions(text) {
            let within;
            (within, plain) = plain.split_at(plain.partition_point(|&at| at < start + portion.len()));
            portions.push((portion, start, within));
            start += portion.len();
        }
        let is_quick = text.len() >= LONG_BYTES;
        let threads = (text.len() / LONG_BYTES).min(MOST_THREADS);
        self.encode_portions(&portions, self.0.words.as_ref().filter(|_| is_quick), threads, is_mark)
    }

    fn encode_portions(
        &self,
        portions: &[Portion<'_>],
        words: Option<&Words>,
        threads: usize,
        is_mark: &(dyn Fn(u32) -> bool + Sync),
    ) -> Result<Vec<u32>> {
        if cfg!(not(target_family = "wasm")) && threads.min(portions.len()) > 1 {
            let (first, second) = portions.split_at(portions.len() / 2);
            let half = |portions| self.encode_portions(portions, words, threads / 2, is_mark);
            let (first, second) = beside(true, || half(first), || half(second));
            return Ok([first?, second?].concat());
        }
        // A browser's module has no room for the quick way.
        let words = words.filter(|_| cfg!(not(target_family = "wasm")));
        let (mut ids, mut merged) = (Vec::new(), Merged::default());
        let merge = |word: &str| self.merge_short_of_marks(word, is_mark);
        for &(portion, start, within) in portions {
            let work = || -> tokenizers::Result<()> {
                let mut pieces = self.find_added(portion, within.iter().map(|at| at - start))?;
                if words.is_none() {
                    self.0
                        .pipeline
                        .get_pre_tokenizer()
                        .map(|step| step.pre_tokenize(&mut pieces))
                        .transpose()?;
                    pieces.tokenize(|word| merge(word.get()))?;
                }
                for (piece, _, tokens) in pieces.get_splits(OffsetReferential::Original, OffsetType::None) {
                    match (tokens, words) {
                        (None, Some(words)) => {
                            words.split(piece, |word| merged.append(word, &mut ids, merge))?
                        }
                        _ => ids.extend(tokens.iter().flatten().map(|token| token.id)),
                    }
                }
                Ok(())
            };
            match (within, words) {
                ([], None) => ids.extend(self.run(portion, false)?.get_ids()),
                _ => contained(work).map_err(|why| cannot_tokenize(&why))?,
            }
        }
        Ok(ids)
    }

    /// The pipeline's first step, from which the characters at the rising offsets `plain` are hidden.
    fn find_added(
        &self,
        text: &str,
        plain: impl Iterator<Item = usize>,
    ) -> tokenizers::Result<PreTokenizedString> {
        let (pipeline, mut plain, mut hidden) = (&self.0.pipeline, plain.peekable(), Vec::new());
        let find =
            |text| pipeline.get_added_vocabulary().extract_and_normalize(pipeline.get_normalizer(), text);
        if plain.peek().is_none() {
            return Ok(find(text));
        }
        let hide = |(at, character)| {
            let is_plain = std::iter::from_fn(|| plain.next_if(|&next| next <= at)).last() == Some(at);
            let hides = is_plain || character == STAND_IN;
            hidden.extend(hides.then_some(character));
            if hides { STAND_IN } else { character }
        };
        let text: String = text.char_indices().map(hide).collect();
        let mut pieces = find(&text);

        let hidden = RefCell::new(hidden.into_iter());
        let show = |character| (character == STAND_IN).then(|| hidden.borrow_mut().next()).flatten();
        pieces.normalize(|piece| {
            piece.map(|character| show(character).unwrap_or(character));
            Ok(())
        })?;
        if hidden.into_inner().next().is_some() {
            return Err("its normalizer cannot keep the name of a special token as text".into());
        }
        Ok(pieces)
    }

    /// SentencePiece has its marks in the vocabulary too. One that turns up is spelt by its characters.
    fn merge_short_of_marks(
        &self,
        word: &str,
        is_mark: &dyn Fn(u32) -> bool,
    ) -> tokenizers::Result<Vec<Token>> {
        let (model, mut tokens) = (self.0.pipeline.get_model(), Vec::new());
        for token in model.tokenize(word)? {
            let text = word.get(token.offsets.0..token.offsets.1);
            // The unknown token is a mark too, and stands for other text than its name.
            match text.filter(|&text| is_mark(token.id) && self.name(token.id).as_deref() == Some(text)) {
                Some(name) => {
                    for character in name.chars() {
                        tokens.extend(model.tokenize(character.encode_utf8(&mut [0; 4]))?);
                    }
                }
                None => tokens.push(token),
            }
        }
        Ok(tokens)
    }

    /// The id and the name of each added token.
    pub(crate) fn added_tokens(&self) -> impl Iterator<Item = (u32, &str)> {
        let added = self.0.pipeline.get_added_vocabulary().get_added_tokens_decoder();
        added.iter().map(|(&id, token)| (id, token.content.as_str()))
    }
}
