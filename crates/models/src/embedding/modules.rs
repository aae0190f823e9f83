//! sentence-transformers' files, as its versions 1 to 6 write them. Each setting is followed or refused.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use surefoot_core::{Activation, NormKind, Result};
use surefoot_files::location::is_plain_name;
use surefoot_files::message::{quoted, unsupported};
use surefoot_files::tensor::Extent;

use super::conventions::{Conventions, Pooling};
use super::files::Files;
use super::spec::{NATIVE, Nonlinearity};
use super::stages::Stage;
use super::tensors::Tensors;
use crate::checks::unsupported_value;
use crate::config::Config;
use crate::spec::Norm;

pub(crate) const MODULES: &str = "modules.json";
pub(crate) const MODEL_SETTINGS: &str = "config_sentence_transformers.json";

/// The names under which the first module's settings have been saved.
pub(crate) const TRANSFORMER_SETTINGS: [&str; 7] = [
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_distilbert_config.json",
    "sentence_camembert_config.json",
    "sentence_albert_config.json",
    "sentence_xlm-roberta_config.json",
    "sentence_xlnet_config.json",
];

/// Arguments for transformers that change how it loads or computes, and not what.
const HARMLESS_ARGUMENTS: [&str; 7] = [
    "trust_remote_code",
    "dtype",
    "torch_dtype",
    "attn_implementation",
    "device_map",
    "add_pooling_layer",
    "use_safetensors",
];

/// Each pooling mode: its name, the flag that stood for it in older files, and what it is here.
const POOLING_MODES: [(&str, &str, Option<Pooling>); 6] = [
    ("cls", "pooling_mode_cls_token", Some(Pooling::First)),
    ("max", "pooling_mode_max_tokens", Some(Pooling::Max)),
    ("mean", "pooling_mode_mean_tokens", Some(Pooling::Mean)),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", None),
    ("weightedmean", "pooling_mode_weightedmean_tokens", None),
    ("lasttoken", "pooling_mode_lasttoken", Some(Pooling::Last)),
];

/// PyTorch's usual one, which the LayerNorm module has.
const NORM_EPSILON: f32 = 1e-5;

/// An entry of modules.json.
#[derive(Deserialize)]
pub(super) struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

impl Module {
    /// Its class without the package, if it is one of sentence-transformers' own dense modules.
    fn kind(&self) -> Option<&str> {
        let inside = self.class.strip_prefix("sentence_transformers.")?;
        inside.rsplit('.').next().filter(|_| !inside.starts_with("sparse_encoder"))
    }

    fn refusal(&self) -> surefoot_core::Error {
        let why = format!(
            "it lists {} in {}, which is not supported there",
            quoted(&self.class),
            quoted(&self.path)
        );
        let fix = "Use a model of a Transformer in its own folder, then Pooling, then any Dense, LayerNorm and Normalize.";
        unsupported(MODULES, why, fix)
    }
}

/// The modules after the transformer, which must come first.
pub(super) fn after_transformer(files: &Files) -> Result<Option<Vec<Module>>> {
    let listed: Option<Vec<Module>> = files.contents().json(MODULES)?;
    let Some(mut modules) = listed.filter(|modules| !modules.is_empty()) else {
        return Ok(None);
    };
    let first = modules.remove(0);
    if first.kind() != Some("Transformer") || !matches!(first.path.as_str(), "" | ".") {
        return Err(first.refusal());
    }
    match modules.iter().find(|module| !is_plain_name(&module.path)) {
        Some(module) => Err(module.refusal()),
        None => Ok(Some(modules)),
    }
}

/// If the one module is a LogitScore, takes it. Gives the token whose logit is the score, and any that counts against.
pub(super) fn take_logit_score(
    files: &Files,
    modules: &mut Option<Vec<Module>>,
) -> Result<Option<(usize, Option<usize>)>> {
    let is_one =
        |modules: &mut Vec<Module>| matches!(&modules[..], [module] if module.kind() == Some("LogitScore"));
    let Some(listed) = modules.take_if(is_one) else { return Ok(None) };
    let file = format!("{}/config.json", listed[0].path);
    let config = files.required(&file)?;
    config.refuse_other_than("module_input_name", &["causal_logits"])?;
    Ok(Some((config.required("true_token_id", Config::size)?, config.size("false_token_id")?)))
}

