//! config.json, as transformers 4 and 5 write it and with the defaults that they assume.

mod rope;
mod settings;

use std::path::Path;

use serde_json::Value;
use surefoot_core::{ErrorKind, Result, setting};
use surefoot_files::message::{damaged, on_command_line, past_limit, quoted, shown, unsupported};
use surefoot_files::text_file::{self, present};

pub(crate) use self::settings::Settings;
use crate::family::inverse_root;
use crate::spec::{activation, unsupported_setting};
use crate::{Biases, Family, Spec};

const FILE: &str = "config.json";
const MOST_BYTES: u64 = 1 << 20;
const LAYER_TYPES: [&str; 2] = ["full_attention", "sliding_attention"];

/// Settings that are refused unless they are null, false or 0.
const NOT_IMPLEMENTED: [&str; 14] = [
    "add_cross_attention",
    "alibi",
    "attention_chunk_size",
    "attn_logit_softcapping",
    "clip_qkv",
    "final_logit_softcapping",
    "is_encoder_decoder",
    "lm_head_bias",
    "no_rope_layers",
    "num_local_experts",
    "per_layer_config",
    "rope_interleaved",
    "scale_attn_by_inverse_layer_idx",
    "use_bidirectional_attention",
];

/// The sizes that transformers assumes: those of [`SIZES`], with 0 where it works one out instead.
fn default_sizes(family: Family) -> [usize; 8] {
    match family {
        Family::Llama => [32_000, 4096, 11_008, 32, 32, 0, 0, 2048],
        Family::Mistral => [32_000, 4096, 14_336, 32, 32, 8, 0, 131_072],
        Family::Qwen2 => [151_936, 4096, 22_016, 32, 32, 32, 0, 32_768],
        Family::Qwen3 => [151_936, 4096, 22_016, 32, 32, 32, 128, 32_768],
        Family::Gemma3 => [262_208, 2304, 9216, 26, 8, 4, 256, 131_072],
        Family::Phi3 => [32_064, 3072, 8192, 32, 32, 0, 0, 4096],
        Family::Gpt2 => [50_257, 768, 0, 12, 12, 0, 0, 1024],
    }
}

/// The keys of the sizes, each with GPT-2's name for it.
const SIZES: [(&str, &str); 8] = [
    ("vocab_size", "vocab_size"),
    ("hidden_size", "n_embd"),
    ("intermediate_size", "n_inner"),
    ("num_hidden_layers", "n_layer"),
    ("num_attention_heads", "n_head"),
    ("num_key_value_heads", "num_key_value_heads"),
    ("head_dim", "head_dim"),
    ("max_position_embeddings", "n_positions"),
];

/// The spec in a folder's config.json.
pub(crate) fn read(folder: &Path) -> Result<Spec> {
    let path = folder.join(FILE);
    if !present(&path) {
        let (why, fix) = ("it has no config.json", "Put the model's config.json beside its weights.");
        return Err(unsupported(&shown(folder), why, fix));
    }
    parse(&path, &text_file::read(&path, MOST_BYTES, ErrorKind::Model)?)
}

impl Spec {
    /// The spec in the contents of a config.json.
    pub fn from_config(bytes: &[u8]) -> Result<Self> {
        if bytes.len() as u64 > MOST_BYTES {
            return Err(past_limit(FILE, "its size in bytes", bytes.len() as u64, MOST_BYTES));
        }
        parse(Path::new(FILE), &text_file::decode(bytes.to_vec()).map_err(|why| damaged(FILE, why))?)
    }
}

fn parse(path: &Path, text: &str) -> Result<Spec> {
    let values = serde_json::from_str(text).map_err(|error| text_file::bad_json(path, text, &error))?;
    let file = shown(path);
    let mut config = Settings { file: &file, values };
    let family = family(&config)?;
    refuse_other_files(&config)?;
    if config.text("model_type")? == Some("gemma3") {
        let tied = config.flag("tie_word_embeddings")?.unwrap_or(true);
        config = config.object("text_config")?;
        refuse_other_files(&config)?;
        config.values.insert("tie_word_embeddings".to_owned(), tied.into());
    }
    fill_in(&mut config, family);
    let mut spec = spec(&config, family)?;
    refuse_settings(&config, &spec)?;
    if family == Family::Llama {
        // It has no window in transformers, and one that passed above could still cut a lengthened context.
        spec.windows.fill(None);
    }
    spec.check(&file).and(Ok(spec.with_yarn_context()))
}

