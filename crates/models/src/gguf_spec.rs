//! A [`Spec`] as GGUF's keys, in both directions.

use std::collections::BTreeMap;

use surefoot_core::{NormKind, Result, setting};
use surefoot_files::StoredTensor;
use surefoot_files::gguf::{Metadata, Value, ValueType};
use surefoot_files::message::{damaged, quoted, unsupported};

use crate::family::inverse_root;
use crate::parameter::{Parameter, Part};
use crate::rope::{YARN_BETAS, longrope_magnitude, yarn_magnitude};
use crate::spec::{ACTIVATIONS, activation, unsupported_setting};
use crate::{Biases, Divisors, Family, Rotary, Scaling, Spec};

const ARCHITECTURE: &str = "general.architecture";

// Each of these follows the architecture's name and a dot.
const CONTEXT: &str = "context_length";
const LAYERS: &str = "block_count";
const HIDDEN: &str = "embedding_length";
const FEED_FORWARD: &str = "feed_forward_length";
const VOCABULARY: &str = "vocab_size";
const ACTIVATION: &str = "hidden_activation";
const SOFTCAP: &str = "final_logit_softcapping";
const HEADS: &str = "attention.head_count";
const KV_HEADS: &str = "attention.head_count_kv";
const KEY_LENGTH: &str = "attention.key_length";
const VALUE_LENGTH: &str = "attention.value_length";
const ATTENTION_SCALE: &str = "attention.scale";
const CAUSAL: &str = "attention.causal";
const WINDOW: &str = "attention.sliding_window";
const WINDOW_PATTERN: &str = "attention.sliding_window_pattern";
const ROPE_DIMS: &str = "rope.dimension_count";
const ROPE_BASE: &str = "rope.freq_base";
const WINDOW_ROPE_BASE: &str = "rope.freq_base_swa";
const SCALING: &str = "rope.scaling.type";
const FACTOR: &str = "rope.scaling.factor";
const ORIGINAL: &str = "rope.scaling.original_context_length";
const MAGNITUDE: &str = "rope.scaling.attn_factor";
const YARN_MAGNITUDE: &str = "rope.scaling.yarn_attn_factor";
const BETA_FAST: &str = "rope.scaling.yarn_beta_fast";
const BETA_SLOW: &str = "rope.scaling.yarn_beta_slow";
const TRUNCATE: &str = "rope.scaling.yarn_truncate";

/// Other names of a key, from older converters and from Ollama's.
const ALIASES: [(&str, &str); 5] = [
    (FACTOR, "rope.scale_linear"),
    (ROPE_BASE, "rope.global.freq_base"),
    (WINDOW_ROPE_BASE, "rope.local.freq_base"),
    (BETA_FAST, "rope.scaling.beta_fast"),
    (BETA_SLOW, "rope.scaling.beta_slow"),
];

/// Keys that are refused unless they have the value that changes nothing.
const NOT_IMPLEMENTED: [(&str, f32); 16] = [
    ("expert_count", 0.0),
    ("attn_logit_softcapping", 0.0),
    (SOFTCAP, 0.0),
    ("logit_scale", 1.0),
    ("embedding_scale", 1.0),
    ("residual_scale", 1.0),
    ("attention.max_alibi_bias", 0.0),
    ("attention.clamp_kqv", 0.0),
    ("attention.temperature_scale", 0.0),
    ("attention.rope_pattern", 0.0),
    ("rope.dimension_count_swa", 0.0),
    ("rope.dimension_sections", 0.0),
    ("rope.scaling.alpha", 0.0),
    ("rope.scaling.yarn_log_multiplier", 0.0),
    ("rope.scaling.yarn_ext_factor", 1.0),
    ("rope.scaling.extrapolation_factor", 1.0),
];

/// Present when the matrices are stored rotated, and their inputs must be rotated to match.
const ROTATED_WEIGHTS: &str = "prism.hadamard.version";

const DIVISORS: &str = "rope_freqs.weight";
const SHORT_DIVISORS: &str = "rope_factors_short.weight";
const LONG_DIVISORS: &str = "rope_factors_long.weight";

