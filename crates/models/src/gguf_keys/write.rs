//! The keys that most architectures share, written so that [`read`](super::read) gives the same spec back.

use std::sync::Arc;

use surefoot_core::{Activation, Result, setting};
use surefoot_files::gguf::{Metadata, Value};
use surefoot_files::message::unsupported;

use super::*;
use crate::checks::activation_name;
use crate::rope::{Rotary, Scaling, YARN_BETAS, yarn_magnitude};
use crate::spec::{Attention, Dense, Experts, FeedForward, Layer, Spec, inverse_root};

/// What llama.cpp takes for granted of an architecture. A model that differs is written with a warning.
pub(crate) struct Assumed {
    /// Where that is not one over the root of a head's size.
    pub attention_scale: Option<f32>,
    pub activation: Activation,
    /// Whether it reads the windows.
    pub windows: bool,
    /// Whether it gives the windowed layers a rope of their own.
    pub window_rope: bool,
}

impl Assumed {
    pub const LLAMA: Self =
        Self { attention_scale: None, activation: Activation::Silu, windows: false, window_rope: false };
}

/// A spec as a GGUF file states it.
pub(crate) struct Stated {
    pub(crate) architecture: &'static str,
    pub(crate) metadata: Metadata,
    /// The F32 vectors that the source does not hold, such as rope's.
    pub(crate) tensors: Vec<(String, Vec<f32>)>,
    /// The keys that matter to this model, and that llama.cpp does not read for its architecture.
    pub(crate) ours_alone: Vec<&'static str>,
}

impl Stated {
    /// Nothing but the architecture. Errors name `file`.
    pub fn new(file: &str, architecture: &'static str) -> Self {
        let mut metadata = Metadata::new(file);
        metadata.insert(ARCHITECTURE, architecture);
        Self { architecture, metadata, tensors: vec![], ours_alone: vec![] }
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.insert(format!("{}.{key}", self.architecture), value);
    }

    pub fn set_size(&mut self, key: &str, size: usize) {
        self.set(key, u32::try_from(size).unwrap_or(u32::MAX));
    }

