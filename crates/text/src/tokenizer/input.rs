//! An encoder's input: a text or a pair of texts, between its special tokens and within a limit.

use std::ops::Range;

use surefoot_core::{Error, ErrorKind, Result};
use tokenizers::{Encoding, Token};

use super::length::estimate;
use super::model::{Model, contained};
use super::splitting::Splitting;
use super::steps::{Pipeline, Steps, flatten};
use super::word_piece::WordPiece;
use super::{Tokenizer, cannot_tokenize};

/// How [`Tokenizer::encode_input`] works.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EncodeOptions {
    /// The most tokens, the special ones included. Of a pair, the longer text is cut first.
    pub limit: Option<usize>,
    /// Whether to work out [`Encoded::offsets`], which takes time.
    pub offsets: bool,
}

/// The tokens of one input.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Encoded {
    /// The tokens.
    pub ids: Vec<u32>,
    /// For each token, its row of the type embedding. BERT has 1 for the second text of a pair.
    pub type_ids: Vec<u32>,
    /// For each token, its bytes in its own text, or `0..0` for one that was added. Empty unless asked for.
    pub offsets: Vec<Range<usize>>,
    /// How many tokens were cut to keep within the limit.
    pub dropped: usize,
    /// The text was too long to be read to its end, so `dropped` is worked out from the part that was.
    pub is_estimate: bool,
}

/// One place in what the post-processor makes of a text or a pair.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    /// A special token, or one of [`PLACEHOLDERS`].
    id: u32,
    type_id: u32,
}

impl Slot {
    pub(super) fn is_special(&self) -> bool {
        !PLACEHOLDERS.contains(&self.id)
    }
}

/// The pipeline takes some 250 bytes of memory for each byte of text, so it gets about this many at a time.
pub(super) const PORTION_BYTES: usize = 4096;

/// Ids that no token has, which stand for the first and the second text.
const PLACEHOLDERS: [u32; 2] = [u32::MAX, u32::MAX - 1];

/// Finds out what the post-processor puts around a text, or around a pair.
pub(super) fn frame(pipeline: &Pipeline, pair: bool) -> Result<Vec<Slot>, String> {
    let text = |index: usize| {
        Encoding::from_tokens(vec![Token::new(PLACEHOLDERS[index], "a".to_owned(), (0, 1))], index as u32)
    };
    let framed = contained(|| pipeline.post_process(text(0), pair.then(|| text(1)), true))?;
    if PLACEHOLDERS[..=usize::from(pair)].iter().any(|id| !framed.get_ids().contains(id)) {
        return Err("its post-processor leaves a text out".to_owned());
    }
    let slots = framed.get_ids().iter().zip(framed.get_type_ids());
    Ok(slots.map(|(&id, &type_id)| Slot { id, type_id }).collect())
}

impl Tokenizer {
    /// What transformers gives for `tokenizer(text, pair, truncation=True, max_length=limit)`.
    pub fn encode_input(&self, text: &str, pair: Option<&str>, options: EncodeOptions) -> Result<Encoded> {
        let second = pair.map(|pair| self.encode_part(pair, options)).transpose()?;
        self.frame(&self.encode_part(text, options)?, second.as_ref(), options)
    }

    /// One text of an input, for [`Self::frame`]. Of a very long text only as much is read as the limit can keep.
    pub fn encode_part(&self, text: &str, options: EncodeOptions) -> Result<Encoded> {
        let needed = self.needed(text, options.limit.unwrap_or(usize::MAX), self.0.cuts_start)?;
        let (mut encoded, unread) = (self.bare(needed, options.offsets)?, text.len() - needed.len());
        if unread > 0 {
            (encoded.dropped, encoded.is_estimate) =
                (estimate(encoded.ids.len(), needed.len(), unread), true);
            let start = if self.0.cuts_start { unread } else { 0 };
            encoded.offsets.iter_mut().for_each(|range| *range = start + range.start..start + range.end);
        }
        Ok(encoded)
    }

