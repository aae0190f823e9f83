//! sentence-transformers' files, as its versions 1 to 6 write them. Each setting is followed or refused.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use surefoot_core::{Activation, Result};
use surefoot_files::location::is_plain_name;
use surefoot_files::message::{quoted, unsupported};
use surefoot_files::tensor::Extent;

use super::conventions::{Conventions, Pooling};
use super::encoder::Stage;
use super::files::Files;
use super::tensors::Tensors;
use crate::checks::unsupported_value;
use crate::config::Config;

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
        let fix =
            "Use a model of a Transformer in its own folder, then Pooling, then any Dense and Normalize.";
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

/// The pooling and the stages that follow it. Sets [`Conventions::pools_prompt`].
pub(super) fn head(
    files: &mut Files,
    modules: &[Module],
    conventions: &mut Conventions,
    extent: Extent,
) -> Result<(Pooling, Vec<Stage>)> {
    let (mut pooling, mut stages) = (None, vec![]);
    for module in modules {
        let file = format!("{}/config.json", module.path);
        match module.kind() {
            Some("Pooling") if pooling.is_none() => {
                let config = files.required(&file)?;
                conventions.pools_prompt = config.flag("include_prompt")?.unwrap_or(true);
                pooling = Some(pooling_mode(&config)?);
            }
            Some("Dense") if pooling.is_some() => {
                let config = files.required(&file)?;
                let tensors = Tensors::new(&module.path, files.tensors(&module.path, extent)?);
                stages.push(dense(&config, tensors)?);
            }
            Some("Normalize") if pooling.is_some() => {
                check_routing(&files.settings(&file)?)?;
                stages.push(Stage::Normalize);
            }
            // It does nothing outside training.
            Some("Dropout") => {}
            _ => return Err(module.refusal()),
        }
    }
    let none =
        || unsupported(MODULES, "it lists no Pooling", "Use a model that gives one vector for a text.");
    Ok((pooling.ok_or_else(none)?, stages))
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
fn check_routing(config: &Config) -> Result<()> {
    let keys = ["module_input_name", "module_output_name"];
    keys.iter().try_for_each(|key| config.refuse_other_than(key, &["sentence_embedding"]))
}

/// The name of a class in `torch.nn`, such as `Tanh`.
pub(super) fn torch_class(path: &str) -> Option<&str> {
    path.strip_prefix("torch.nn.")?.rsplit('.').next()
}

fn dense(config: &Config, mut tensors: Tensors) -> Result<Stage> {
    check_routing(config)?;
    config.refuse_flags(&["use_residual"])?;
    let path = config.text("activation_function")?.unwrap_or("torch.nn.Tanh");
    let activation = match torch_class(path) {
        Some("Identity") => None,
        Some("Tanh") => Some(Activation::Tanh),
        Some("GELU") => Some(Activation::GeluErf),
        Some("SiLU") => Some(Activation::Silu),
        _ => {
            let fix = "Use a model with Identity, Tanh, GELU or SiLU.";
            return Err(unsupported_value(config.file, "activation_function", path, fix));
        }
    };
    let shape =
        [config.required("out_features", Config::size)?, config.required("in_features", Config::size)?];
    let affine = tensors.affine("dense", "linear", &shape, config.flag("bias")?.unwrap_or(true))?;
    Ok(Stage::Dense(Box::new(affine), activation))
}

/// How texts are given to a model that has positions for `context` tokens. `words` has its tokenizer.
pub(super) fn conventions(files: &Files, words: &Files, context: usize) -> Result<Conventions> {
    let mut transformer = files.settings(TRANSFORMER_SETTINGS[0])?;
    for file in &TRANSFORMER_SETTINGS[1..] {
        if transformer.values.is_empty() {
            transformer = files.settings(file)?;
        }
    }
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
        if let Some(name) =
            transformer.object(key)?.values.keys().find(|it| !HARMLESS_ARGUMENTS.contains(&it.as_str()))
        {
            return Err(transformer.refuse(&format!("{key}.{name}")));
        }
    }
    let keys = ["query_length", "document_length", "query_expansion", "tokenizer_name_or_path"];
    if let Some(key) = keys.into_iter().find(|key| transformer.get(key).is_some_and(|it| *it != json!({}))) {
        return Err(transformer.refuse(key));
    }
    let modalities = transformer.object("modality_config")?;
    let text = modalities.object("text")?;
    transformer.refuse_other_than("transformer_task", &["feature-extraction", "sequence-classification"])?;
    text.refuse_other_than("method_output_name", &["last_hidden_state", "logits"])?;
    // With this entry every text goes through the chat template.
    modalities.get("message").map_or(Ok(()), |_| Err(transformer.refuse("modality_config.message")))
}
