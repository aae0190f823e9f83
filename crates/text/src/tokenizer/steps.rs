//! The steps around a tokenizer's model, in the JSON of the `tokenizers` crate.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper};

use super::character_map;
use super::model::{Model, contained};
use super::word_piece::CONTINUES;

/// A model with all of its steps.
pub(super) type Pipeline = tokenizers::TokenizerImpl<
    Model,
    NormalizerWrapper,
    PreTokenizerWrapper,
    PostProcessorWrapper,
    DecoderWrapper,
>;

/// How a vocabulary writes the bytes of its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Spelling {
    /// GPT-2's way: one printable character for each byte.
    Bytes,
    /// SentencePiece's way: `▁` for a space, and `<0x0A>` for a lone byte.
    Pieces {
        /// A space is put before each text when it is encoded.
        dummy_space: bool,
    },
    /// Known only to the tokenizer's own decoder, as with WordPiece.
    Other,
}

/// The steps around the model, as tokenizer.json writes them.
#[derive(Default)]
pub(super) struct Steps {
    pub(super) normalizer: Value,
    pub(super) pre_tokenizer: Value,
    pub(super) post_processor: Value,
    pub(super) decoder: Value,
    /// The ids, in order, of SentencePiece's user-defined pieces, if the pre-tokenizer is what keeps them whole.
    pub(super) user_defined: Vec<u32>,
}

pub(super) fn step<T: DeserializeOwned>(json: &Value, name: &str) -> Result<T, String> {
    let refusal = |error| {
        // Of a sequence, the step at fault is named.
        let faulty = flatten(json).into_iter().find(|&step| T::deserialize(step).is_err()).unwrap_or(json);
        format!("its {name} ({}) is not usable: {error}", faulty["type"].as_str().unwrap_or("no type"))
    };
    contained(|| T::deserialize(json).map_err(refusal))
}

/// The steps of a part of the pipeline in their order, with any `Sequence` opened out.
pub(super) fn flatten(part: &Value) -> Vec<&Value> {
    let lists = ["normalizers", "pretokenizers", "processors", "decoders"];
    match lists.iter().find_map(|key| part[key].as_array()) {
        Some(steps) => steps.iter().flat_map(flatten).collect(),
        None => Vec::from_iter((!part.is_null()).then_some(part)),
    }
}

impl Steps {
    pub(super) fn assemble(
        &self,
        model: Model,
        added: impl IntoIterator<Item = AddedToken>,
    ) -> Result<Pipeline, String> {
        if flatten(&self.normalizer).into_iter().any(character_map::is_damaged) {
            return Err("its character map is damaged".to_owned());
        }
        let mut pipeline = Pipeline::new(model);
        self.set_post_processor(&mut pipeline)?;
        pipeline
            .with_pre_tokenizer(step::<Option<PreTokenizerWrapper>>(&self.pre_tokenizer, "pre-tokenizer")?)
            .with_decoder(step::<Option<DecoderWrapper>>(&self.decoder, "decoder")?)
            .with_normalizer(step::<Option<NormalizerWrapper>>(&self.normalizer, "normalizer")?)
            .and_then(|pipeline| pipeline.add_tokens(added))
            .map_err(|error| error.to_string())?;
        Ok(pipeline)
    }

    pub(super) fn set_post_processor(&self, pipeline: &mut Pipeline) -> Result<(), String> {
        self.check_templates()?;
        let processor: Option<PostProcessorWrapper> = step(&self.post_processor, "post-processor")?;
        pipeline.with_post_processor(processor);
        Ok(())
    }

    pub(super) fn prepends_in_normalizer(&self) -> bool {
        flatten(&self.normalizer).iter().any(|step| step["type"] == "Prepend")
    }

    /// The crate does not check that a template's pieces exist until it indexes them.
    fn check_templates(&self) -> Result<(), String> {
        for processor in flatten(&self.post_processor) {
            let pieces =
                |form| processor[form].as_array().into_iter().flatten().map(move |piece| (form, piece));
            for (form, piece) in pieces("single").chain(pieces("pair")) {
                let special = piece["SpecialToken"]["id"].as_str();
                if special.map_or(form == "single" && piece["Sequence"]["id"] != "A", |name| {
                    processor["special_tokens"][name].is_null()
                }) {
                    return Err(format!("its post-processor uses {piece}, which it does not define"));
                }
            }
        }
        Ok(())
    }