fn family(config: &Settings) -> Result<Family> {
    let refuse = |key, name| {
        unsupported(
            config.file,
            format!("its {key} is {}, which is not supported", quoted(name)),
            Family::supported(),
        )
    };
    let name = config.required("model_type", Settings::text)?;
    let known = Family::ALL.into_iter().find(|family| family.name() == name);
    let family = known
        .or((name == "gemma3_text").then_some(Family::Gemma3))
        .ok_or_else(|| refuse("model_type", name))?;
    let generates =
        |class: &&str| ["CausalLM", "Model", "ConditionalGeneration"].iter().any(|end| class.ends_with(end));
    match config.texts("architectures")?.unwrap_or_default().as_slice() {
        classes @ [first, ..] if !classes.iter().any(generates) => Err(refuse("architecture", first)),
        _ => Ok(family),
    }
}

/// Refuses a configuration that stands for another file, or for weights that another tool must unpack.
pub(crate) fn refuse_other_files(config: &Settings) -> Result<()> {
    if let Some(other) = config.texts("configuration_files")?.into_iter().flatten().find(|&name| name != FILE)
    {
        let why = format!(
            "its configuration_files has {}, which transformers may read in its place",
            quoted(other)
        );
        return Err(unsupported(
            config.file,
            why,
            "Copy the newest of those files over it, without that key.",
        ));
    }
    let Some(scheme) = config.get("quantization_config").or(config.get("quantization")) else {
        return Ok(());
    };
    let method = scheme["quant_method"].as_str().map_or("another tool".to_owned(), quoted);
    Err(unsupported(
        config.file,
        format!(
            "its quantization_config says that the weights were quantized by {method}, which is not supported"
        ),
        format!(
            "Use a GGUF file of this model, or its original weights with {}{}.",
            setting("quant").to("q4_k_m"),
            on_command_line(" or `surefoot quantize`")
        ),
    ))
}

/// Adds what transformers assumes for absent keys, and gives GPT-2's keys the usual names.
fn fill_in(config: &mut Settings, family: Family) {
    for ((key, gpt2_key), size) in SIZES.into_iter().zip(default_sizes(family)) {
        if let Some(value) = config.get(gpt2_key).filter(|_| family == Family::Gpt2) {
            config.assume(key, value.clone());
        }
        if size > 0 {
            config.assume(key, size);
        }
    }
    match family {
        Family::Llama => {}
        Family::Mistral => config.assume("sliding_window", 4096),
        Family::Qwen2 | Family::Qwen3 => {
            config.assume("sliding_window", 4096);
            config.assume("max_window_layers", 28);
        }
        Family::Gemma3 => {
            config.assume("sliding_window", 4096);
            config.assume("sliding_window_pattern", 6);
            config.assume("query_pre_attn_scalar", 256);
            config.assume("rope_theta", 1e6);
            config.assume("rope_local_base_freq", 1e4);
        }
        Family::Phi3 => {
            config.assume("rms_norm_eps", 1e-5);
            config.assume("original_max_position_embeddings", 4096);
        }
        Family::Gpt2 => config.assume("layer_norm_epsilon", 1e-5),
    }
    config.assume("rms_norm_eps", 1e-6);
    config.assume("rope_theta", 1e4);
}

