//! Changes to a spec that each take one mechanism out of a model.

use std::sync::Arc;

use surefoot_core::{Activation, DeltaGate, Gating, HeadOrder, NormKind, Pairing};
use surefoot_models::{
    Attended, Attention, DeltaNet, Dense, Experts, FeedForward, Indexer, KeySource, Mixer, NGrams, Norm,
    Relative, Residual, Rotary, Scaling, Spec,
};

/// Takes one thing out of a model.
pub type Removal = (&'static str, fn(&mut Spec));

fn attention(spec: &mut Spec, edit: fn(&mut Attention)) {
    spec.attention_mut().for_each(edit);
}

/// Edits the rope of the layers that see furthest.
fn rope(spec: &mut Spec, edit: fn(&mut Rotary)) {
    let old = spec.ropes()[0].clone();
    let mut new = old.clone();
    edit(Arc::make_mut(&mut new));
    let ropes = spec.attention_mut().flat_map(|attention| &mut attention.rope);
    ropes.filter(|rope| Arc::ptr_eq(rope, &old)).for_each(|rope| *rope = new.clone());
}

fn norms(spec: &mut Spec, edit: fn(&mut Norm)) {
    for norms in spec.layers.iter_mut().flat_map(|it| [&mut it.mixer_norms, &mut it.feed_forward_norms]) {
        edit(&mut norms.before);
    }
    edit(&mut spec.output_norm);
}

fn experts(spec: &mut Spec, edit: fn(&mut Experts)) {
    for layer in &mut spec.layers {
        if let FeedForward::Experts(experts) | FeedForward::Both(_, experts) = &mut layer.feed_forward {
            edit(experts);
        }
    }
}

fn delta_nets(spec: &mut Spec, edit: fn(&mut DeltaNet)) {
    for layer in &mut spec.layers {
        if let Mixer::DeltaNet(net) = &mut layer.mixer {
            edit(net);
        }
    }
}

pub const PAIRING: Removal = ("the order of Q and K rows", |spec| {
    attention(spec, |it| {
        it.pairing = if it.pairing == Pairing::Halves { Pairing::Adjacent } else { Pairing::Halves }
    });
});
pub const ROPE_BASE: Removal = ("rope's base", |spec| rope(spec, |it| it.base = 1e4));
pub const SCALING: Removal = ("rope scaling", |spec| rope(spec, |it| it.scaling = Scaling::None));
pub const MAGNITUDE: Removal = ("rope's attention factor", |spec| rope(spec, |it| it.magnitude = 1.0));
pub const WINDOW_ROPE: Removal = ("the windowed layers' rope", |spec| {
    let rope = spec.ropes()[0].clone();
    spec.attention_mut().for_each(|it| it.rope = Some(rope.clone()));
});
pub const WINDOW: Removal = ("the window", |spec| attention(spec, |it| it.window = None));
pub const WINDOW_EDGE: Removal = ("the window's last position", |spec| {
    attention(spec, |it| it.window = it.window.map(|window| window - 1))
});
pub const QKV_BIAS: Removal = ("the QKV bias", |spec| attention(spec, |it| it.qkv_bias = false));
pub const OTHER_BIASES: Removal = ("the other biases", |spec| {
    attention(spec, |it| it.output_bias = false);
    for layer in &mut spec.layers {
        layer.feed_forward = FeedForward::Dense(Dense { bias: false, ..*layer.dense().unwrap() });
    }
});
pub const HEAD_NORMS: Removal = ("the head norms", |spec| attention(spec, |it| it.head_norm = None));
pub const POST_NORMS: Removal = ("the post norms", |spec| {
    spec.layers.iter_mut().for_each(|it| (it.mixer_norms.after, it.feed_forward_norms.after) = (None, None));
});
pub const EMBEDDING_SCALE: Removal = ("the embedding's scale", |spec| spec.embedding_scale = 1.0);
pub const RESIDUAL_SCALE: Removal = ("the residual scale", |spec| spec.residual_scale = 1.0);
pub const LOGIT_SCALE: Removal = ("the logits' scale", |spec| spec.logit_scale = 1.0);
pub const QUERY_SCALE: Removal =
    ("the attention's own scale", |spec| attention(spec, |it| it.scale = (it.head_dim as f32).powf(-0.5)));
pub const LAYER_NORM: Removal =
    ("LayerNorm's mean and bias", |spec| norms(spec, |it| it.kind = NormKind::Rms));
pub const EPSILON: Removal = ("epsilon", |spec| norms(spec, |it| it.epsilon = 0.0));
pub const LAST_EXPERT: Removal =
    ("the last chosen expert", |spec| experts(spec, |it| it.routing.chosen -= 1));
pub const CHOICE: Removal =
    ("the choice of experts", |spec| experts(spec, |it| it.routing.chosen = it.count));
pub const WEIGHING: Removal =
    ("the experts' weighing", |spec| experts(spec, |it| it.routing.normalized ^= true));
pub const EXPERT_FUNCTION: Removal =
    ("the experts' function", |spec| experts(spec, |it| it.activation = Activation::GeluErf));
pub const SHARED_EXPERT: Removal = ("the shared expert", |spec| experts(spec, |it| it.shared_width = None));
pub const ATTENTION_GATE: Removal = ("attention's gate", |spec| attention(spec, |it| it.gate = None));
pub const PARTIAL_ROPE: Removal = ("rope's share of a head", |spec| rope(spec, |it| it.dims *= 4));
pub const DELTA_EPSILON: Removal =
    ("DeltaNet's epsilon", |spec| delta_nets(spec, |it| it.norm.epsilon = 0.0));
pub const HEAD_ORDER: Removal = ("the order of value heads", |spec| {
    delta_nets(spec, |it| {
        it.order = if it.order == HeadOrder::Tiled { HeadOrder::Grouped } else { HeadOrder::Tiled }
    });
});

fn indexers(spec: &mut Spec, edit: fn(&mut Indexer)) {
    spec.attention_mut().flat_map(|it| &mut it.indexer).for_each(edit);
}

fn n_grams(spec: &mut Spec, edit: fn(&mut NGrams)) {
    spec.layers.iter_mut().flat_map(|layer| &mut layer.n_grams).map(Arc::make_mut).for_each(edit);
}

fn relative(spec: &mut Spec, edit: fn(&mut Relative)) {
    spec.attention_mut().flat_map(|it| &mut it.relative).for_each(edit);
}

fn attended(spec: &mut Spec, edit: fn(&mut Attended)) {
    if let Residual::Attended(attended) = &mut spec.residual {
        edit(attended);
    }
}

pub const INDEXER: Removal = ("the indexer", |spec| attention(spec, |it| it.indexer = None));
pub const LAST_GROUP: Removal =
    ("the indexer's last group", |spec| indexers(spec, |it| it.budget -= it.group));
pub const GROUP_SIZE: Removal = ("the indexer's size of group", |spec| indexers(spec, |it| it.group *= 2));
pub const INDEXER_GAINS: Removal =
    ("the indexer's gains", |spec| indexers(spec, |it| it.norm.has_gain = false));
pub const N_GRAMS: Removal = ("the n-grams", |spec| spec.layers.iter_mut().for_each(|it| it.n_grams = None));
pub const N_GRAM_END: Removal = ("the n-grams' restart", |spec| n_grams(spec, |it| it.boundary += 1));
pub const HASH_WIDTH: Removal = ("the hash's upper bits", |spec| {
    n_grams(spec, |it| it.multipliers.iter_mut().for_each(|it| *it &= 0xffff_ffff))
});
pub const DELTA_GATE: Removal = ("DeltaNet's own gate", |spec| {
    delta_nets(spec, |it| {
        it.gate = if it.gate == DeltaGate::Silu { DeltaGate::Sigmoid } else { DeltaGate::Silu }
    });
});
pub const LOGIT_CAP: Removal = ("the soft cap", |spec| spec.logit_cap = None);
pub const VALUE_NORM: Removal = ("the values' norm", |spec| attention(spec, |it| it.value_norm = None));
pub const LAYER_FACTORS: Removal =
    ("the layers' factors", |spec| spec.layers.iter_mut().for_each(|it| it.has_factor = false));
pub const LAYER_EMBEDDINGS: Removal = ("the layers' embeddings", |spec| spec.layer_embeddings = None);
pub const SHARED_CACHE: Removal = ("the choice of the shared cache", |spec| {
    attention(spec, |it| {
        if let KeySource::Layer(source) = &mut it.keys {
            *source -= 2;
        }
    });
});
pub const EXPERTS_BESIDE: Removal = ("the experts beside the dense block", |spec| {
    spec.layers.iter_mut().for_each(|it| it.feed_forward = FeedForward::Dense(*it.dense().unwrap()));
});
pub const EXPERT_FACTORS: Removal =
    ("the experts' factors", |spec| experts(spec, |it| it.has_factors = false));
pub const SINKS: Removal = ("the sinks", |spec| attention(spec, |it| it.has_sinks = false));
pub const EXPERT_BIASES: Removal = ("the experts' biases", |spec| experts(spec, |it| it.has_biases = false));
pub const GATING: Removal = ("the experts' own gating", |spec| experts(spec, |it| it.gating = Gating::Plain));
pub const CLAMP: Removal =
    ("the clamp", |spec| experts(spec, |it| it.gating = Gating::Clamped { limit: 1e9, alpha: 1.702 }));
pub const SIGMOID: Removal = ("the router's sigmoid", |spec| experts(spec, |it| it.sigmoid = None));
pub const ROUTER_BIAS: Removal = ("the router's bias", |spec| {
    experts(spec, |it| it.sigmoid.iter_mut().for_each(|it| it.has_bias = false))
});
pub const WEIGHT_SCALE: Removal =
    ("the weights' scale", |spec| experts(spec, |it| it.sigmoid.iter_mut().for_each(|it| it.scale = 1.0)));
pub const EMBEDDING_NORM: Removal = ("the embedding's norm", |spec| spec.embedding_norm = None);
pub const NO_ROPE: Removal = ("the layers without rope", WINDOW_ROPE.1);
pub const PASSES: Removal = ("the last pass", |spec| attended(spec, |it| it.passes -= 1));
pub const BLOCKS: Removal = ("the size of the residuals' blocks", |spec| attended(spec, |it| it.block = 1));
pub const HEAD_CLIP: Removal = ("the heads' clip", |spec| relative(spec, |it| it.head_limit = 1e9));
pub const BIAS_CLIP: Removal = ("the position bias's clip", |spec| relative(spec, |it| it.bias_limit = 1e9));
pub const GROWTH: Removal = ("the queries' growth", |spec| relative(spec, |it| it.growth = 0.0));