    pub(super) fn spelling(&self) -> Spelling {
        let decoders = flatten(&self.decoder);
        let is_space_mark = |step: &&Value| step["replacement"] == "▁" || step["pattern"]["String"] == "▁";
        let encoders = [flatten(&self.normalizer), flatten(&self.pre_tokenizer)].concat();
        if decoders.iter().any(is_space_mark) {
            let prepends = |step: &&Value| {
                step["prepend"] == "▁"
                    || (step["type"] == "Metaspace"
                        && step["prepend_scheme"] != "never"
                        && step["add_prefix_space"] != false)
            };
            Spelling::Pieces { dummy_space: encoders.iter().any(prepends) }
        } else if decoders.iter().chain(&encoders).any(|step| step["type"] == "ByteLevel") {
            Spelling::Bytes
        } else {
            Spelling::Other
        }
    }
}

/// Byte-level BPE's steps. With no `split`, words are as in GPT-2.
pub(super) fn byte_level(split: Option<Value>, adds_space: bool) -> Steps {
    let bytes = json!({
        "type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": true, "use_regex": split.is_none(),
    });
    let cutters: Vec<_> = split.into_iter().chain([bytes.clone()]).collect();
    Steps {
        pre_tokenizer: json!({"type": "Sequence", "pretokenizers": cutters}),
        decoder: bytes,
        ..Steps::default()
    }
}

/// BERT's steps around the model, without a post-processor.
pub(super) fn bert(lowercase: bool, strip_accents: Option<bool>) -> Steps {
    Steps {
        normalizer: json!({
            "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
            "lowercase": lowercase, "strip_accents": strip_accents,
        }),
        pre_tokenizer: json!({"type": "BertPreTokenizer"}),
        decoder: json!({"type": "WordPiece", "prefix": CONTINUES, "cleanup": true}),
        ..Steps::default()
    }
}

/// No steps but the decoder that marks a vocabulary as SentencePiece's.
pub(super) fn pieces() -> Steps {
    Steps {
        decoder: json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "}),
        ..Steps::default()
    }
}

/// The normalizer that writes spaces as SentencePiece does.
pub(super) fn mark_spaces() -> Value {
    json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})
}

/// The normalizer that puts such a space before a text.
pub(super) fn prepend_space() -> Value {
    json!({"type": "Prepend", "prepend": "▁"})
}

/// The pre-tokenizer that does both, the second as `prepend_scheme` says.
pub(super) fn metaspace(prepend_scheme: &str, split: bool) -> Value {
    json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": split})
}

/// How the second text of a pair follows the first.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pair {
    /// Directly, and with a type of its own.
    Bert,
    /// After one more closing token.
    Roberta,
    /// With all that the first has around it, and a type of its own.
    Twice,
}

/// The post-processor that puts these ids before and after a text.
pub(super) fn surround(before: Option<u32>, after: Option<u32>, pair: Pair) -> Value {
    let pieces = |names: &[(&str, bool)]| -> Vec<Value> {
        let piece = |&(name, second): &(&str, bool)| {
            let fields = json!({"id": name, "type_id": u8::from(second && pair != Pair::Roberta)});
            match name {
                "bos" => before.map(|_| json!({"SpecialToken": fields})),
                "eos" => after.map(|_| json!({"SpecialToken": fields})),
                _ => Some(json!({"Sequence": fields})),
            }
        };
        names.iter().filter_map(piece).collect()
    };
    let single = pieces(&[("bos", false), ("A", false), ("eos", false)]);
    let opening = if pair == Pair::Twice { "bos" } else { "eos" };
    let second = pieces(&[(opening, true), ("B", true), ("eos", true)][usize::from(pair == Pair::Bert)..]);
    let token = |name, id: Option<u32>| json!({"id": name, "ids": [id.unwrap_or(0)], "tokens": [name]});
    let pair = [single.clone(), second].concat();
    json!({
        "type": "TemplateProcessing", "single": single, "pair": pair,
        "special_tokens": {"bos": token("bos", before), "eos": token("eos", after)},
    })
}
