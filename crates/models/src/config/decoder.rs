//! The keys that most decoders share, block by block.

use serde_json::Value;
use surefoot_core::{Activation, NormKind, Result, setting};
use surefoot_files::folder::CONFIG;
use surefoot_files::message::{on_command_line, quoted, unsupported};

use super::Config;
use crate::checks::activation;
use crate::spec::{Attention, Dense, Experts, Layer, Norm, Spec};

pub(crate) const LAYER_TYPES: [&str; 2] = ["full_attention", "sliding_attention"];

/// Settings that are refused unless they are null, false or 0. A family that follows one removes it.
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

impl Config<'_> {
    /// Becomes the text model's own configuration, if it is that of a model with more.
    pub fn enter_text(&mut self) -> Result<()> {
        if self.get("text_config").is_some() {
            *self = self.object("text_config")?;
        }
        self.refuse_other_files()
    }

    /// The soft cap on the logits, for a family that follows it.
    pub fn take_logit_cap(&mut self) -> Result<Option<f32>> {
        self.float("final_logit_softcapping").inspect(|_| _ = self.values.remove("final_logit_softcapping"))
    }

    /// A norm whose epsilon is under `key`.
    pub fn norm(&self, kind: NormKind, key: &str) -> Result<Norm> {
        Ok(Norm::new(kind, self.required(key, Self::float)?))
    }

    pub fn rms_norm(&self) -> Result<Norm> {
        self.norm(NormKind::Rms, "rms_norm_eps")
    }

    /// The heads and their size.
    pub fn attention_without_rope(&self) -> Result<Attention> {
        let hidden = self.required("hidden_size", Self::size)?;
        let heads = self.required("num_attention_heads", Self::size)?;
        let head_dim = self.size("head_dim")?.unwrap_or(hidden / heads.max(1));
        Ok(Attention::new(heads, self.size("num_key_value_heads")?.unwrap_or(heads), head_dim))
    }

    /// The same, with rope on the whole of each head.
    pub fn attention(&self) -> Result<Attention> {
        let attention = self.attention_without_rope()?;
        let rope = self.rope(&self.rope_parameters()?, "rope_theta", attention.head_dim)?;
        Ok(attention.with_rope(rope))
    }

    /// Llama's feed-forward block.
    pub fn dense(&self) -> Result<Dense> {
        self.dense_with("hidden_act", Activation::Silu)
    }

    /// The same with the function that `key` names, or else the `usual` one.
    pub fn dense_with(&self, key: &str, usual: Activation) -> Result<Dense> {
        let hidden = self.required("hidden_size", Self::size)?;
        let width = self.size("intermediate_size")?.unwrap_or(hidden.saturating_mul(4));
        Ok(Dense { activation: self.activation(key, usual)?, ..Dense::new(width) })
    }

    /// The function that `key` names, or else the `usual` one.
    pub fn activation(&self, key: &str, usual: Activation) -> Result<Activation> {
        self.text(key)?.map_or(Ok(usual), |name| activation(self.file, key, name))
    }

    /// Experts that are each like the dense block, and are the `usual` number unless another is given.
    pub fn experts(&mut self, usual: usize) -> Result<Experts> {
        let count = self.size("num_local_experts")?.or(self.size("num_experts")?).unwrap_or(usual);
        self.values.remove("num_local_experts");
        Ok(Experts::new(self.dense()?, count, self.required("num_experts_per_tok", Self::size)?))
    }

    /// For each layer, whether `layer_types` gives it the second of the two `kinds` that a family has.
    pub fn layer_types(&self, kinds: [&str; 2]) -> Result<Option<Vec<bool>>> {
        let Some(types) = self.texts("layer_types")? else { return Ok(None) };
        let count = self.required("num_hidden_layers", Self::size)?;
        if types.len() != count {
            return Err(self.wrong(format!("layer_types lists {} layers of {count}", types.len())));
        }
        if let Some(kind) = types.iter().find(|kind| !kinds.contains(kind)) {
            let why = format!("its layer_types has {}, which is not implemented", quoted(kind));
            return Err(unsupported(self.file, why, format!("Use a model with {}.", kinds.join(" or "))));
        }
        Ok(Some(types.iter().map(|&kind| kind == kinds[1]).collect()))
    }

    /// A decoder whose layers are all like `layer`. A window that would hide a position is refused.
    pub fn decoder(&self, layer: Layer) -> Result<Spec> {
        let mut spec = self.windowed_decoder(layer, |_| Ok(true))?;
        let context = spec.context;
        for attention in spec.attention_mut() {
            // It is dropped, since one that passes here could still cut a lengthened context.
            if attention.window.take().is_some_and(|window| (1..context).contains(&window)) {
                return Err(self.refuse("sliding_window"));
            }
        }
        Ok(spec)
    }

    /// The same with `sliding_window` in the layers that `layer_types` names, or without that key, in those
    /// of whose index `slides` is true.
    pub fn windowed_decoder(&self, layer: Layer, slides: impl Fn(usize) -> Result<bool>) -> Result<Spec> {
        let size = |key| self.required(key, Self::size);
        let sizes = [size("vocab_size")?, size("max_position_embeddings")?, size("hidden_size")?];
        let count = size("num_hidden_layers")?;
        let (window, types) = (self.size("sliding_window")?, self.layer_types(LAYER_TYPES)?);
        let mut spec = Spec::repeating(self.file, (layer, count), sizes)?;
        for (index, attention) in spec.attention_mut().enumerate() {
            attention.window = match types.as_ref().map(|types| types[index]) {
                None if window.is_some() && slides(index)? => window,
                None | Some(false) => None,
                Some(true) => Some(window.ok_or_else(|| {
                    self.wrong("layer_types has sliding_attention, but no sliding_window is in use".into())
                })?),
            };
        }
        Ok(Spec { tied: self.is_true("tie_word_embeddings")?, ..spec })
    }

    /// Refuses each setting that `spec` does not follow.
    pub fn refuse_settings(&self, spec: &Spec) -> Result<()> {
        let is_on = |key: &&str| {
            self.get(key).is_some_and(|value| match value {
                Value::Object(entries) => !entries.is_empty(),
                _ => *value != false && *value != 0.0,
            })
        };
        let biases = [
            ("attention_bias", spec.attention().all(|attention| attention.qkv_bias)),
            ("mlp_bias", spec.layers.iter().all(|layer| layer.dense().is_some_and(|dense| dense.bias))),
        ];
        let lacking = biases.into_iter().filter_map(|(key, present)| (!present).then_some(key));
        let bidirectional = (self.flag("is_causal")? == Some(false)).then_some("is_causal");
        match NOT_IMPLEMENTED.into_iter().chain(lacking).find(is_on).or(bidirectional) {
            Some(key) => Err(self.refuse(key)),
            None => Ok(()),
        }
    }

    /// Refuses a configuration that stands for another file, or for weights that another tool must unpack.
    pub fn refuse_other_files(&self) -> Result<()> {
        if let Some(other) =
            self.texts("configuration_files")?.into_iter().flatten().find(|&name| name != CONFIG)
        {
            let why = format!(
                "its configuration_files has {}, which transformers may read in its place",
                quoted(other)
            );
            let fix = "Copy the newest of those files over it, without that key.";
            return Err(unsupported(self.file, why, fix));
        }
        let Some(scheme) = self.get("quantization_config").or(self.get("quantization")) else {
            return Ok(());
        };
        #[cfg(not(target_family = "wasm"))]
        match scheme["quant_method"].as_str() {
            Some("fp8") => return self.object("quantization_config")?.refuse_other_fp8(),
            Some("mxfp4") => return Ok(()),
            _ => (),
        }
        let method = scheme["quant_method"].as_str().map_or("another tool".to_owned(), quoted);
        Err(unsupported(
            self.file,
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

    /// Refuses a `quantization_config` whose weights are not E4M3 with a scale for whole blocks of FP8.
    #[cfg(not(target_family = "wasm"))]
    fn refuse_other_fp8(&self) -> Result<()> {
        self.refuse_other_than("fmt", &["e4m3"])?;
        self.refuse_other_than("expert_dtype", &["fp8"])?;
        let len = surefoot_core::Format::FP8.block_len();
        match self.sizes("weight_block_size")?.as_deref() {
            None => Ok(()),
            Some(&[rows, cols]) if rows.is_power_of_two() && cols.is_power_of_two() && cols >= len => Ok(()),
            Some(sides) => Err(unsupported(
                self.file,
                format!(
                    "its weight_block_size is {sides:?}, and FP8 is read in blocks whose two sides are powers of two, \
                     with {len} columns or more"
                ),
                "Use a GGUF file of this model, or its original weights.",
            )),
        }
    }
}
