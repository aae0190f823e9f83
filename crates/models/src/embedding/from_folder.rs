//! From the files of transformers and sentence-transformers to an [`Embedding`].

use surefoot_core::{Problem, Result};
use surefoot_files::folder::CONFIG;
use surefoot_files::message::{quoted, unsupported};
use surefoot_files::tensor::Extent;

use super::conventions::Pooling;
use super::encoder::Encoder;
use super::files::Files;
use super::modules::{self, MODEL_SETTINGS};
use super::spec::NATIVE;
use super::stages::{Stage, classifier};
use super::task::{is_classifier, is_cross_encoder};
use super::tensors::Tensors;
use super::{Body, Embedding, Lexicon, Task, assume_pooling, check_decoder, template, untrained, verdict};
use crate::adapter::{Saved, require_model};
use crate::config::Config;
use crate::families::{EncoderFamily, parse_config};
use crate::parameter::Part;
use crate::view::MISMATCH;
use crate::{Checkpoint, Spec, folder_warnings};

/// How the names start of tensors that play no part in a text's vector: heads for other tasks, and
/// saved constants.
const SPARE: [&str; 11] = [
    "pooler.",
    "cls.",
    "lm_head.",
    "head.",
    "decoder.",
    "vocab_",
    "classifier.",
    "pre_classifier.",
    "qa_outputs.",
    "embeddings.position_ids",
    "embeddings.token_type_ids",
];

/// What a body is made from.
struct Source<'a> {
    name: &'a str,
    config: &'a Config<'a>,
    /// The files with the configuration and the weights.
    stored: &'a mut Files,
    adapter: Option<Saved>,
    extent: Extent,
    warnings: &'a mut Vec<Problem>,
}

/// Where a decoder's score comes from.
enum Scoring {
    /// It has none of its own.
    None,
    /// The matrix of a sequence classifier.
    Head,
    /// The logit of one token, less that of any other.
    Logits((usize, Option<usize>)),
}

/// `base` has the configuration and the weights where `files` hold an adapter alone. A `given` adapter takes the place
/// of one among the files.
pub(super) fn read(
    mut files: Files,
    mut base: Option<Files>,
    given: Option<Saved>,
    wanted: Option<Task>,
    extent: Extent,
) -> Result<Embedding> {
    if let (Files::Disk(location), None) = (&files, &base) {
        require_model(location)?;
    }
    let (name, own) = (files.name(), if given.is_none() { files.adapter()? } else { None });
    let mut warnings =
        Vec::from_iter((own.is_some() && base.is_none()).then(|| folder_warnings::adapter_notice(&name)));
    let (mut listed, config) =
        (modules::after_transformer(&files)?, base.as_ref().unwrap_or(&files).required(CONFIG)?);
    let logits = if NATIVE { modules::take_logit_score(&files, &mut listed)? } else { None };
    // A classifier's body may have been trained further to embed, and then Pooling follows it.
    let is_pooled = listed.as_ref().is_some_and(|modules| !modules.is_empty());
    let kind = config.required("model_type", Config::text)?;
    let is_qwen3 = NATIVE && kind == verdict::QWEN3;
    let task = match Task::of_config(&config, &files, is_pooled)? {
        Task::Rerank if !is_pooled || is_cross_encoder(&files)? => Task::Rerank,
        _ if logits.is_some() => Task::Rerank,
        Task::Generate if is_qwen3 && wanted == Some(Task::Rerank) => {
            warnings.push(untrained(&name));
            Task::Rerank
        }
        _ => Task::Embed,
    };
    let (has_head, family) = (task == Task::Rerank && !is_pooled, EncoderFamily::of_config(&config)?);
    let words = base.clone().filter(|_| !files.has_tokenizer());
    let scoring = match logits {
        _ if !NATIVE || !has_head || family.is_some() => Scoring::None,
        Some(tokens) => Scoring::Logits(tokens),
        None if is_classifier(&config)? => Scoring::Head,
        // Headers come without a tokenizer, and any token has the same size.
        None if extent == Extent::Header => Scoring::Logits((0, Some(0))),
        None => Scoring::Logits(verdict::answers(&name, &words.as_ref().unwrap_or(&files).tokenizer()?)?),
    };
    let stored = base.as_mut().unwrap_or(&mut files);
    let source = Source {
        name: &name,
        config: &config,
        stored,
        adapter: given.or(own),
        extent,
        warnings: &mut warnings,
    };
    let (body, mut stages) = match family {
        Some(family) => source.encoder(family, has_head)?,
        None => {
            check_decoder(&name, kind, task != Task::Rerank || is_qwen3 || logits.is_some())?;
            source.decoder(scoring)?
        }
    };
    if let Files::Disk(location) = stored {
        warnings.extend(folder_warnings::warnings(location)?);
    }

    let lexicon = words.as_ref().unwrap_or(&files);
    let mut conventions = modules::conventions(&files, lexicon, body.context())?;
    conventions.sigmoid =
        task == Task::Rerank && modules::wants_sigmoid(&config, &files.settings(MODEL_SETTINGS)?)?;
    if NATIVE && extent == Extent::Whole {
        conventions.template = input_template(&files, lexicon, is_qwen3 && task == Task::Rerank)?;
    }
    // Reading takes the modules' weights out of files in memory, which are never written again.
    let modules = (NATIVE && matches!(files, Files::Disk(_))).then(|| files.clone());
    let pooling: Pooling = match listed {
        _ if has_head => body.scored_row(),
        Some(listed) => modules::head(&mut files, &listed, &mut conventions, &mut stages, extent)?,
        None => assume_pooling(&name, &body, &mut warnings),
    };
    let lexicon = Lexicon::Files(words.unwrap_or(files));
    Ok(Embedding { name, task, body, pooling, stages, conventions, modules, lexicon, warnings })
}

