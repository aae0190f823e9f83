//! The shape of a hand-built transformer, as a spec and as the config.json that transformers reads.

use surefoot_core::NormKind;
use surefoot_models::families::{gpt2, llama};
use surefoot_models::{Attention, Dense, Family, Layer, Norm, Rotary, Spec};

use crate::{Error, ErrorKind, Result};

/// The two kinds of decoder that can be built by hand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Form {
    /// Rotary positions, RMSNorm, and a feed-forward block of three matrices gated by SiLU. No biases.
    Llama,
    /// Learnt positions, LayerNorm before each block, and a feed-forward block of two matrices round GELU's
    /// tanh form. Every norm and every matrix in a layer has a bias. It is saved as GPT-2.
    Classic,
}

impl Form {
    pub(super) fn family(self) -> &'static Family {
        match self {
            Self::Llama => &llama::FAMILY,
            Self::Classic => &gpt2::FAMILY,
        }
    }
}

const ROPE_BASE: f32 = 1e4;

/// The sizes of a [`Transformer`](crate::Transformer). Start from [`tiny`](Self::tiny) and change the fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TransformerConfig {
    /// Its kind.
    pub form: Form,
    /// How many token ids there are.
    pub vocabulary: usize,
    /// The most positions.
    pub context: usize,
    /// The width of the residual stream, which the heads share evenly.
    pub hidden: usize,
    /// The width inside the feed-forward block.
    pub feed_forward: usize,
    /// How many layers there are.
    pub layers: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads, if the Llama form is to have fewer than `heads`.
    pub kv_heads: Option<usize>,
    /// Added under the square root of every norm.
    pub epsilon: f32,
    /// The base of the Llama form's rotary frequencies, if it is not 10,000.
    pub rope_base: Option<f32>,
    /// Whether the token embedding is also the output matrix.
    pub tied: bool,
}

impl TransformerConfig {
    /// Two layers of width 64 with 4 heads, 256 token ids and 128 positions.
    pub fn tiny(form: Form) -> Self {
        Self {
            form,
            vocabulary: 256,
            context: 128,
            hidden: 64,
            feed_forward: 128,
            layers: 2,
            heads: 4,
            kv_heads: None,
            epsilon: 1e-5,
            rope_base: None,
            tied: false,
        }
    }

    /// The name and the shape of each weight, such as `blk.0.attn_q.weight`. A matrix is `[outputs, inputs]`.
    pub fn weights(&self) -> Result<Vec<(String, Vec<usize>)>> {
        let needed = self.form.family().needed(&self.spec()?)?;
        Ok(needed.into_iter().map(|weight| (weight.name, weight.shape)).collect())
    }

    #[cfg(not(target_family = "wasm"))]
    pub(super) fn json(&self, dtype: crate::DType) -> String {
        use serde_json::json;

        use crate::DType;
        // Through its shortest text, so that 1e-5 is not written with seventeen digits.
        let plain = |number: f32| number.to_string().parse::<f64>().ok();
        let mut config = match self.form {
            Form::Llama => json!({
                "architectures": ["LlamaForCausalLM"],
                "model_type": "llama",
                "max_position_embeddings": self.context,
                "hidden_size": self.hidden,
                "intermediate_size": self.feed_forward,
                "num_hidden_layers": self.layers,
                "num_attention_heads": self.heads,
                "num_key_value_heads": self.kv_heads.unwrap_or(self.heads),
                "rms_norm_eps": plain(self.epsilon),
                "rope_theta": plain(self.rope_base.unwrap_or(ROPE_BASE)),
            }),
            Form::Classic => json!({
                "architectures": ["GPT2LMHeadModel"],
                "model_type": "gpt2",
                "n_positions": self.context,
                "n_embd": self.hidden,
                "n_inner": self.feed_forward,
                "n_layer": self.layers,
                "n_head": self.heads,
                "layer_norm_epsilon": plain(self.epsilon),
            }),
        };
        config["vocab_size"] = self.vocabulary.into();
        config["tie_word_embeddings"] = self.tied.into();
        (config["bos_token_id"], config["eos_token_id"]) = Default::default();
        config["torch_dtype"] = json!(match dtype {
            DType::F16 => "float16",
            DType::BF16 => "bfloat16",
            _ => "float32",
        });
        format!("{config:#}\n")
    }

    pub(super) fn spec(&self) -> Result<Spec> {
        let wrong = |why: &str| {
            Error::new(ErrorKind::Shape, "cannot build a transformer", why, "Correct its config.")
        };
        let is_classic = self.form == Form::Classic;
        if is_classic && (self.rope_base.is_some() || self.kv_heads.is_some_and(|heads| heads != self.heads))
        {
            return Err(wrong("the classic form has no rope_base, and no kv_heads of its own"));
        }
        if !self.epsilon.is_finite() || self.rope_base.is_some_and(|base| !base.is_finite()) {
            return Err(wrong("its epsilon or its rope_base is not finite"));
        }
        if !self.hidden.is_multiple_of(self.heads) {
            return Err(wrong(&format!(
                "{} heads cannot share a width of {} evenly",
                self.heads, self.hidden
            )));
        }
        let head_dim = self.hidden / self.heads.max(1);
        let attention = Attention::new(self.heads, self.kv_heads.unwrap_or(self.heads), head_dim);
        let (dense, norm) = (Dense::new(self.feed_forward), |kind| Norm::new(kind, self.epsilon));
        let layer = match self.form {
            Form::Llama => {
                let rope = Rotary::plain(self.rope_base.unwrap_or(ROPE_BASE), head_dim);
                Layer::new(attention.with_rope(rope), dense, norm(NormKind::Rms))
            }
            Form::Classic => {
                gpt2::layer(attention, Dense { activation: gpt2::GELU, ..dense }, norm(NormKind::Layer))
            }
        };
        let spec = Spec::repeating("", (layer, self.layers), [self.vocabulary, self.context, self.hidden]);
        let spec = spec.map(|spec| Spec { learnt_positions: is_classic, tied: self.tied, ..spec });
        spec.and_then(|spec| spec.check("").and(Ok(spec))).map_err(|error| wrong(error.problem().why()))
    }

    /// The config that says all of `spec`, if there is one.
    pub(super) fn of(family: &Family, spec: &Spec) -> Option<Self> {
        let (attention, dense) = (spec.attention().next()?, spec.layers.first()?.dense()?);
        let config = Self {
            form: [Form::Llama, Form::Classic].into_iter().find(|form| form.family().name == family.name)?,
            vocabulary: spec.vocabulary,
            context: spec.context,
            hidden: spec.hidden,
            feed_forward: dense.width,
            layers: spec.layers.len(),
            heads: attention.heads,
            kv_heads: Some(attention.kv_heads).filter(|&heads| heads != attention.heads),
            epsilon: spec.output_norm.epsilon,
            rope_base: attention.rope.as_ref().map(|rope| rope.base).filter(|&base| base != ROPE_BASE),
            tied: spec.tied,
        };
        config.spec().is_ok_and(|own| format!("{own:?}") == format!("{spec:?}")).then_some(config)
    }
}