    /// Puts the special tokens around a text or a pair, and cuts it to the limit.
    pub fn frame(
        &self,
        first: &Encoded,
        second: Option<&Encoded>,
        options: EncodeOptions,
    ) -> Result<Encoded> {
        let frame =
            self.0.frames[usize::from(second.is_some())].as_ref().map_err(|why| cannot_tokenize(why))?;
        let nothing = Encoded::default();
        let texts = [first, second.unwrap_or(&nothing)];
        let added = frame.iter().filter(|slot| slot.is_special()).count();
        let limit = options.limit.unwrap_or(usize::MAX);
        let room = limit.checked_sub(added).ok_or_else(|| {
            let why = format!("the limit is {limit} tokens, and the model adds {added} of its own");
            Error::new(ErrorKind::Usage, "cannot tokenize the text", why, "Raise the limit.")
        })?;
        let (lengths, whole) =
            (texts.map(|text| text.ids.len()), texts.map(|text| text.ids.len() + text.dropped));
        let shares = share(whole, room);
        let kept = [0, 1].map(|index| shares[index].min(lengths[index]));

        let (dropped, is_estimate) =
            (whole[0] - kept[0] + whole[1] - kept[1], texts.iter().any(|it| it.is_estimate));
        let mut encoded = Encoded { dropped, is_estimate, ..Encoded::default() };
        for slot in frame {
            if let Some(index) = PLACEHOLDERS.iter().position(|&id| id == slot.id) {
                let first = if self.0.cuts_start { lengths[index] - kept[index] } else { 0 };
                encoded.ids.extend(&texts[index].ids[first..][..kept[index]]);
                encoded.offsets.extend(texts[index].offsets.iter().skip(first).take(kept[index]).cloned());
            } else {
                encoded.ids.push(slot.id);
                encoded.offsets.extend(options.offsets.then_some(0..0));
            }
            encoded.type_ids.resize(encoded.ids.len(), slot.type_id);
        }
        Ok(encoded)
    }

    /// The ids of a text with nothing around it, and their offsets if those are wanted.
    pub(super) fn bare(&self, text: &str, offsets: bool) -> Result<Encoded> {
        if offsets {
            let encoding = self.run(text, true)?;
            let offsets = encoding.get_offsets().iter().map(|&(start, end)| start..end).collect();
            return Ok(Encoded { ids: encoding.get_ids().to_vec(), offsets, ..Encoded::default() });
        }
        let append = |text: &str, ids: &mut Vec<u32>| {
            self.run(text, false).map(|encoding| ids.extend(encoding.get_ids()))
        };
        if let (Some(short_cut), Model::WordPiece(model)) = (&self.0.short_cut, self.0.pipeline.get_model()) {
            return Ok(Encoded { ids: short_cut.encode(model, text, append)?, ..Encoded::default() });
        }
        let mut ids = Vec::new();
        self.portions(text).try_for_each(|portion| append(portion, &mut ids))?;
        Ok(Encoded { ids, ..Encoded::default() })
    }

    /// Parts of `text` whose tokens, joined, are its own.
    pub(super) fn portions<'a>(&self, mut rest: &'a str) -> impl Iterator<Item = &'a str> {
        let gap = |bytes: &[u8]| {
            bytes[1] == b' ' && bytes[0].is_ascii_alphabetic() && bytes[2].is_ascii_alphabetic()
        };
        std::iter::from_fn(move || {
            let later = rest.as_bytes().get(PORTION_BYTES..).filter(|_| self.0.has_words).unwrap_or_default();
            let portion;
            (portion, rest) =
                rest.split_at(later.windows(3).position(gap).map_or(rest.len(), |at| PORTION_BYTES + at + 1));
            Some(portion).filter(|portion| !portion.is_empty())
        })
    }

    /// Whether `ids` start and end with the special tokens that this tokenizer puts around every text.
    pub fn is_framed(&self, ids: &[u32]) -> bool {
        let frame = self.0.frames[0].as_deref().unwrap_or_default();
        let mut sides = frame.split(|slot| !slot.is_special()).map(|side| side.iter().map(|slot| slot.id));
        let [before, after] = [(); 2].map(|()| Vec::from_iter(sides.next().into_iter().flatten()));
        ids.strip_prefix(&before[..]).is_some_and(|rest| rest.ends_with(&after))
    }
}

