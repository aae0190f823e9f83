//! From a GGUF file to an [`Embedding`].

use surefoot_core::{Problem, Result};
use surefoot_files::StoredTensor;
use surefoot_files::gguf::{Gguf, Metadata};
use surefoot_files::message::{quoted, unsupported};
use surefoot_files::tensor::Extent;
use surefoot_text::Tokenizer;

use super::conventions::{Conventions, Pooling};
use super::encoder::{Encoder, SEGMENTS};
use super::modules::{self, MODEL_SETTINGS};
use super::spec::NATIVE;
use super::stages::{SCORE, Stage, classifier};
use super::task::{architecture, pooling_type};
use super::tensors::Tensors;
use super::{
    Body, Embedding, Lexicon, Task, assume_pooling, check_decoder, kept, supported, untrained, verdict,
};
use crate::Checkpoint;
use crate::families::EncoderFamily;
use crate::gguf_keys::CAUSAL;
use crate::gguf_keys::read::Keys;

/// EmbeddingGemma's two Dense modules, as llama.cpp and as Ollama name them.
pub(super) const DENSE: [[&str; 2]; 2] = [["dense_2", "dense_3"], ["dense.0", "dense.1"]];

/// A file that Surefoot wrote keeps sentence-transformers' settings. From any other, vectors are normalized and an
/// encoder's scores are not squashed, as in llama.cpp.
pub(super) fn read(gguf: Gguf, wanted: Option<Task>) -> Result<Embedding> {
    let metadata = gguf.metadata.clone();
    let (name, mut warnings) = (metadata.file().to_owned(), vec![]);
    let task = match Task::of_gguf(&gguf)? {
        Task::Rerank => Task::Rerank,
        Task::Generate
            if NATIVE && wanted == Some(Task::Rerank) && architecture(&metadata)? == verdict::QWEN3 =>
        {
            warnings.push(untrained(&name));
            Task::Rerank
        }
        _ => Task::Embed,
    };
    let mut kept = kept::files(&metadata)?;
    let listed = kept.as_ref().map(modules::after_transformer).transpose()?.flatten();
    let listed = listed.filter(|modules| !modules.is_empty());
    let has_head = task == Task::Rerank && listed.is_none();
    let (body, mut stages) = match EncoderFamily::of_gguf(&metadata)? {
        Some(family) => encoder(family, &metadata, gguf.tensors, has_head, &mut warnings)?,
        None => {
            check_decoder(&name, architecture(&metadata)?, NATIVE || task != Task::Rerank)?;
            decoder(gguf, has_head)?
        }
    };
    let mut conventions = Conventions::plain(body.context());
    match &kept {
        Some(files) => {
            conventions = modules::conventions(files, files, body.context())?;
            let settings = files.settings(MODEL_SETTINGS)?;
            conventions.sigmoid = task == Task::Rerank && modules::wants_sigmoid(&settings, &settings)?;
            conventions.template = metadata.string(kept::TEMPLATE)?.map(str::to_owned);
            // Its own list of modules says whether it has any more.
            warnings.retain(|warning| *warning != no_dense(&name));
        }
        None if task == Task::Embed => stages.push(Stage::Normalize),
        None if NATIVE && matches!(body, Body::Decoder(_)) => {
            let usual = (architecture(&metadata)? == verdict::QWEN3).then(verdict::qwen3_form);
            let form = metadata.string(verdict::FORM_KEY)?.map(str::to_owned).or(usual);
            (conventions.template, conventions.sigmoid) = (form.as_deref().map(verdict::template_of), true);
        }
        None => {}
    }
    let pooling = match (kept.as_mut().zip(listed), pooling_type(&metadata)?) {
        (Some((files, listed)), _) => {
            modules::head(files, &listed, &mut conventions, &mut stages, Extent::Whole)?
        }
        _ if has_head => body.scored_row(),
        (_, 0) => assume_pooling(&name, &body, &mut warnings),
        (_, 1) => Pooling::Mean,
        (_, 2) => Pooling::First,
        (_, 3) => Pooling::Last,
        (_, code) => {
            return Err(unsupported(&name, format!("its pooling_type, {code}, is unknown"), supported()));
        }
    };
    let lexicon = Lexicon::Gguf(metadata);
    Ok(Embedding { name, task, body, pooling, stages, conventions, modules: kept, lexicon, warnings })
}