// GGUF has no keys for some of Gemma 3's settings, and Ollama leaves out more, so llama.cpp and
// Ollama tell its sizes apart by their numbers of layers.
const GEMMA_1B: usize = 26;
const GEMMA_27B: usize = 62;
const GEMMA_WITH_SCALED_ROPE: [usize; 3] = [34, 48, GEMMA_27B];
/// Every sixth layer has no window.
const GEMMA_PERIOD: usize = 6;

fn epsilon_key(spec: &Spec) -> &'static str {
    match spec.norm {
        NormKind::Rms => "attention.layer_norm_rms_epsilon",
        NormKind::Layer => "attention.layer_norm_epsilon",
    }
}

/// The attention scale of a file that states none.
fn implied_attention_scale(spec: &Spec) -> f32 {
    let large = spec.family == Family::Gemma3 && spec.layers() == GEMMA_27B;
    inverse_root(if large { spec.hidden / spec.heads.max(1) } else { spec.head_dim } as f64)
}

/// The keys of one architecture.
struct Keys<'a> {
    metadata: &'a Metadata,
    family: Family,
}

impl Keys<'_> {
    fn name(&self, key: &str) -> String {
        let full = |key| format!("{}.{key}", self.family.architecture());
        let aliases = ALIASES.iter().filter(|(of, _)| *of == key).map(|(_, alias)| *alias);
        let mut names = [key].into_iter().chain(aliases).map(full);
        names.find(|name| self.metadata.get(name).is_some()).unwrap_or_else(|| full(key))
    }

    fn is_array(&self, key: &str) -> bool {
        self.metadata.get(&self.name(key)).is_some_and(|value| value.kind() == ValueType::Array)
    }

    /// A size, which may be listed for each layer as long as they all agree.
    fn size(&self, key: &str) -> Result<Option<usize>> {
        if !self.is_array(key) {
            return self.metadata.integer(&self.name(key));
        }
        let mut sizes = self.metadata.integers(&self.name(key))?.unwrap_or_default();
        sizes.dedup();
        if sizes.len() > 1 { Err(self.refuse(key)) } else { Ok(sizes.pop()) }
    }

    fn float(&self, key: &str) -> Result<Option<f32>> {
        self.metadata.float(&self.name(key))
    }

    fn required<T>(&self, key: &str, getter: impl Fn(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        getter(self, key)?
            .ok_or_else(|| damaged(self.metadata.file(), format!("it has no key {}", self.name(key))))
    }

    fn refuse(&self, key: &str) -> surefoot_core::Error {
        unsupported_setting(self.metadata.file(), &self.name(key))
    }

    fn windows(&self, layers: usize) -> Result<Vec<Option<usize>>> {
        let (file, window) = (self.metadata.file(), self.size(WINDOW)?.filter(|&window| window > 0));
        if self.is_array(WINDOW_PATTERN) {
            let slides = self.metadata.booleans(&self.name(WINDOW_PATTERN))?.unwrap_or_default();
            if slides.len() != layers {
                return Err(damaged(
                    file,
                    format!("{WINDOW_PATTERN} lists {} layers of {layers}", slides.len()),
                ));
            }
            return Spec::list_windows(file, layers, |layer| Ok(window.filter(|_| slides[layer])));
        }
        let usual = if self.family == Family::Gemma3 { GEMMA_PERIOD } else { 0 };
        let period = self.size(WINDOW_PATTERN)?.unwrap_or(usual);
        Spec::list_windows(file, layers, |layer| Ok(window.filter(|_| !(layer + 1).is_multiple_of(period))))
    }

    /// Takes the tensors that belong to rope out of `tensors`.
    fn rope(&self, spec: &Spec, tensors: &mut BTreeMap<String, StoredTensor>) -> Result<Rotary> {
        let (file, gemma) = (self.metadata.file(), self.family == Family::Gemma3);
        let kind = self.metadata.string(&self.name(SCALING))?;
        let left_out = gemma && GEMMA_WITH_SCALED_ROPE.contains(&spec.layers());
        let factor = self.float(FACTOR)?.filter(|&factor| factor != 0.0 && kind != Some("none"));
        let factor = factor.unwrap_or(if left_out && kind.is_none() { 8.0 } else { 1.0 });
        let original = self.size(ORIGINAL)?.unwrap_or(spec.context);
        let stored =
            [DIVISORS, SHORT_DIVISORS, LONG_DIVISORS].map(|name| tensors.remove(name).map(Divisors::Stored));
        let mut magnitude = self.float(MAGNITUDE)?;
        let scaling = match (kind.unwrap_or("linear"), stored) {
            ("none" | "linear", [None, None, None]) if factor == 1.0 => Scaling::None,
            ("linear", [None, None, None]) => Scaling::Linear { factor },
            ("none" | "linear", [Some(divisors), None, None]) if factor == 1.0 => Scaling::Divided(divisors),
            ("none" | "linear" | "longrope", [None, Some(short), Some(long)]) if factor == 1.0 => {
                magnitude.get_or_insert(longrope_magnitude(spec.context as f32 / original as f32, original));
                Scaling::Long { short, long, original }
            }
            ("yarn", [None, None, None]) => {
                let own = self.float(YARN_MAGNITUDE)?.unwrap_or(yarn_magnitude(factor, 1.0));
                magnitude = Some(own * magnitude.unwrap_or(1.0));
                let beta_fast = self.float(BETA_FAST)?.unwrap_or(YARN_BETAS.0);
                let beta_slow = self.float(BETA_SLOW)?.unwrap_or(YARN_BETAS.1);
                let truncate = self.metadata.boolean(&self.name(TRUNCATE))?.unwrap_or(true);
                Scaling::Yarn { factor, original, beta_fast, beta_slow, truncate }
            }
            (kind, stored) => {
                let tensors = stored.iter().flatten().count();
                let why = format!(
                    "rope scaling {} by {factor} with {tensors} factor tensors is not implemented",
                    quoted(kind)
                );
                let fix =
                    "Use a model with one kind of scaling: linear, yarn, longrope or rope_freqs.weight.";
                return Err(unsupported(file, why, fix));
            }
        };
        Ok(Rotary {
            base: self.float(ROPE_BASE)?.unwrap_or(if gemma { 1e6 } else { 1e4 }),
            dims: self.size(ROPE_DIMS)?.unwrap_or(spec.head_dim),
            scaling,
            magnitude: magnitude.unwrap_or(1.0),
        })
    }

    fn refuse_settings(&self, spec: &Spec) -> Result<()> {
        // Ollama's files of Gemma 3 1B carry a soft cap that the model does not have.
        let stray_softcap = self.family == Family::Gemma3
            && spec.layers() == GEMMA_1B
            && self.name(WINDOW_ROPE_BASE).ends_with("local.freq_base");
        for (key, neutral) in
            NOT_IMPLEMENTED.into_iter().filter(|&(key, _)| !(key == SOFTCAP && stray_softcap))
        {
            if self.is_array(key) || self.float(key)?.is_some_and(|value| value != neutral) {
                return Err(self.refuse(key));
            }
        }
        if self.metadata.get(ROTATED_WEIGHTS).is_some() {
            return Err(unsupported_setting(self.metadata.file(), ROTATED_WEIGHTS));
        }
        if self.metadata.boolean(&self.name(CAUSAL))? == Some(false) {
            return Err(self.refuse(CAUSAL));
        }
        match self.size(VALUE_LENGTH)? {
            Some(length) if length != spec.head_dim => Err(self.refuse(VALUE_LENGTH)),
            _ => Ok(()),
        }
    }
}

