//! From a model's files to an [`Embedding`].

use surefoot_core::{Activation, Problem, Result};
use surefoot_files::Location;
use surefoot_files::folder::CONFIG;
use surefoot_files::gguf::Gguf;
use surefoot_files::message::{quoted, unsupported};
use surefoot_files::tensor::Extent;

use super::conventions::{Conventions, Pooling};
use super::encoder::{Encoder, Naming, Stage};
use super::files::Files;
use super::modules::{self, MODEL_SETTINGS, torch_class};
use super::spec::{ARCHITECTURE, EncoderSpec};
use super::task::{architecture, pooling_type};
use super::tensors::Tensors;
use super::{Body, Embedding, Lexicon, Task};
use crate::adapter::require_model;
use crate::config::Config;
use crate::families::{ENCODERS, EncoderFamily, parse_config};
use crate::parameter::Part;
use crate::{Checkpoint, Family, Spec, folder_warnings};

/// How the names start of tensors that play no part in a text's vector: heads for other tasks, and
/// saved constants.
const SPARE: [&str; 7] = [
    "pooler.",
    "cls.",
    "lm_head.",
    "classifier.",
    "qa_outputs.",
    "embeddings.position_ids",
    "embeddings.token_type_ids",
];

pub(super) fn read(mut files: Files, base: Option<Location>, extent: Extent) -> Result<Embedding> {
    let embedding = match files.gguf(extent)? {
        Some(gguf) => from_gguf(gguf)?,
        None => from_transformers(files, base.map(Files::Disk), extent)?,
    };
    if matches!(embedding.body, Body::Decoder(_)) && embedding.pooling != Pooling::Last {
        let why = "it is a decoder that does not pool by its last token, which is not supported";
        return Err(unsupported(&embedding.name, why, supported()));
    }
    embedding.build(1, None).and(Ok(embedding))
}

fn supported() -> String {
    let names = Vec::from_iter(ENCODERS.iter().map(|family| family.name));
    format!("Use a {} model, or to embed, a decoder such as Qwen3-Embedding.", names.join(", "))
}

/// Refuses a type of model that is not an encoder, unless it is a decoder that is to embed.
fn check_decoder(file: &str, kind: &str, task: Task) -> Result<()> {
    let is_known =
        |family: &Family| [family.name, family.architecture].iter().any(|name| kind.starts_with(name));
    let why = match task {
        Task::Rerank => format!("it scores with a {} model, which is not supported", quoted(kind)),
        _ if Family::all().any(is_known) => return Ok(()),
        _ => format!("it is a {} model, which is not supported", quoted(kind)),
    };
    Err(unsupported(file, why, supported()))
}

/// What sentence-transformers does with a model that it did not train.
fn assume_pooling(name: &str, body: &Body, warnings: &mut Vec<Problem>) -> Pooling {
    let (pooling, how) = match body {
        Body::Encoder(_) => (Pooling::Mean, "the mean of its tokens"),
        Body::Decoder(_) => (Pooling::Last, "its last token"),
    };
    warnings.push(Problem::new(
        format!("a text's vector is {how}"),
        format!("{name} does not say how to pool, so it may not have been trained to embed"),
        "For good vectors use an embedding model, with its modules.json.",
    ));
    pooling
}

/// `base` has the configuration and the weights where `files` hold an adapter alone.
fn from_transformers(mut files: Files, mut base: Option<Files>, extent: Extent) -> Result<Embedding> {
    if let (Files::Disk(location), None) = (&files, &base) {
        require_model(location)?;
    }
    let (name, adapter) = (files.name(), files.adapter()?);
    let mut warnings =
        Vec::from_iter((adapter.is_some() && base.is_none()).then(|| folder_warnings::adapter_notice(&name)));
    let (modules, config) =
        (modules::after_transformer(&files)?, base.as_ref().unwrap_or(&files).required(CONFIG)?);
    // A classifier's body may have been trained further to embed, and then Pooling follows it.
    let is_pooled = modules.as_ref().is_some_and(|modules| !modules.is_empty());
    let task = match Task::of_config(&config, &files, is_pooled)? {
        Task::Rerank if !is_pooled => Task::Rerank,
        _ => Task::Embed,
    };
    let kind = config.required("model_type", Config::text)?;
    let mut stages = vec![];
    let stored = base.as_mut().unwrap_or(&mut files);
    let body = if let Some(family) = EncoderFamily::named(kind) {
        let mut spec = EncoderSpec::from_config(family, &config)?;
        let adapter = adapter.map(|adapter| adapter.with_spare(&SPARE));
        let mut tensors = Tensors::new(&name, stored.tensors("", extent)?).with_adapter(adapter);
        if let Some(&[rows @ (1..), _]) = tensors.replaced_shape("embeddings.word_embeddings") {
            spec.vocabulary = rows;
        }
        let encoder = Encoder::take(spec, &mut tensors, Naming::Transformers)?;
        if task == Task::Rerank {
            stages = classifier(&name, &mut tensors, family.classifier, spec.hidden)?;
        }
        warnings.extend(tensors.finish_adapter()?);
        if let Some(unused) = tensors.left().find(|name| !SPARE.iter().any(|start| name.starts_with(start))) {
            let why = format!("this {kind} model has no use for the tensor {}", quoted(unused));
            let fix = "Check that config.json belongs to these weights.";
            warnings.push(Problem::new(format!("{name} does not match its configuration"), why, fix));
        }
        Body::Encoder(Box::new(encoder))
    } else {
        check_decoder(&name, kind, task)?;
        if config.flag("is_causal")? == Some(false) {
            return Err(config.refuse("is_causal"));
        }
        let (family, spec) = parse_config(stored.text(CONFIG)?.unwrap_or_default().as_bytes())?;
        // With no output matrix to find, it is as good as tied.
        let (spec, mut tensors) = (Spec { tied: true, ..spec }, stored.tensors("", extent)?);
        if tensors.iter().any(|tensor| tensor.name().contains(family.layout.module(Part::TokenEmbedding))) {
            tensors.retain(|tensor| !tensor.name().ends_with("lm_head.weight"));
        }
        let mut checkpoint = Checkpoint::from_transformers(&name, (family, spec), tensors, extent)?;
        if let Some(adapter) = adapter {
            checkpoint = checkpoint.with_own_adapter(adapter.with_spare(&["lm_head."]))?;
        }
        warnings.extend_from_slice(checkpoint.warnings());
        Body::Decoder(Box::new(checkpoint))
    };
    if let Files::Disk(location) = stored {
        warnings.extend(folder_warnings::warnings(location)?);
    }

    let words = base.filter(|_| !files.has_tokenizer());
    let mut conventions = modules::conventions(&files, words.as_ref().unwrap_or(&files), body.context())?;
    let pooling = match modules {
        _ if task == Task::Rerank => {
            conventions.sigmoid = wants_sigmoid(&config, &files.settings(MODEL_SETTINGS)?)?;
            Pooling::First
        }
        Some(modules) => {
            let pooling;
            (pooling, stages) = modules::head(&mut files, &modules, &mut conventions, extent)?;
            pooling
        }
        None => assume_pooling(&name, &body, &mut warnings),
    };
    let lexicon = Lexicon::Files(words.unwrap_or(files));
    Ok(Embedding { name, task, body, pooling, stages, conventions, lexicon, warnings })
}