fn encoder(
    family: &'static EncoderFamily,
    metadata: &Metadata,
    tensors: Vec<StoredTensor>,
    has_head: bool,
    warnings: &mut Vec<Problem>,
) -> Result<(Body, Vec<Stage>)> {
    let (name, architecture) = (metadata.file(), architecture(metadata)?);
    let mut tensors = Tensors::new(name, tensors, None);
    let segments =
        tensors.shape(None, SEGMENTS).map_or(0, |shape| if let &[rows, _] = shape { rows } else { 1 });
    let mut keys = Keys::new(metadata, &mut tensors.by_name, architecture, surefoot_core::Pairing::Halves);
    if keys.boolean(CAUSAL)? == Some(true) {
        return Err(keys.refuse(CAUSAL));
    }
    keys.pass_over(CAUSAL);
    let spec = (family.from_gguf)(&mut keys, segments)?;
    keys.refuse_settings().and_then(|()| spec.check(name))?;
    let encoder = Encoder::take(family, spec, &mut tensors)?;
    let mut stages = vec![];
    if has_head {
        if !tensors.has(None, "cls") {
            let why = "it lacks the pooler that its scores were trained with, which the converter drops";
            return Err(unsupported(name, why, "Use the model's safetensors files."));
        }
        stages = classifier(name, &mut tensors, &encoder.spec)?;
    } else if NATIVE && family.has_dense {
        for part in DENSE.into_iter().flatten() {
            if let Some(&[rows, cols]) = tensors.shape(None, part) {
                stages.push(Stage::Dense(tensors.module(None, part, &[rows, cols], false)?.into(), None));
            }
        }
        warnings.extend(stages.is_empty().then(|| no_dense(name)));
    }
    // In GGUF the tensors define the model, so one that is left over means other arithmetic. The converter keeps some
    // of a masked language model's head.
    if let Some(unused) = tensors.left().find(|name| has_head || !name.starts_with("cls.")) {
        let why = format!("a {architecture} model has no use for the tensor {}", quoted(unused));
        return Err(unsupported(name, why, supported()));
    }
    Ok((Body::Encoder(Box::new(encoder)), stages))
}

fn no_dense(name: &str) -> Problem {
    Problem::new(
        "the vectors may not be those of sentence-transformers",
        format!("{name} has no Dense modules, and EmbeddingGemma has two"),
        "Use a file that was converted with --sentence-transformers-dense-modules, or the model's safetensors.",
    )
}

fn decoder(mut gguf: Gguf, has_head: bool) -> Result<(Body, Vec<Stage>)> {
    if !(NATIVE && has_head) {
        return Ok((Body::Decoder(Box::new(Checkpoint::from_gguf(gguf)?)), vec![]));
    }
    let metadata = gguf.metadata.clone();
    let place = gguf.tensors.iter().position(|tensor| tensor.name() == format!("{SCORE}.weight"));
    let head = place.map(|at| gguf.tensors.remove(at));
    let labels = metadata.strings(&format!("{}.classifier.output_labels", architecture(&metadata)?))?;
    let checkpoint = Checkpoint::from_gguf(gguf)?;
    let stage = match head {
        Some(head) => verdict::of_head(&checkpoint, &head, labels.as_deref() == Some(&["yes", "no"]))?,
        None => {
            let answers = verdict::answers(metadata.file(), &Tokenizer::from_gguf(&metadata)?)?;
            verdict::of_logits(&checkpoint, answers)?
        }
    };
    Ok((Body::Decoder(Box::new(checkpoint)), vec![stage]))
}