fn family(metadata: &Metadata) -> Result<Family> {
    let file = metadata.file();
    if let Some(kind) = metadata.string("general.type")?.filter(|&kind| kind != "model") {
        let why = format!("its general.type is {}, so it is not a language model", quoted(kind));
        return Err(unsupported(file, why, "Name the model's own GGUF file."));
    }
    let name = metadata
        .string(ARCHITECTURE)?
        .ok_or_else(|| damaged(file, format!("it has no key {ARCHITECTURE}")))?;
    Family::ALL.into_iter().find(|family| family.architecture() == name).ok_or_else(|| {
        unsupported(
            file,
            format!("its architecture is {}, which is not supported", quoted(name)),
            Family::supported(),
        )
    })
}

/// The spec of a file. Takes the tensors that belong to rope out of `tensors`.
pub(crate) fn read_spec(metadata: &Metadata, tensors: &mut BTreeMap<String, StoredTensor>) -> Result<Spec> {
    let (file, family) = (metadata.file(), family(metadata)?);
    let keys = Keys { metadata, family };
    let size = |key| keys.required(key, Keys::size);
    let gemma = family == Family::Gemma3;
    let (hidden, heads) = (size(HIDDEN)?, size(HEADS)?);
    let outline = family
        .outline(hidden, keys.size(KEY_LENGTH)?.unwrap_or(if gemma { 256 } else { hidden / heads.max(1) }));

    let tensor = |parameter: Parameter| tensors.get(&parameter.gguf_name());
    let has = |part: Part, bias| tensor(Parameter { part, layer: Some(0), bias }).is_some();
    let biased = |part| has(part, true);
    let embedding = tensor(Parameter::of(Part::TokenEmbedding)).and_then(|tensor| tensor.shape().first());
    let named = metadata.string(&keys.name(ACTIVATION))?.map(|name| activation(file, ACTIVATION, name));
    let mut spec = Spec {
        vocabulary: *embedding.ok_or_else(|| damaged(file, "it has no tensor token_embd.weight"))?,
        context: size(CONTEXT)?,
        feed_forward: size(FEED_FORWARD)?,
        heads,
        kv_heads: keys.size(KV_HEADS)?.unwrap_or(heads),
        windows: keys.windows(size(LAYERS)?)?,
        epsilon: match keys.float(epsilon_key(&outline))? {
            None if gemma => 1e-6,
            _ => keys.required(epsilon_key(&outline), Keys::float)?,
        },
        biases: Biases {
            qkv: outline.biases.qkv || biased(Part::Query) || biased(Part::Qkv),
            attention_output: outline.biases.attention_output || biased(Part::AttentionOutput),
            feed_forward: outline.biases.feed_forward || biased(Part::Down),
        },
        activation: named.unwrap_or(Ok(outline.activation))?,
        pairing: family.gguf_pairing(),
        fused_qkv: has(Part::Qkv, false),
        tied: tensor(Parameter::of(Part::Output)).is_none(),
        ..outline
    };
    let stated_scale = keys.float(ATTENTION_SCALE)?.filter(|&scale| scale != 0.0);
    spec.attention_scale = stated_scale.unwrap_or(implied_attention_scale(&spec));
    if family != Family::Gpt2 {
        let rope = keys.rope(&spec, tensors)?;
        let window_base = keys.float(WINDOW_ROPE_BASE)?.or(gemma.then_some(1e4));
        spec.window_rope = window_base.map(|base| Rotary::plain(base, rope.dims));
        spec.rope = Some(rope);
    }
    keys.refuse_settings(&spec)?;
    spec.check(file).and(Ok(spec.with_yarn_context()))
}

