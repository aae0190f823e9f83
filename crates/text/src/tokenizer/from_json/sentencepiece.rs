//! Reads SentencePiece's model, a protocol buffer. Only the fields that bear on a text's ids are declared.

use std::collections::HashSet;

use prost::Message;
use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::added::{Added, Listed};
use super::bpe::{self, Tie};
use super::class::{Class, flag};
use super::{Config, Draft, Steps, steps};
use crate::tokenizer::from_gguf::kind;
use crate::tokenizer::merger::Merger;
use crate::tokenizer::model::Model;
use crate::tokenizer::vocabulary::{MOST_TOKENS, Vocabulary};
use crate::tokenizer::{character_map, names, splitting};

const UNIGRAM: i32 = 1;
const BPE: i32 = 2;
/// The trainer's own limit is 512 characters. Unigram's table takes a level of the stack for each byte.
const LONGEST_PIECE: usize = 2048;

#[derive(Message)]
pub(super) struct ModelProto {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer: TrainerSpec,
    #[prost(message, required, tag = "3")]
    normalizer: NormalizerSpec,
}

#[derive(Clone, Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    /// GGUF took its types of token from here.
    #[prost(int32, optional, tag = "3", default = "1")]
    kind: Option<i32>,
}

#[derive(Message)]
struct TrainerSpec {
    #[prost(int32, optional, tag = "3", default = "1")]
    model_type: Option<i32>,
    #[prost(bool, tag = "24")]
    treat_whitespace_as_suffix: bool,
    #[prost(bool, tag = "35")]
    byte_fallback: bool,
    #[prost(int32, optional, tag = "41", default = "1")]
    bos_id: Option<i32>,
    #[prost(int32, optional, tag = "42", default = "2")]
    eos_id: Option<i32>,
    #[prost(string, optional, tag = "45", default = "<unk>")]
    unk_piece: Option<String>,
    #[prost(string, optional, tag = "46", default = "<s>")]
    bos_piece: Option<String>,
    #[prost(string, optional, tag = "47", default = "</s>")]
    eos_piece: Option<String>,
}

#[derive(PartialEq, Message)]
struct NormalizerSpec {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(bytes = "vec", tag = "2")]
    precompiled_charsmap: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    add_dummy_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    remove_extra_whitespaces: Option<bool>,
    #[prost(bool, optional, tag = "5", default = "true")]
    escape_whitespaces: Option<bool>,
}

pub(super) fn parse(bytes: &[u8]) -> Result<ModelProto, String> {
    let model = ModelProto::decode(bytes).map_err(|error| {
        format!("it is no whole SentencePiece model ({error}), and no list of tiktoken's")
    })?;
    let is_unsound =
        |piece: &Piece| !(1..=LONGEST_PIECE).contains(&piece.text.len()) || !piece.score.is_finite();
    // The normalizer's settings come last.
    if model.pieces.is_empty() || model.normalizer == NormalizerSpec::default() {
        Err("it is cut short".to_owned())
    } else if model.pieces.len() > MOST_TOKENS {
        Err(format!("it has {} tokens, and the limit is {MOST_TOKENS}", model.pieces.len()))
    } else if let Some(id) = model.pieces.iter().position(is_unsound) {
        Err(format!("its piece {id} is empty, is longer than {LONGEST_PIECE} bytes or has no finite score"))
    } else if ![UNIGRAM, BPE].contains(&model.trainer.model_type()) {
        Err(format!("its model_type, {}, is neither Unigram nor BPE", model.trainer.model_type()))
    } else if model.trainer.treat_whitespace_as_suffix || !model.normalizer.escape_whitespaces() {
        Err("its treat_whitespace_as_suffix or its escape_whitespaces is not supported".to_owned())
    } else {
        Ok(model)
    }
}

impl ModelProto {
    /// The tokens for the parts that the other files leave open.
    pub(super) fn usual_tokens(&self) -> Vec<(&str, &str)> {
        let trainer = &self.trainer;
        let parts = [
            ("bos_token", trainer.bos_piece(), trainer.bos_id() >= 0),
            ("eos_token", trainer.eos_piece(), trainer.eos_id() >= 0),
            ("unk_token", trainer.unk_piece(), true),
        ];
        parts.into_iter().filter(|part| part.2).map(|(part, text, _)| (part, text)).collect()
    }