/// The template that sentence-transformers was told to use. Qwen3-Reranker has its usual prompt unless it is told
/// otherwise, or if its template is the one for chats that it was first published with.
fn input_template(files: &Files, words: &Files, is_qwen3_reranker: bool) -> Result<Option<String>> {
    let transformer = modules::transformer_settings(files)?;
    let modalities = transformer.object("modality_config")?;
    let is_untold = is_qwen3_reranker && modalities.values.is_empty();
    if modalities.get("message").is_none() && !is_untold {
        return Ok(None);
    }
    let own = template::own(words, &transformer)?;
    if is_qwen3_reranker && own.as_deref().is_none_or(verdict::is_for_chats) {
        return Ok(Some(verdict::template_of(&verdict::qwen3_form())));
    }
    own.map(Some).ok_or_else(|| template::missing(&files.name()))
}

impl Source<'_> {
    fn encoder(self, family: &'static EncoderFamily, has_head: bool) -> Result<(Body, Vec<Stage>)> {
        let Self { name, config, .. } = self;
        config.refuse_other_files()?;
        let mut spec = (family.from_config)(&mut config.clone())?;
        spec.check(config.file)?;
        let adapter = self.adapter.map(|adapter| adapter.with_spare(&SPARE));
        let mut tensors =
            Tensors::new(name, self.stored.tensors("", self.extent)?, Some(family)).with_adapter(adapter);
        if let Some(&[rows @ (1..), _]) = tensors.replaced_shape(&tensors.stem(None, "token_embd")) {
            spec.stack.vocabulary = rows;
        }
        let encoder = Encoder::take(family, spec, &mut tensors)?;
        let stages = if has_head { classifier(name, &mut tensors, &encoder.spec)? } else { vec![] };
        self.warnings.extend(tensors.finish_adapter()?);
        if let Some(unused) = tensors.left().find(|name| !SPARE.iter().any(|start| name.starts_with(start))) {
            let why = format!("this {} model has no use for the tensor {}", family.name, quoted(unused));
            let fix = "Check that config.json belongs to these weights.";
            self.warnings.push(Problem::new(format!("{name} does not match its configuration"), why, fix));
        }
        Ok((Body::Encoder(Box::new(encoder)), stages))
    }

    fn decoder(self, scoring: Scoring) -> Result<(Body, Vec<Stage>)> {
        let Self { name, config, extent, .. } = self;
        if config.flag("is_causal")? == Some(false) {
            return Err(config.refuse("is_causal"));
        }
        let (mut text, mut head) = (self.stored.text(CONFIG)?.unwrap_or_default(), None);
        let mut tensors = self.stored.tensors("", extent)?;
        if NATIVE && matches!(scoring, Scoring::Head) {
            // Without its head, it is the bare model.
            text = text.replace("ForSequenceClassification", "Model");
            let place = tensors.iter().position(|tensor| tensor.name() == "score.weight");
            let place = place.ok_or_else(|| unsupported(name, "it has no tensor score.weight", MISMATCH))?;
            head = Some(tensors.remove(place));
        }
        let (family, spec) = parse_config(text.as_bytes())?;
        let has_logits = NATIVE && matches!(scoring, Scoring::Logits(_));
        // With no output matrix to find, it is as good as tied.
        let spec = Spec { tied: spec.tied || !has_logits, ..spec };
        let embedding = family.layout.module(Part::TokenEmbedding);
        if !has_logits && tensors.iter().any(|tensor| tensor.name().contains(embedding)) {
            tensors.retain(|tensor| !tensor.name().ends_with("lm_head.weight"));
        }
        let mut checkpoint = Checkpoint::from_transformers(name, (family, spec), tensors, extent)?;
        if let Some(adapter) = self.adapter {
            checkpoint = checkpoint.with_own_adapter(adapter.with_spare(if has_logits {
                &[]
            } else {
                &["lm_head."]
            }))?;
        }
        self.warnings.extend_from_slice(checkpoint.warnings());
        let stages = match (scoring, head) {
            (Scoring::Logits(tokens), _) if NATIVE => vec![verdict::of_logits(&checkpoint, tokens)?],
            (_, Some(head)) => vec![verdict::of_head(&checkpoint, &head, false)?],
            _ => vec![],
        };
        Ok((Body::Decoder(Box::new(checkpoint)), stages))
    }
}
