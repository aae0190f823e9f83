//! The keys that most architectures share, read block by block.

use std::collections::BTreeMap;
use std::ops::Range;

use surefoot_core::{Activation, Error, NormKind, Pairing, Result};
use surefoot_files::StoredTensor;
use surefoot_files::gguf::{Metadata, ValueType};
use surefoot_files::message::{damaged, quoted, unsupported};

use super::*;
use crate::checks::{MOST_LAYERS, activation, check_size, unsupported_setting};
use crate::decoder::EXPERT_BIAS;
use crate::parameter::{Parameter, Part};
use crate::rope::{Divisors, Rotary, Scaling, YARN_BETAS, longrope_magnitude, yarn_magnitude};
use crate::spec::{Attention, Dense, Experts, Layer, Norm, Sigmoid, Spec};

/// Other names of a key, from older converters and from Ollama's.
const ALIASES: [(&str, &str); 6] = [
    (NORMALIZED, "norm_top_k_prob"),
    (FACTOR, "rope.scale_linear"),
    (ROPE_BASE, "rope.global.freq_base"),
    (WINDOW_ROPE_BASE, "rope.local.freq_base"),
    (BETA_FAST, "rope.scaling.beta_fast"),
    (BETA_SLOW, "rope.scaling.beta_slow"),
];

/// Keys that are refused unless they have the value that changes nothing, or the family [takes](Keys::take) them.
const NOT_IMPLEMENTED: [(&str, f32); 16] = [
    (EXPERTS, 0.0),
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
    (ROPE_SECTIONS, 0.0),
    ("rope.scaling.alpha", 0.0),
    ("rope.scaling.yarn_log_multiplier", 0.0),
    ("rope.scaling.yarn_ext_factor", 1.0),
    ("rope.scaling.extrapolation_factor", 1.0),
];

/// Keys of other kinds of router, which change nothing at 0 or 1.
const OTHER_ROUTING: [&str; 3] = [WEIGHT_SCALE, GATING_FUNCTION, "expert_group_count"];

/// Present when the matrices are stored rotated, and their inputs must be rotated to match.
const ROTATED_WEIGHTS: &str = "prism.hadamard.version";

/// The keys of one file, each named without its architecture.
pub(crate) struct Keys<'a> {
    metadata: &'a Metadata,
    tensors: &'a mut BTreeMap<String, StoredTensor>,
    architecture: &'a str,
    pairing: Pairing,
    /// The kind of rope scaling that a factor alone means.
    pub usual_scaling: &'static str,
    assumed: BTreeMap<&'static str, f32>,
    taken: Vec<&'static str>,
    /// Whether each layer is recurrent, and so has no attention. Empty if none is.
    recurrent: Vec<bool>,
}

impl<'a> Keys<'a> {
    pub fn new(
        metadata: &'a Metadata,
        tensors: &'a mut BTreeMap<String, StoredTensor>,
        architecture: &'a str,
        pairing: Pairing,
    ) -> Self {
        Self {
            metadata,
            tensors,
            architecture,
            pairing,
            usual_scaling: "linear",
            assumed: BTreeMap::new(),
            taken: vec![],
            recurrent: vec![],
        }
    }

    /// The whole name that a key has in this file.
    pub fn name(&self, key: &str) -> String {
        let full = |key| format!("{}.{key}", self.architecture);
        let aliases = ALIASES.iter().filter(|(of, _)| *of == key).map(|(_, alias)| *alias);
        let mut names = [key].into_iter().chain(aliases).map(full);
        names.find(|name| self.metadata.get(name).is_some()).unwrap_or_else(|| full(key))
    }

    fn is_array(&self, key: &str) -> bool {
        self.metadata.get(&self.name(key)).is_some_and(|value| value.kind() == ValueType::Array)
    }

