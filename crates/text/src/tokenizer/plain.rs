//! Tokenizes a text in which some names of added tokens are only text.

use std::cell::RefCell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use tokenizers::{Model, NormalizedString, OffsetReferential, OffsetType, PreTokenizer, Token};

use super::{Result, Tokenizer, cannot_tokenize, contained};

/// Takes a character's place while added tokens are looked for. It is one of Unicode's noncharacters.
const STAND_IN: char = '\u{fdef}';

/// A portion takes about a millisecond, so a thread pays for its start with so many.
const PORTIONS_A_THREAD: usize = 2;

const MOST_THREADS: usize = 16;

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
            portions.push((portion, start, within, OnceLock::new()));
            start += portion.len();
        }
        let encode = |portion, start: usize, within: &[usize]| {
            if within.is_empty() {
                return Ok(self.run(portion, false)?.get_ids().to_vec());
            }
            let is_plain = |at: usize| within.binary_search(&(start + at)).is_ok();
            let work = || self.run_hiding(portion, is_plain, is_mark).map_err(|error| error.to_string());
            contained(work).map_err(|why| cannot_tokenize(&why))
        };
        // With its prefix cached, tokenizing an agent's prompt on one thread takes longer than computing it on a GPU.
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some((portion, start, within, ids)) = portions.get(next.fetch_add(1, Relaxed)) {
                ids.get_or_init(|| encode(portion, *start, within));
            }
        };
        match (portions.len() / PORTIONS_A_THREAD).min(MOST_THREADS) {
            wanted @ 2.. if cfg!(not(target_family = "wasm")) => thread::scope(|scope| {
                for _ in 1..thread::available_parallelism().map_or(1, |cores| wanted.min(cores.get())) {
                    let _ = thread::Builder::new().name("surefoot-tokenize".into()).spawn_scoped(scope, work);
                }
                work();
            }),
            _ => work(),
        }
        let ids: Result<Vec<_>> = portions.into_iter().filter_map(|(.., ids)| ids.into_inner()).collect();
        Ok(ids?.concat())
    }

    /// The pipeline's own steps, with some characters hidden from the first.
    fn run_hiding(
        &self,
        text: &str,
        is_hidden: impl Fn(usize) -> bool,
        is_mark: &dyn Fn(u32) -> bool,
    ) -> tokenizers::Result<Vec<u32>> {
        let (pipeline, mut hidden) = (&self.0.pipeline, Vec::new());
        let hide = |(at, character)| {
            let hides = is_hidden(at) || character == STAND_IN;
            hidden.extend(hides.then_some(character));
            if hides { STAND_IN } else { character }
        };
        let text: String = text.char_indices().map(hide).collect();
        let mut pieces =
            pipeline.get_added_vocabulary().extract_and_normalize(pipeline.get_normalizer(), &text);

        let hidden = RefCell::new(hidden.into_iter());
        let show = |character| (character == STAND_IN).then(|| hidden.borrow_mut().next()).flatten();
        pieces.normalize(|piece| {
            piece.map(|character| show(character).unwrap_or(character));
            Ok(())
        })?;
        if hidden.into_inner().next().is_some() {
            return Err("its normalizer cannot keep the name of a special token as text".into());
        }
        pipeline.get_pre_tokenizer().map(|step| step.pre_tokenize(&mut pieces)).transpose()?;
        pieces.tokenize(|word| self.merge_short_of_marks(word, is_mark))?;
        let splits = pieces.get_splits(OffsetReferential::Original, OffsetType::None);
        Ok(splits.into_iter().flat_map(|(.., tokens)| tokens).flatten().map(|token| token.id).collect())
    }

    /// SentencePiece has its marks in the vocabulary too. One that turns up is spelt by its characters.
    fn merge_short_of_marks(
        &self,
        word: &NormalizedString,
        is_mark: &dyn Fn(u32) -> bool,
    ) -> tokenizers::Result<Vec<Token>> {
        let (model, word, mut tokens) = (self.0.pipeline.get_model(), word.get(), Vec::new());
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