/// A dense layer on the first token, and then one score.
fn classifier(
    file: &str,
    tensors: &mut Tensors,
    [dense, output]: [&str; 2],
    hidden: usize,
) -> Result<Vec<Stage>> {
    if let Some(&[labels @ (2..), _]) = tensors.shape(output) {
        let why = format!("it is a classifier with {labels} labels, and ranking needs one score");
        return Err(unsupported(file, why, "Use a cross-encoder that was trained to rank."));
    }
    let dense = tensors.affine("cls", dense, &[hidden, hidden], true)?;
    let output = tensors.affine("cls.output", output, &[1, hidden], true)?;
    Ok(vec![Stage::Dense(dense.into(), Some(Activation::Tanh)), Stage::Dense(output.into(), None)])
}

/// The function has been saved in three places, of which the newest wins.
fn wants_sigmoid(config: &Config, model: &Config) -> Result<bool> {
    let nested = config.object("sentence_transformers")?;
    let older = nested.text("activation_fn")?.or(config.text("sbert_ce_default_activation_function")?);
    let path = model.text("activation_fn")?.or(older).unwrap_or("torch.nn.Sigmoid");
    match torch_class(path) {
        Some("Sigmoid") => Ok(true),
        Some("Identity") => Ok(false),
        _ => {
            let why = format!("its scores pass through {}, which is not supported", quoted(path));
            Err(unsupported(config.file, why, "Use a model with Sigmoid or Identity."))
        }
    }
}

/// GGUF keeps the pooling and nothing else of sentence-transformers' files. Vectors are normalized
/// and scores are not squashed, as in llama.cpp.
fn from_gguf(gguf: Gguf) -> Result<Embedding> {
    let metadata = gguf.metadata.clone();
    let (name, mut warnings) = (metadata.file().to_owned(), vec![]);
    let task = if Task::of_gguf(&gguf)? == Task::Rerank { Task::Rerank } else { Task::Embed };
    let mut stages = vec![Stage::Normalize];
    let body = if architecture(&metadata)? == ARCHITECTURE {
        let mut tensors = Tensors::new(&name, gguf.tensors);
        let spec = EncoderSpec::from_gguf(&metadata, &tensors)?;
        let encoder = Encoder::take(spec, &mut tensors, Naming::Gguf)?;
        if task == Task::Rerank {
            if tensors.shape("cls").is_none() {
                let why = "it lacks the pooler that its scores were trained with, which the converter drops";
                return Err(unsupported(&name, why, "Use the model's safetensors files."));
            }
            stages = classifier(&name, &mut tensors, ["cls", "cls.output"], spec.hidden)?;
        }
        // In GGUF the tensors define the model, so one that is left over means other arithmetic.
        if let Some(unused) = tensors.left().next() {
            let why = format!("a bert model has no use for the tensor {}", quoted(unused));
            return Err(unsupported(&name, why, supported()));
        }
        Body::Encoder(Box::new(encoder))
    } else {
        check_decoder(&name, architecture(&metadata)?, task)?;
        Body::Decoder(Box::new(Checkpoint::from_gguf(gguf)?))
    };
    let pooling = match pooling_type(&metadata)? {
        _ if task == Task::Rerank => Pooling::First,
        0 => assume_pooling(&name, &body, &mut warnings),
        1 => Pooling::Mean,
        2 => Pooling::First,
        3 => Pooling::Last,
        code => return Err(unsupported(&name, format!("its pooling_type, {code}, is unknown"), supported())),
    };
    let (conventions, lexicon) = (Conventions::plain(body.context()), Lexicon::Gguf(metadata));
    Ok(Embedding { name, task, body, pooling, stages, conventions, lexicon, warnings })
}