    /// Gives numbers to keys that the file lacks.
    pub fn assume<const N: usize>(&mut self, defaults: [(&'static str, f32); N]) {
        self.assumed.extend(defaults);
    }

    /// A size, which may be listed for each layer as long as they all agree.
    pub fn size(&self, key: &str) -> Result<Option<usize>> {
        let mut sizes = match self.is_array(key) {
            true => self.metadata.integers(&self.name(key))?.unwrap_or_default(),
            false => Vec::from_iter(self.metadata.integer(&self.name(key))?),
        };
        if key == KV_HEADS && sizes.len() > 1 {
            let mut recurrent = self.recurrent.iter();
            sizes.retain(|_| recurrent.next() != Some(&true));
        }
        sizes.dedup();
        let assumed = self.assumed.get(key).map(|&size| size as usize);
        if sizes.len() > 1 { Err(self.refuse(key)) } else { Ok(sizes.pop().or(assumed)) }
    }

    /// How many layers the file holds.
    pub fn layers(&self) -> Result<usize> {
        let layers = self.required(LAYERS, Self::size)?;
        check_size(self.metadata.file(), "the number of layers", layers, MOST_LAYERS).and(Ok(layers))
    }

    /// A size for each layer, if the key is a list.
    pub fn sizes_by_layer(&self, key: &str) -> Result<Option<Vec<usize>>> {
        self.by_layer(key, Metadata::integers)
    }

    /// A size for each layer, whether the key is a list or one size for all.
    pub fn each_layer(&self, key: &str) -> Result<Option<Vec<usize>>> {
        let layers = self.layers()?;
        self.sizes_by_layer(key)?
            .map_or_else(|| Ok(self.size(key)?.map(|size| vec![size; layers])), |sizes| Ok(Some(sizes)))
    }

    pub fn integers<T: TryFrom<i64>>(&self, key: &str) -> Result<Option<Vec<T>>> {
        self.metadata.integers(&self.name(key))
    }

    /// A flag for each layer, if the key is a list.
    pub fn flags_by_layer(&self, key: &str) -> Result<Option<Vec<bool>>> {
        self.by_layer(key, Metadata::booleans)
    }

    fn by_layer<T>(
        &self,
        key: &str,
        getter: impl Fn(&Metadata, &str) -> Result<Option<Vec<T>>>,
    ) -> Result<Option<Vec<T>>> {
        if !self.is_array(key) {
            return Ok(None);
        }
        let (items, layers) = (getter(self.metadata, &self.name(key))?.unwrap_or_default(), self.layers()?);
        let why = format!("{key} lists {} layers of {layers}", items.len());
        if items.len() == layers { Ok(Some(items)) } else { Err(self.damaged(why)) }
    }

    /// Says which layers have no attention, so that the keys of attention are read for the others.
    pub fn set_recurrent(&mut self, recurrent: &[bool]) {
        self.recurrent = recurrent.to_vec();
    }

    /// Leaves out the tensors of these layers.
    pub fn drop_layers(&mut self, layers: Range<usize>) {
        let layer_of = |name: &str| name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok();
        self.tensors.retain(|name, _| !layer_of(name).is_some_and(|layer| layers.contains(&layer)));
    }

    pub fn tensor(&self, parameter: Parameter) -> Option<&StoredTensor> {
        self.tensors.get(&parameter.gguf_name())
    }

    pub fn has_tensor(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// For messages.
    pub fn file(&self) -> &str {
        self.metadata.file()
    }

    /// Leaves out a tensor that is known to play no part.
    pub fn drop_tensor(&mut self, parameter: Parameter) {
        self.tensors.remove(&parameter.gguf_name());
    }

    /// Takes the tensors whose names end in `other` for those that end in `usual`, where there are none.
    pub fn rename_tensors(&mut self, other: &str, usual: &str) {
        let starts = self.tensors.keys().filter_map(|name| name.strip_suffix(other)).map(str::to_owned);
        for start in Vec::from_iter(starts) {
            if !self.tensors.contains_key(&format!("{start}{usual}"))
                && let Some(tensor) = self.tensors.remove(&format!("{start}{other}"))
            {
                self.tensors.insert(format!("{start}{usual}"), tensor);
            }
        }
    }

    pub fn float(&self, key: &str) -> Result<Option<f32>> {
        Ok(self.metadata.float(&self.name(key))?.or(self.assumed.get(key).copied()))
    }

    /// A number for which llama.cpp writes 0 to say that there is none.
    fn nonzero(&self, key: &str) -> Result<Option<f32>> {
        Ok(self.float(key)?.filter(|&number| number != 0.0).or(self.assumed.get(key).copied()))
    }

    /// The same for a key that is refused unless the family answers for it.
    pub fn take(&mut self, key: &'static str) -> Result<Option<f32>> {
        self.pass_over(key);
        self.nonzero(key)
    }

    /// Answers for such a key without reading it.
    pub fn pass_over(&mut self, key: &'static str) {
        self.taken.push(key);
    }

    pub fn boolean(&self, key: &str) -> Result<Option<bool>> {
        Ok(self.metadata.boolean(&self.name(key))?.or(self.assumed.get(key).map(|&number| number != 0.0)))
    }

    pub fn string(&self, key: &str) -> Result<Option<&'a str>> {
        self.metadata.string(&self.name(key))
    }

    /// The value that `getter` finds, which must be there.
    pub fn required<T>(&self, key: &str, getter: impl Fn(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        getter(self, key)?
            .ok_or_else(|| damaged(self.metadata.file(), format!("it has no key {}", self.name(key))))
    }

    pub fn refuse(&self, key: &str) -> Error {
        unsupported_setting(self.metadata.file(), &self.name(key))
    }

    pub fn unsupported(&self, why: &str, fix: &str) -> Error {
        unsupported(self.metadata.file(), why, fix)
    }

    pub fn damaged(&self, why: String) -> Error {
        damaged(self.metadata.file(), why)
    }

    /// In the first layer that has attention.
    fn has_bias(&self, part: Part) -> bool {
        let layer = self.recurrent.iter().take_while(|&&recurrent| recurrent).count();
        self.tensor(Parameter { part, layer: Some(layer), bias: true }).is_some()
    }

    pub fn norm(&self, kind: NormKind) -> Result<Norm> {
        Ok(Norm::new(kind, self.required(epsilon_key(kind), Self::float)?))
    }

    /// The heads, their size and their scale, with the biases that the file has.
    pub fn attention_without_rope(&self) -> Result<Attention> {
        let (hidden, heads) = (self.required(HIDDEN, Self::size)?, self.required(HEADS, Self::size)?);
        let head_dim = self.size(KEY_LENGTH)?.unwrap_or(hidden / heads.max(1));
        if self.size(VALUE_LENGTH)?.is_some_and(|length| length != head_dim) {
            return Err(self.refuse(VALUE_LENGTH));
        }
        let usual = Attention::new(heads, self.size(KV_HEADS)?.unwrap_or(heads), head_dim);
        Ok(Attention {
            pairing: self.pairing,
            scale: self.nonzero(ATTENTION_SCALE)?.unwrap_or(usual.scale),
            qkv_bias: self.has_bias(Part::Query) || self.has_bias(Part::Qkv),
            output_bias: self.has_bias(Part::AttentionOutput),
            ..usual
        })
    }

    /// The size of a head in the layers that see every position, and in those with a window.
    pub fn head_sizes(&self) -> Result<[usize; 2]> {
        let full = self.required(KEY_LENGTH, Self::size)?;
        let sizes = [full, self.size(WINDOW_KEY_LENGTH)?.unwrap_or(full)];
        for (key, size) in [VALUE_LENGTH, WINDOW_VALUE_LENGTH].into_iter().zip(sizes) {
            if self.size(key)?.is_some_and(|length| length != size) {
                return Err(self.refuse(key));
            }
        }
        Ok(sizes)
    }

    /// Attention with rope.
    pub fn attention(&mut self) -> Result<Attention> {
        let attention = self.attention_without_rope()?;
        let rope = self.rope(attention.head_dim)?;
        Ok(attention.with_rope(rope))
    }

    /// A gated block with the biases that the file has, and the `usual` function unless it names another.
    pub fn dense(&self, usual: Activation) -> Result<Dense> {
        let dense = Dense::new(self.required(FEED_FORWARD, Self::size)?);
        Ok(Dense { activation: self.activation(usual)?, bias: self.has_bias(Part::Down), ..dense })
    }

    pub fn activation(&self, usual: Activation) -> Result<Activation> {
        self.string(ACTIVATION)?.map_or(Ok(usual), |name| activation(self.metadata.file(), ACTIVATION, name))
    }

    /// Experts with no shared one. Where no key gives their width, as in Ollama's files, their tensors do.
    pub fn experts(&mut self) -> Result<Experts> {
        self.pass_over(EXPERTS);
        for key in OTHER_ROUTING.into_iter().filter(|key| !self.taken.contains(key)) {
            if self.nonzero(key)?.is_some_and(|value| value != 1.0) {
                return Err(self.refuse(key));
            }
        }
        let down = Parameter { part: Part::ExpertDown, layer: Some(0), bias: false }.gguf_name();
        let stored = self.tensors.get(&down).and_then(|tensor| tensor.shape().last().copied());
        let width = self
            .size(EXPERT_WIDTH)?
            .or(stored)
            .map_or_else(|| self.required(FEED_FORWARD, Self::size), Ok)?;
        let dense = Dense { activation: self.activation(Activation::Silu)?, ..Dense::new(width) };
        let mut experts =
            Experts::new(dense, self.required(EXPERTS, Self::size)?, self.required(CHOSEN, Self::size)?);
        experts.routing.normalized = self.boolean(NORMALIZED)?.unwrap_or(true);
        Ok(experts)
    }

    /// The same with a router whose weights are sigmoids, and whose sum is taken with `epsilon`.
    pub fn sigmoid_experts(&mut self, epsilon: f32) -> Result<Experts> {
        if self.take(GATING_FUNCTION)?.is_some_and(|function| function != SIGMOID as f32) {
            return Err(self.refuse(GATING_FUNCTION));
        }
        let last = Parameter { part: EXPERT_BIAS, layer: Some(self.layers()? - 1), bias: false };
        let (has_bias, scale) = (self.tensor(last).is_some(), self.take(WEIGHT_SCALE)?.unwrap_or(1.0));
        Ok(Experts { sigmoid: Some(Sigmoid { has_bias, epsilon, scale }), ..self.experts()? })
    }

    /// As [`Keys::decoder`], for a family whose windowed layers have the others' rope, scaled as it is.
    pub fn decoder_with_one_rope(&self, layer: Layer) -> Result<Spec> {
        let rope = layer.attention().and_then(|attention| attention.rope.clone());
        if self
            .float(WINDOW_ROPE_BASE)?
            .is_some_and(|base| rope.as_ref().is_some_and(|rope| rope.base != base))
        {
            return Err(self.refuse(WINDOW_ROPE_BASE));
        }
        let mut spec = self.decoder(layer)?;
        spec.attention_mut().for_each(|attention| attention.rope.clone_from(&rope));
        Ok(spec)
    }

    /// A decoder whose layers are all like `layer`, but for the windows and the windowed layers' rope.
    pub fn decoder(&self, layer: Layer) -> Result<Spec> {
        let (file, size) = (self.metadata.file(), |key| self.required(key, Self::size));
        let tensor = |part| self.tensor(Parameter::of(part));
        let vocabulary = tensor(Part::TokenEmbedding).and_then(|tensor| tensor.shape().first());
        let vocabulary = *vocabulary.ok_or_else(|| damaged(file, "it has no tensor token_embd.weight"))?;
        let mut spec =
            Spec::repeating(file, (layer, size(LAYERS)?), [vocabulary, size(CONTEXT)?, size(HIDDEN)?])?;
        let window = self.size(WINDOW)?.filter(|&window| window > 0);
        let slides = self.window_pattern(spec.layers.len())?;
        for (attention, slides) in spec.attention_mut().zip(slides) {
            attention.window = window.filter(|_| slides);
        }
        if let Some(dims) = spec.ropes().first().map(|rope| rope.dims)
            && let Some(base) = self.float(WINDOW_ROPE_BASE)?
        {
            spec.set_window_rope(Rotary::plain(base, dims));
        }
        Ok(Spec { tied: tensor(Part::Output).is_none(), ..spec })
    }

    /// Whether each layer has the window: as listed, or all but the last of each period.
    fn window_pattern(&self, layers: usize) -> Result<Vec<bool>> {
        if let Some(listed) = self.flags_by_layer(WINDOW_PATTERN)? {
            return Ok(listed);
        }
        let period = self.size(WINDOW_PATTERN)?.unwrap_or(0);
        Ok((1..=layers).map(|number| !number.is_multiple_of(period)).collect())
    }

    /// Takes the tensors that belong to rope.
    pub fn rope(&mut self, head_dim: usize) -> Result<Rotary> {
        let (file, context) = (self.metadata.file(), self.required(CONTEXT, Self::size)?);
        let kind = self.string(SCALING)?;
        let factor = self.nonzero(FACTOR)?.filter(|_| kind != Some("none")).unwrap_or(1.0);
        let original = self.size(ORIGINAL)?.unwrap_or(context);
        let stored = [DIVISORS, SHORT_DIVISORS, LONG_DIVISORS]
            .map(|name| self.tensors.remove(name).map(Divisors::Stored));
        let mut magnitude = self.float(MAGNITUDE)?;
        let scaling = match (kind.unwrap_or(self.usual_scaling), stored) {
            ("none" | "linear", [None, None, None]) if factor == 1.0 => Scaling::None,
            ("linear", [None, None, None]) => Scaling::Linear { factor },
            ("none" | "linear", [Some(divisors), None, None]) if factor == 1.0 => Scaling::Divided(divisors),
            ("none" | "linear" | "longrope", [None, Some(short), Some(long)]) if factor == 1.0 => {
                magnitude.get_or_insert(longrope_magnitude(context as f32 / original as f32, original));
                Scaling::Long { short, long, original }
            }
            ("yarn", [None, None, None]) => {
                let own = self.float(YARN_MAGNITUDE)?.unwrap_or(yarn_magnitude(factor, 1.0));
                magnitude = Some(own * magnitude.unwrap_or(1.0));
                let beta_fast = self.float(BETA_FAST)?.unwrap_or(YARN_BETAS.0);
                let beta_slow = self.float(BETA_SLOW)?.unwrap_or(YARN_BETAS.1);
                let truncate = self.boolean(TRUNCATE)?.unwrap_or(true);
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
            base: self.float(ROPE_BASE)?.unwrap_or(1e4),
            dims: self.size(ROPE_DIMS)?.unwrap_or(head_dim),
            scaling,
            magnitude: magnitude.unwrap_or(1.0),
        })
    }

    /// Refuses each key that changes the arithmetic and has not been followed.
    pub fn refuse_settings(&self) -> Result<()> {
        for (key, neutral) in NOT_IMPLEMENTED.into_iter().filter(|(key, _)| !self.taken.contains(key)) {
            if self.is_array(key) || self.float(key)?.is_some_and(|value| value != neutral) {
                return Err(self.refuse(key));
            }
        }
        if self.metadata.get(ROTATED_WEIGHTS).is_some() {
            return Err(unsupported_setting(self.metadata.file(), ROTATED_WEIGHTS));
        }
        match self.boolean(CAUSAL)? {
            Some(false) if !self.taken.contains(&CAUSAL) => Err(self.refuse(CAUSAL)),
            _ => Ok(()),
        }
    }
}