/// Gives the pooling, and adds the `stages` that follow it. Sets [`Conventions::pools_prompt`].
pub(super) fn head(
    files: &mut Files,
    modules: &[Module],
    conventions: &mut Conventions,
    stages: &mut Vec<Stage>,
    extent: Extent,
) -> Result<Pooling> {
    let mut pooling = None;
    for (at, module) in modules.iter().enumerate() {
        let file = format!("{}/config.json", module.path);
        match module.kind() {
            Some("Pooling") if pooling.is_none() => {
                let config = files.required(&file)?;
                conventions.pools_prompt = config.flag("include_prompt")?.unwrap_or(true);
                pooling = Some(pooling_mode(&config)?);
            }
            Some("Dense") if pooling.is_some() => {
                let config = files.required(&file)?;
                let tensors = Tensors::new(&module.path, files.tensors(&module.path, extent)?, None);
                // A cross-encoder's last module gives its score.
                check_routing(&config, at + 1 == modules.len())?;
                stages.push(dense(&config, tensors)?);
            }
            Some("LayerNorm") if NATIVE && pooling.is_some() => {
                let width = files.required(&file)?.required("dimension", Config::size)?;
                let mut tensors = Tensors::new(&module.path, files.tensors(&module.path, extent)?, None);
                let norm = Norm::new(NormKind::Layer, NORM_EPSILON);
                stages.push(Stage::Norm(tensors.module(None, "norm", &[width], true)?.into(), norm));
            }
            Some("Normalize") if pooling.is_some() => {
                check_routing(&files.settings(&file)?, false)?;
                stages.push(Stage::Normalize);
            }
            // It does nothing outside training.
            Some("Dropout") => {}
            _ => return Err(module.refusal()),
        }
    }
    let none =
        || unsupported(MODULES, "it lists no Pooling", "Use a model that gives one vector for a text.");
    pooling.ok_or_else(none)
}

fn pooling_mode(config: &Config) -> Result<Pooling> {
    let mut modes = vec![];
    match config.get("pooling_mode") {
        Some(Value::String(mode)) => modes.push(mode.as_str()),
        Some(_) => modes = config.required("pooling_mode", Config::texts)?,
        None => {
            for (mode, flag, _) in POOLING_MODES {
                modes.extend(config.flag(flag)?.filter(|&set| set).map(|_| mode));
            }
        }
    }
    let known = match modes.as_slice() {
        [] => Some(Pooling::Mean),
        [mode] => POOLING_MODES.iter().find(|(name, ..)| name == mode).and_then(|&(.., pooling)| pooling),
        _ => None,
    };
    known.ok_or_else(|| {
        let why = format!("it pools by {}, which is not supported", quoted(&modes.join(" and ")));
        unsupported(config.file, why, "Use a model with one of cls, max, mean and lasttoken.")
    })
}

/// Refuses a module that works on anything but the pooled vector.
fn check_routing(config: &Config, may_score: bool) -> Result<()> {
    const NAMES: [&str; 2] = ["sentence_embedding", "scores"];
    config.refuse_other_than("module_input_name", &NAMES[..1])?;
    config.refuse_other_than("module_output_name", &NAMES[..=usize::from(may_score)])
}

/// The name of a class in `torch.nn`, such as `Tanh`.
fn torch_class(path: &str) -> Option<&str> {
    path.strip_prefix("torch.nn.")?.rsplit('.').next()
}

fn dense(config: &Config, mut tensors: Tensors) -> Result<Stage> {
    config.refuse_flags(&["use_residual"])?;
    let path = config.text("activation_function")?.unwrap_or("torch.nn.Tanh");
    let activation = match torch_class(path) {
        Some("Identity") => None,
        Some("Tanh") => Some(Nonlinearity::Activation(Activation::Tanh)),
        Some("GELU") => Some(Nonlinearity::Activation(Activation::GeluErf)),
        Some("SiLU") => Some(Nonlinearity::Activation(Activation::Silu)),
        Some("ReLU") if NATIVE => Some(Nonlinearity::Relu),
        _ => {
            let fix = "Use a model with Identity, Tanh, GELU or SiLU.";
            return Err(unsupported_value(config.file, "activation_function", path, fix));
        }
    };
    let shape =
        [config.required("out_features", Config::size)?, config.required("in_features", Config::size)?];
    let affine = tensors.module(None, "linear", &shape, config.flag("bias")?.unwrap_or(true))?;
    Ok(Stage::Dense(Box::new(affine), activation))
}