/// A spec as a GGUF file states it.
pub(crate) struct Stated {
    architecture: &'static str,
    pub(crate) metadata: Metadata,
    /// The F32 vectors that belong to rope.
    pub(crate) tensors: Vec<(&'static str, Vec<f32>)>,
    /// The keys that matter to this model, and that llama.cpp does not read for its architecture.
    pub(crate) ours_alone: Vec<&'static str>,
}

impl Stated {
    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.insert(format!("{}.{key}", self.architecture), value);
    }

    fn set_size(&mut self, key: &str, size: usize) {
        self.set(key, u32::try_from(size).unwrap_or(u32::MAX));
    }

    /// Sets a key that llama.cpp does not read, unless `value` is what it assumes.
    fn set_unusual<T: PartialEq + Into<Value>>(&mut self, key: &'static str, value: T, assumed: T) {
        if value != assumed {
            self.set(key, value);
            self.ours_alone.push(key);
        }
    }

    fn set_windows(&mut self, spec: &Spec) {
        let Some(&window) = spec.windows.iter().flatten().next() else { return };
        self.set_size(WINDOW, window);
        if spec.family == Family::Gemma3 || spec.windows.contains(&None) {
            self.set(WINDOW_PATTERN, Value::array(spec.windows.iter().map(Option::is_some)));
        }
        if spec.family != Family::Gemma3 && window < spec.context {
            self.ours_alone.push(WINDOW);
        }
    }

