//! A spec as GGUF's keys, in both directions: the reader and the writer from which a family's are built.

pub(crate) mod read;
pub(crate) mod write;

use surefoot_core::NormKind;

pub const ARCHITECTURE: &str = "general.architecture";

// Each of these follows the architecture's name and a dot.
pub const CONTEXT: &str = "context_length";
pub const LAYERS: &str = "block_count";
pub const HIDDEN: &str = "embedding_length";
pub const FEED_FORWARD: &str = "feed_forward_length";
pub const EXPERTS: &str = "expert_count";
pub const CHOSEN: &str = "expert_used_count";
pub const EXPERT_WIDTH: &str = "expert_feed_forward_length";
pub const SHARED_WIDTH: &str = "expert_shared_feed_forward_length";
pub const NORMALIZED: &str = "expert_weights_norm";
pub const WEIGHT_SCALE: &str = "expert_weights_scale";
pub const GATING_FUNCTION: &str = "expert_gating_func";
pub const LAYER_EMBEDDING: &str = "embedding_length_per_layer_input";
pub const TAPS: &str = "shortconv.l_cache";
pub const VOCABULARY: &str = "vocab_size";
pub const ACTIVATION: &str = "hidden_activation";
pub const SOFTCAP: &str = "final_logit_softcapping";
pub const HEADS: &str = "attention.head_count";
pub const KV_HEADS: &str = "attention.head_count_kv";
pub const KEY_LENGTH: &str = "attention.key_length";
pub const VALUE_LENGTH: &str = "attention.value_length";
pub const WINDOW_KEY_LENGTH: &str = "attention.key_length_swa";
pub const WINDOW_VALUE_LENGTH: &str = "attention.value_length_swa";
pub const ATTENTION_SCALE: &str = "attention.scale";
pub const CAUSAL: &str = "attention.causal";
pub const WINDOW: &str = "attention.sliding_window";
pub const WINDOW_PATTERN: &str = "attention.sliding_window_pattern";
pub const ROPE_DIMS: &str = "rope.dimension_count";
pub const ROPE_SECTIONS: &str = "rope.dimension_sections";
pub const ROPE_BASE: &str = "rope.freq_base";
pub const WINDOW_ROPE_BASE: &str = "rope.freq_base_swa";
pub const SCALING: &str = "rope.scaling.type";
pub const FACTOR: &str = "rope.scaling.factor";
pub const ORIGINAL: &str = "rope.scaling.original_context_length";
pub const MAGNITUDE: &str = "rope.scaling.attn_factor";
pub const YARN_MAGNITUDE: &str = "rope.scaling.yarn_attn_factor";
pub const BETA_FAST: &str = "rope.scaling.yarn_beta_fast";
pub const BETA_SLOW: &str = "rope.scaling.yarn_beta_slow";
pub const TRUNCATE: &str = "rope.scaling.yarn_truncate";

/// A value of [`GATING_FUNCTION`].
pub const SIGMOID: usize = 2;

// The tensors that belong to rope.
const DIVISORS: &str = "rope_freqs.weight";
const SHORT_DIVISORS: &str = "rope_factors_short.weight";
const LONG_DIVISORS: &str = "rope_factors_long.weight";

pub fn epsilon_key(kind: NormKind) -> &'static str {
    match kind {
        NormKind::Rms => "attention.layer_norm_rms_epsilon",
        NormKind::Layer => "attention.layer_norm_epsilon",
    }
}