    pub fn set_sizes(&mut self, sizes: impl IntoIterator<Item = (&'static str, usize)>) {
        sizes.into_iter().for_each(|(key, size)| self.set_size(key, size));
    }

    /// A size for each layer.
    pub fn set_list(&mut self, key: &str, sizes: impl IntoIterator<Item = usize>) {
        self.set(key, Value::array(sizes.into_iter().map(|size| u32::try_from(size).unwrap_or(u32::MAX))));
    }

    /// Sets a key that llama.cpp does not read, unless `value` is what it assumes.
    pub fn set_unusual<T: PartialEq + Into<Value>>(&mut self, key: &'static str, value: T, assumed: T) {
        if value != assumed {
            self.set(key, value);
            self.ours_alone.push(key);
        }
    }

    pub fn refuse(&self, why: &str) -> Result<()> {
        self.refusal(format!("{why}, which GGUF has no keys for"))
    }

    /// Refuses a model of which a file could be written, but not run.
    pub fn refuse_for_llama_cpp(&self, why: &str) -> Result<()> {
        self.refusal(format!("{why}, which llama.cpp cannot run"))
    }

    fn refusal(&self, why: String) -> Result<()> {
        let fix = format!("Run it from safetensors, with {} if it is too large.", setting("quant"));
        Err(unsupported(self.metadata.file(), why, fix))
    }

    /// States a decoder whose feed-forward blocks are alike, and whose attention differs in nothing but its
    /// windows and the windowed layers' rope. Any other mixer is for the family to state.
    pub fn decoder(&mut self, spec: &Spec, assumed: Assumed) -> Result<()> {
        if cfg!(target_family = "wasm") {
            // Each family points to this, which would keep it in a browser's module.
            return self.refusal("a browser writes no GGUF files".to_owned());
        }
        let mut mixers =
            Vec::from_iter(spec.attention().map(|it| ([it.heads, it.kv_heads, it.head_dim], it.scale)));
        let mut blocks = Vec::from_iter(spec.layers.iter().map(|layer| layer.feed_forward));
        mixers.dedup();
        blocks.dedup();
        let (&[([heads, kv_heads, head_dim], scale)], &[block]) = (&mixers[..], &blocks[..]) else {
            return self.refuse("its layers differ from each other");
        };
        let (width, activation) = match block {
            FeedForward::Dense(dense) => (dense.width, dense.activation),
            FeedForward::Experts(experts @ Experts { width, .. })
            | FeedForward::Both(Dense { width, .. }, experts) => {
                self.set_experts(experts);
                (width, experts.activation)
            }
        };
        spec.logit_cap.into_iter().for_each(|cap| self.set(SOFTCAP, cap));
        self.set_sizes([
            (CONTEXT, spec.context),
            (LAYERS, spec.layers.len()),
            (HIDDEN, spec.hidden),
            (FEED_FORWARD, width),
            (VOCABULARY, spec.vocabulary),
            (HEADS, heads),
            (KV_HEADS, kv_heads),
            (KEY_LENGTH, head_dim),
            (VALUE_LENGTH, head_dim),
        ]);
        self.set(epsilon_key(spec.output_norm.kind), spec.output_norm.epsilon);
        self.set_unusual(
            ATTENTION_SCALE,
            scale,
            assumed.attention_scale.unwrap_or(inverse_root(head_dim as f64)),
        );
        self.set_unusual(ACTIVATION, activation_name(activation), activation_name(assumed.activation));
        self.set_windows(spec, assumed.windows);
        let Some(&rope) = spec.ropes().first() else { return Ok(()) };
        self.set_rope(rope, spec)?;
        let windowed = spec.attention().find_map(|attention| attention.window.and(attention.rope.as_ref()));
        match windowed.filter(|own| assumed.window_rope || !Arc::ptr_eq(own, rope)).map(Arc::as_ref) {
            Some(&Rotary { base, scaling: Scaling::None, .. }) => self.set(WINDOW_ROPE_BASE, base),
            Some(_) => return self.refuse("its windowed layers have a scaled rope"),
            None => {}
        }
        Ok(())
    }

    /// The same for one whose layers may also differ in their numbers of heads and in the width of their dense blocks,
    /// whose windowed layers may have another size of head, and whose first layers may have no experts.
    pub fn varied_decoder(&mut self, spec: &Spec, assumed: Assumed) -> Result<()> {
        let head_dim = |slides| {
            let mut sizes = Vec::from_iter(
                spec.attention().filter(|it| it.window.is_some() == slides).map(|it| it.head_dim),
            );
            sizes.dedup();
            (sizes.len() < 2).then(|| sizes.pop())
        };
        let (Some(full), Some(windowed)) = (head_dim(false), head_dim(true)) else {
            return self.refuse("its layers of one kind differ in the size of their heads");
        };
        let (Some(first), Some(last)) = (spec.attention().next(), spec.layers.last()) else { return Ok(()) };
        let mut alike = spec.clone();
        alike.layers.iter_mut().for_each(|layer| layer.feed_forward = last.feed_forward);
        for own in alike.attention_mut() {
            (own.heads, own.kv_heads, own.head_dim) =
                (first.heads, first.kv_heads, full.unwrap_or(first.head_dim));
            // Only a scale that is not the usual one needs a key.
            let is_usual = assumed.attention_scale.is_none()
                && spec.attention().all(|it| it.scale == Attention::new(1, 1, it.head_dim).scale);
            own.scale = if is_usual { inverse_root(own.head_dim as f64) } else { own.scale };
        }
        self.decoder(&alike, assumed)?;
        self.set_sizes(
            windowed.into_iter().flat_map(|size| [(WINDOW_KEY_LENGTH, size), (WINDOW_VALUE_LENGTH, size)]),
        );
        type Size = fn(&Layer) -> Option<usize>;
        let sizes: [(_, Size); 3] = [
            (HEADS, |layer| Some(layer.attention()?.heads)),
            (KV_HEADS, |layer| Some(layer.attention()?.kv_heads)),
            (FEED_FORWARD, |layer| Some(layer.dense()?.width)),
        ];
        for (key, size) in sizes {
            let Some(usual) = spec.layers.iter().find_map(size) else { continue };
            match Vec::from_iter(spec.layers.iter().map(|layer| size(layer).unwrap_or(usual))) {
                sizes if sizes.iter().all(|&size| size == usual) => self.set_size(key, usual),
                sizes => self.set_list(key, sizes),
            }
        }
        Ok(())
    }

    fn set_experts(&mut self, experts: Experts) {
        self.set_sizes(experts.sigmoid.map(|_| (GATING_FUNCTION, SIGMOID)));
        self.set_size(EXPERTS, experts.count);
        self.set_size(CHOSEN, experts.routing.chosen);
        self.set_size(EXPERT_WIDTH, experts.width);
        experts.shared_width.into_iter().for_each(|width| self.set_size(SHARED_WIDTH, width));
        self.set_unusual(NORMALIZED, experts.routing.normalized, true);
    }

    fn set_windows(&mut self, spec: &Spec, are_read: bool) {
        let windows = Vec::from_iter(spec.attention().map(|attention| attention.window));
        let Some(&window) = windows.iter().flatten().next() else { return };
        self.set_size(WINDOW, window);
        if are_read || windows.contains(&None) {
            self.set(WINDOW_PATTERN, Value::array(windows.iter().map(Option::is_some)));
        }
        if !are_read && window < spec.context {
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
                self.tensors.push((DIVISORS.into(), rope.divisors(spec.context)?));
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
                self.tensors.extend([
                    (LONG_DIVISORS.into(), long.values()?),
                    (SHORT_DIVISORS.into(), short.values()?),
                ]);
            }
        }
        self.set(MAGNITUDE, magnitude);
        Ok(())
    }
}