/// How many tokens each of two texts keeps: the shorter up to half of the room, and the longer the rest.
fn share(lengths: [usize; 2], room: usize) -> [usize; 2] {
    let shorter = usize::from(lengths[1] < lengths[0]);
    let mut kept = [lengths[shorter].min(room / 2); 2];
    kept[1 - shorter] = lengths[1 - shorter].min(room - kept[shorter]);
    kept
}

/// What is needed to tokenize printable ASCII exactly as a BERT pipeline does. The pipeline tracks
/// the origin of every byte and makes a string of every word, which takes longer than a GPU takes to embed the text.
pub(super) struct ShortCut {
    pub(super) lowercase: bool,
    /// The first byte of each added token.
    openers: Vec<u8>,
}

impl ShortCut {
    /// `None` unless the pipeline treats each stretch between spaces by itself, in BERT's way.
    pub(super) fn of(pipeline: &Pipeline, steps: &Steps) -> Option<Self> {
        // Normalizing leaves a punctuation mark as it is, so such a token still shows by its first byte.
        let is_evident = |token: &tokenizers::AddedToken| {
            (!token.normalized || token.content.starts_with(|first: char| first.is_ascii_punctuation()))
                && !token.content.contains(char::is_whitespace)
        };
        let added = pipeline.get_added_vocabulary().get_added_tokens_decoder();
        let is_bert = steps.normalizer["type"] == "BertNormalizer"
            && steps.pre_tokenizer["type"] == "BertPreTokenizer"
            && added.values().all(is_evident);
        let mut openers: Vec<_> = added.values().filter_map(|token| token.content.bytes().next()).collect();
        openers.sort_unstable();
        openers.dedup();
        (is_bert && matches!(pipeline.get_model(), Model::WordPiece(_)))
            .then(|| Self { lowercase: steps.normalizer["lowercase"] == true, openers })
    }

    /// The ids of `text`. Each stretch that is not plain goes through `pipeline`.
    pub(super) fn encode<E>(
        &self,
        model: &WordPiece,
        text: &str,
        pipeline: impl Fn(&str, &mut Vec<u32>) -> Result<(), E>,
    ) -> Result<Vec<u32>, E> {
        let (mut ids, mut plain, mut scratch) =
            (Vec::with_capacity(text.len() / 4), String::new(), String::new());
        for stretch in text.split([' ', '\n', '\r', '\t']) {
            if !stretch.bytes().all(|byte| byte.is_ascii_graphic() && !self.openers.contains(&byte)) {
                pipeline(stretch, &mut ids)?;
                continue;
            }
            stretch.clone_into(&mut plain);
            if self.lowercase {
                plain.make_ascii_lowercase();
            }
            // Each punctuation mark is a word.
            let mut rest = plain.as_str();
            while !rest.is_empty() {
                let len = rest.bytes().position(|byte| byte.is_ascii_punctuation()).unwrap_or(rest.len());
                let (word, after) = rest.split_at(len.max(1));
                model.spell(word, &mut scratch, &mut ids);
                rest = after;
            }
        }
        Ok(ids)
    }
}

/// The pipeline's splitting, if a text can be cut before any space between two letters, and its parts tokenized alone.
pub(super) fn splitting(pipeline: &Pipeline, steps: &Steps) -> Option<&'static Splitting> {
    let cutters = flatten(&steps.pre_tokenizer);
    let bridges = |token: &tokenizers::AddedToken| {
        let is_letter = |character: char| character.is_ascii_alphabetic();
        let text = &token.content;
        (text.contains(' ') && text.contains(is_letter))
            || (token.rstrip && text.ends_with(is_letter))
            || (token.single_word && text.starts_with(' '))
    };
    let is_plain = flatten(&steps.normalizer).iter().all(|step| step["type"] == "NFC")
        && !pipeline.get_added_vocabulary().get_added_tokens_decoder().values().any(bridges);
    Splitting::of_steps(&cutters).next().filter(|_| is_plain)
}