/// A score's function has been saved in three places, of which the newest wins: the settings of the `model`.
pub(super) fn wants_sigmoid(config: &Config, model: &Config) -> Result<bool> {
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

/// Those of the first module.
pub(super) fn transformer_settings(files: &Files) -> Result<Config<'static>> {
    let mut transformer = files.settings(TRANSFORMER_SETTINGS[0])?;
    for file in &TRANSFORMER_SETTINGS[1..] {
        if transformer.values.is_empty() {
            transformer = files.settings(file)?;
        }
    }
    Ok(transformer)
}

/// Whether the texts of a model may go through its chat template, which must then be at hand.
#[cfg(all(feature = "hub", not(target_family = "wasm")))]
pub(crate) fn may_use_template(files: &Files) -> Result<bool> {
    let modalities = transformer_settings(files)?.object("modality_config")?;
    let is_qwen3 = files.settings("config.json")?.text("model_type")? == Some(super::verdict::QWEN3);
    Ok(modalities.get("message").is_some() || is_qwen3 && files.text(MODULES)?.is_none())
}

/// How texts are given to a model that has positions for `context` tokens. `words` has its tokenizer.
pub(super) fn conventions(files: &Files, words: &Files, context: usize) -> Result<Conventions> {
    let transformer = transformer_settings(files)?;
    refuse_other_inputs(&transformer)?;
    let stated = match transformer.size("max_seq_length")? {
        None => words.settings("tokenizer_config.json")?.size("model_max_length")?,
        stated => stated,
    };

    let model = files.settings(MODEL_SETTINGS)?;
    if let Some(kind) =
        model.text("model_type")?.filter(|kind| !["SentenceTransformer", "CrossEncoder"].contains(kind))
    {
        let fix = "Use a SentenceTransformer or a CrossEncoder.";
        return Err(unsupported_value(model.file, "model_type", kind, fix));
    }
    let listed = model.object("prompts")?;
    let mut prompts = BTreeMap::new();
    for name in listed.values.keys() {
        prompts.insert(name.clone(), listed.text(name)?.unwrap_or_default().to_owned());
    }
    let default_prompt = model.text("default_prompt_name")?.map(|name| {
        let unknown = || model.wrong(format!("its default prompt {} is not among its prompts", quoted(name)));
        prompts.get(name).cloned().ok_or_else(unknown)
    });
    Ok(Conventions {
        max_tokens: stated.filter(|&stated| stated > 0).map_or(context, |stated| stated.min(context)),
        lower_case: transformer.is_true("do_lower_case")?,
        default_prompt: default_prompt.transpose()?.unwrap_or_default(),
        prompts,
        dimensions: model.size("truncate_dim")?.filter(|&dimensions| dimensions > 0),
        ..Conventions::plain(context)
    })
}

/// Refuses settings that would give the transformer other tokens or weights, or take another of its outputs.
fn refuse_other_inputs(transformer: &Config) -> Result<()> {
    for key in [
        "model_args",
        "model_kwargs",
        "config_args",
        "config_kwargs",
        "tokenizer_args",
        "processor_kwargs",
        "processing_kwargs",
    ] {
        let is_followed = |name: &str| {
            HARMLESS_ARGUMENTS.contains(&name) || (key, name) == ("processing_kwargs", "chat_template")
        };
        if let Some(name) = transformer.object(key)?.values.keys().find(|name| !is_followed(name)) {
            return Err(transformer.refuse(&format!("{key}.{name}")));
        }
    }
    let keys = ["query_length", "document_length", "query_expansion", "tokenizer_name_or_path"];
    if let Some(key) = keys.into_iter().find(|key| transformer.get(key).is_some_and(|it| *it != json!({}))) {
        return Err(transformer.refuse(key));
    }
    let modalities = transformer.object("modality_config")?;
    let text = modalities.object("text")?;
    let tasks = ["feature-extraction", "sequence-classification", "text-generation"];
    transformer.refuse_other_than("transformer_task", &tasks)?;
    text.refuse_other_than("method_output_name", &["last_hidden_state", "logits"])?;
    // With this entry every text goes through the chat template.
    let message = modalities.get("message").filter(|_| !NATIVE);
    message.map_or(Ok(()), |_| Err(transformer.refuse("modality_config.message")))
}