fn spec(config: &Settings, family: Family) -> Result<Spec> {
    let size = |key| config.required(key, Settings::size);
    let flag = |key| config.flag(key).map(Option::unwrap_or_default);
    let (hidden, heads) = (size("hidden_size")?, size("num_attention_heads")?);
    let outline = family.outline(hidden, config.size("head_dim")?.unwrap_or(hidden / heads.max(1)));
    let (activation_key, epsilon_key) = match family {
        Family::Gpt2 => ("activation_function", "layer_norm_epsilon"),
        Family::Gemma3 => ("hidden_activation", "rms_norm_eps"),
        _ => ("hidden_act", "rms_norm_eps"),
    };
    let named = config.text(activation_key)?.map(|name| activation(config.file, activation_key, name));
    let mut spec = Spec {
        vocabulary: size("vocab_size")?,
        context: size("max_position_embeddings")?,
        feed_forward: config.size("intermediate_size")?.unwrap_or(hidden.saturating_mul(4)),
        heads,
        kv_heads: config.size("num_key_value_heads")?.unwrap_or(heads),
        windows: windows(config, family, size("num_hidden_layers")?)?,
        epsilon: config.required(epsilon_key, Settings::float)?,
        activation: named.unwrap_or(Ok(outline.activation))?,
        tied: config.flag("tie_word_embeddings")?.unwrap_or(outline.tied),
        ..outline
    };
    if matches!(family, Family::Llama | Family::Qwen3 | Family::Gemma3) {
        let (qkv, feed_forward) = (flag("attention_bias")?, flag("mlp_bias")? && family == Family::Llama);
        spec.biases = Biases { qkv, attention_output: qkv, feed_forward };
    }
    if family == Family::Gemma3 {
        spec.attention_scale = inverse_root(config.required("query_pre_attn_scalar", Settings::number)?);
    }
    if family == Family::Gpt2 && config.flag("scale_attn_weights")? == Some(false) {
        spec.attention_scale = 1.0;
    }
    (spec.rope, spec.window_rope) = rope::read(config, &spec)?;
    Ok(spec)
}

fn windows(config: &Settings, family: Family, layers: usize) -> Result<Vec<Option<usize>>> {
    let window = match family {
        Family::Qwen2 | Family::Qwen3 if config.flag("use_sliding_window")? != Some(true) => None,
        _ => config.size("sliding_window")?,
    };
    let types = config.texts("layer_types")?;
    if let Some(types) = types.as_ref().filter(|types| types.len() != layers) {
        return Err(config.wrong(format!("layer_types lists {} layers of {layers}", types.len())));
    }
    Spec::list_windows(config.file, layers, |layer| {
        let slides = match (types.as_ref().map(|types| types[layer]), family) {
            (Some(kind), _) if !LAYER_TYPES.contains(&kind) => {
                let why = format!("its layer_types has {}, which is not implemented", quoted(kind));
                return Err(unsupported(
                    config.file,
                    why,
                    format!("Use a model with {}.", LAYER_TYPES.join(" or ")),
                ));
            }
            (Some("sliding_attention"), _) if window.is_none() => {
                return Err(
                    config.wrong("layer_types has sliding_attention, but no sliding_window is in use".into())
                );
            }
            (Some(kind), _) => kind == "sliding_attention",
            (None, Family::Qwen2 | Family::Qwen3) => {
                window.is_some() && layer >= config.required("max_window_layers", Settings::size)?
            }
            (None, Family::Gemma3) => {
                !(layer + 1).is_multiple_of(config.required("sliding_window_pattern", Settings::size)?)
            }
            (None, _) => true,
        };
        Ok(window.filter(|_| slides))
    })
}

/// Refuses each setting that `spec` does not follow.
fn refuse_settings(config: &Settings, spec: &Spec) -> Result<()> {
    let is_on = |key: &&str| {
        config.get(key).is_some_and(|value| match value {
            Value::Object(entries) => !entries.is_empty(),
            _ => *value != false && *value != 0.0,
        })
    };
    let windowed = spec.windows.iter().flatten().any(|&window| window < spec.context);
    let not_in_family = [
        ("attention_bias", !spec.biases.qkv),
        ("mlp_bias", !spec.biases.feed_forward),
        ("sliding_window", windowed && matches!(spec.family, Family::Llama | Family::Gpt2)),
    ];
    let not_in_family = not_in_family.into_iter().filter_map(|(key, absent)| absent.then_some(key));
    let bidirectional = (config.flag("is_causal")? == Some(false)).then_some("is_causal");
    match NOT_IMPLEMENTED.into_iter().chain(not_in_family).find(is_on).or(bidirectional) {
        Some(key) => Err(unsupported_setting(config.file, key)),
        None => Ok(()),
    }
}
