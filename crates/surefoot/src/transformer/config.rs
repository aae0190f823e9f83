//! The shape of a hand-built transformer, and the config.json that says it.

use serde_json::json;
use surefoot_models::{Family, Spec};

use crate::{DType, Error, ErrorKind, Result};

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
        Ok(self.spec()?.needed()?.into_iter().map(|weight| (weight.name, weight.shape)).collect())
    }

    pub(super) fn json(&self, dtype: DType) -> String {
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
                "rope_theta": plain(self.rope_base.unwrap_or(1e4)),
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
        config["torch_dtype"] = if dtype == DType::F16 {
            "float16"
        } else if dtype == DType::BF16 {
            "bfloat16"
        } else {
            "float32"
        }
        .into();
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
        Spec::from_config(self.json(DType::F32).as_bytes()).map_err(|error| wrong(error.problem().why()))
    }

    /// The config that says all of `spec`, if there is one.
    pub(super) fn of(spec: &Spec) -> Option<Self> {
        let config = Self {
            form: if spec.family == Family::Gpt2 { Form::Classic } else { Form::Llama },
            vocabulary: spec.vocabulary,
            context: spec.context,
            hidden: spec.hidden,
            feed_forward: spec.feed_forward,
            layers: spec.layers(),
            heads: spec.heads,
            kv_heads: Some(spec.kv_heads).filter(|&heads| heads != spec.heads),
            epsilon: spec.epsilon,
            rope_base: spec.rope.as_ref().map(|rope| rope.base).filter(|&base| base != 1e4),
            tied: spec.tied,
        };
        config.spec().is_ok_and(|own| format!("{own:?}") == format!("{spec:?}")).then_some(config)
    }
}