    pub(super) fn into_draft(mut self, config: &Config, listed: &Listed) -> Result<Draft, String> {
        let (class, is_bpe) = (Class::of(config), self.trainer.model_type() == BPE);
        // These two classes find user-defined pieces as added tokens, and let them take part in merges.
        let adds_user_pieces = is_bpe && matches!(class, Class::Llama | Class::Gemma);
        if class == Class::XlmRoberta {
            self.number_as_fairseq(config);
        } else if is_bpe && !adds_user_pieces {
            self.rename(listed);
        }
        let of_kind = |wanted| (0_u32..).zip(&self.pieces).filter(move |(_, piece)| piece.kind() == wanted);
        let user_pieces = || of_kind(kind::USER_DEFINED);
        let added =
            of_kind(kind::CONTROL).chain(user_pieces().filter(|_| adds_user_pieces)).map(|(id, piece)| {
                let token =
                    AddedToken::from(piece.text.as_str(), piece.kind() == kind::CONTROL).normalized(false);
                Added { id: Some(id), token }
            });
        let unknown = of_kind(kind::UNKNOWN).next().ok_or("it has no piece for unknown text")?.0;
        let mut steps = self.steps(config, user_pieces().map(|(_, piece)| piece.text.as_str()).collect());
        steps.user_defined = user_pieces().map(|(id, _)| id).collect();

        let model = if is_bpe && class != Class::XlmRoberta {
            let vocabulary = Vocabulary::of((0..).zip(self.pieces.iter().map(|piece| &piece.text)))?;
            let piece = |id: u32| &self.pieces[id as usize];
            let merges = |id| {
                piece(id).kind() == kind::NORMAL
                    || (adds_user_pieces && piece(id).kind() == kind::USER_DEFINED)
            };
            let mut order: Vec<_> = (0..self.pieces.len() as u32).collect();
            // Adding zero makes -0 into +0.
            order.sort_by(|&a, &b| (piece(b).score + 0.0).total_cmp(&(piece(a).score + 0.0)));
            Model::Merger(Box::new(Merger {
                rule: bpe::merges_by_rank(&vocabulary, order, merges, Tie::ShorterLeft)?,
                vocabulary,
                whole_words: !steps.user_defined.is_empty(),
                byte_fallback: self.trainer.byte_fallback,
                unknown: Some(unknown),
                fuse_unknown: true,
            }))
        } else {
            let pieces = self.pieces.iter().map(|piece| (piece.text.as_str(), piece.score));
            let falls_back = self.trainer.byte_fallback && class != Class::XlmRoberta;
            Model::unigram(pieces, Some(unknown as usize), falls_back)?
        };
        Ok(Draft { added: added.collect(), ..Draft::new(model, steps) })
    }

    /// XLM-RoBERTa has four tokens in the place of SentencePiece's first three, and its mask at the end.
    fn number_as_fairseq(&mut self, config: &Config) {
        let piece = |part, kind| {
            let text = names::token(config, part).unwrap_or(part).to_owned();
            Piece { text, score: 0.0, kind: Some(kind) }
        };
        let first = ["bos_token", "pad_token", "eos_token"].map(|part| piece(part, kind::NORMAL));
        let replaced = ..self.pieces.len().min(3);
        self.pieces.splice(replaced, first.into_iter().chain([piece("unk_token", kind::UNKNOWN)]));
        self.pieces.push(piece("mask_token", kind::NORMAL));
    }

    /// Fine-tunes give spare pieces names of their own, in tokenizer_config.json alone.
    fn rename(&mut self, Listed(listed): &Listed) {
        let kept = (0..).zip(&self.pieces).filter(|(id, _)| !listed.contains_key(id));
        let kept: HashSet<_> = kept.map(|(_, piece)| piece.text.as_str()).collect();
        let renamed: Vec<_> =
            listed.iter().filter(|(_, token)| !kept.contains(token.content.as_str())).collect();
        for (&id, token) in renamed {
            if let Some(piece) = self.pieces.get_mut(id as usize) {
                piece.text.clone_from(&token.content);
            }
        }
    }

    /// SentencePiece's own steps. `whole` are the pieces that are never cut or merged.
    fn steps(&self, config: &Config, mut whole: Vec<&str>) -> Steps {
        let spec = &self.normalizer;
        let replace =
            |pattern, content| json!({"type": "Replace", "pattern": {"Regex": pattern}, "content": content});
        let (mut normalizers, mut cutters) = (Vec::<Value>::new(), Vec::new());
        if !spec.precompiled_charsmap.is_empty() {
            normalizers.push(character_map::to_json(&spec.precompiled_charsmap));
        }
        if spec.remove_extra_whitespaces() {
            normalizers.extend([replace(r"\A +| +\z", ""), replace(" {2,}", " ")]);
        }
        normalizers.push(steps::mark_spaces());
        // The older way puts a space after each special token too.
        let is_legacy = !config.contains_key("legacy") || flag(config, "legacy") == Some(true);
        match (spec.add_dummy_prefix(), is_legacy) {
            (true, true) => normalizers.push(steps::prepend_space()),
            (true, false) => cutters.push(steps::metaspace("first", false)),
            (false, _) => {}
        }
        if !whole.is_empty() {
            whole.sort_by_key(|piece| std::cmp::Reverse(piece.len()));
            cutters
                .push(splitting::split(&whole.into_iter().map(regex::escape).collect::<Vec<_>>().join("|")));
        }
        Steps {
            normalizer: json!({"type": "Sequence", "normalizers": normalizers}),
            pre_tokenizer: json!({"type": "Sequence", "pretokenizers": cutters}),
            ..steps::pieces()
        }
    }
}