    fn set_rope(&mut self, rope: &Rotary, spec: &Spec) -> Result<()> {
        self.set_size(ROPE_DIMS, rope.dims);
        self.set(ROPE_BASE, rope.base);
        let mut magnitude = rope.magnitude;
        match rope.scaling {
            Scaling::None => self.set(SCALING, "none"),
            Scaling::Linear { factor } => {
                self.set(SCALING, "linear");
                self.set(FACTOR, factor);
            }
            Scaling::Llama3 { .. } | Scaling::Divided(_) => {
                self.set(SCALING, "none");
                self.tensors.push((DIVISORS, rope.divisors(spec.context)?));
            }
            Scaling::Yarn { factor, original, beta_fast, beta_slow, truncate } => {
                self.set(SCALING, "yarn");
                self.set(FACTOR, factor);
                self.set_size(ORIGINAL, original);
                self.set_unusual(BETA_FAST, beta_fast, YARN_BETAS.0);
                self.set_unusual(BETA_SLOW, beta_slow, YARN_BETAS.1);
                self.set_unusual(TRUNCATE, truncate, true);
                magnitude /= yarn_magnitude(factor, 1.0);
            }
            Scaling::Long { ref short, ref long, original } => {
                self.set(SCALING, "longrope");
                self.set_size(ORIGINAL, original);
                self.tensors.extend([(LONG_DIVISORS, long.values()?), (SHORT_DIVISORS, short.values()?)]);
            }
        }
        self.set(MAGNITUDE, magnitude);
        Ok(())
    }
}

/// The inverse of [`read_spec`]. Errors name `file`.
pub(crate) fn state_spec(spec: &Spec, file: &str) -> Result<Stated> {
    let architecture = spec.family.architecture();
    let mut stated =
        Stated { architecture, metadata: Metadata::new(file), tensors: vec![], ours_alone: vec![] };
    stated.metadata.insert(ARCHITECTURE, architecture);
    for (key, size) in [
        (CONTEXT, spec.context),
        (LAYERS, spec.layers()),
        (HIDDEN, spec.hidden),
        (FEED_FORWARD, spec.feed_forward),
        (VOCABULARY, spec.vocabulary),
        (HEADS, spec.heads),
        (KV_HEADS, spec.kv_heads),
        (KEY_LENGTH, spec.head_dim),
        (VALUE_LENGTH, spec.head_dim),
    ] {
        stated.set_size(key, size);
    }
    stated.set(epsilon_key(spec), spec.epsilon);
    stated.set_unusual(ATTENTION_SCALE, spec.attention_scale, implied_attention_scale(spec));
    let name = |wanted| ACTIVATIONS.iter().find(|(_, known)| *known == wanted).map_or("", |(name, _)| name);
    let usual = spec.family.outline(spec.hidden, spec.head_dim).activation;
    stated.set_unusual(ACTIVATION, name(spec.activation), name(usual));
    stated.set_windows(spec);
    if let Some(rope) = &spec.rope {
        stated.set_rope(rope, spec)?;
    }
    match spec.window_rope {
        Some(Rotary { base, scaling: Scaling::None, .. }) => stated.set(WINDOW_ROPE_BASE, base),
        Some(_) => {
            let why = "its windowed layers have a scaled rope, which GGUF has no keys for";
            return Err(unsupported(
                file,
                why,
                format!("Run it from safetensors, with {} if it is too large.", setting("quant")),
            ));
        }
        None => {}
    }
    Ok(stated)
}
