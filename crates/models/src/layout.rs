//! How a family's tensors lie in a checkpoint of transformers: their names and their quirks.

use surefoot_core::Result;
use surefoot_files::StoredTensor;

use crate::parameter::{Parameter, Part};
use crate::spec::{Experts, FeedForward, Mixer, Spec};
use crate::view::View;

/// The names and the quirks of one family's tensors.
#[derive(Debug)]
pub(crate) struct Layout {
    /// What every name but the output matrix's starts with, once transformers has loaded the model.
    pub prefix: &'static str,
    /// What comes before a layer's number.
    pub layers: &'static str,
    /// The modules whose names are not Llama's.
    pub renamed: &'static [(Part, &'static str)],
    /// The same in GGUF.
    pub gguf_renamed: &'static [(Part, &'static str)],
    /// Pieces of the names in some checkpoints, each with what transformers puts in its place as it loads them.
    pub older_names: &'static [(&'static str, &'static str)],
    /// The parts that hold several of the decoder's matrices in one tensor.
    pub fused: &'static [Part],
    /// Whether the layers' matrices are `[inputs, outputs]`.
    pub transposed: bool,
    /// Whether a norm multiplies by one plus its weight. DeltaNet's never does.
    pub gains_less_one: bool,
}

impl Layout {
    pub const LLAMA: Self = Self {
        prefix: "model.",
        layers: "layers",
        renamed: &[],
        gguf_renamed: &[],
        older_names: &[],
        fused: &[],
        transposed: false,
        gains_less_one: false,
    };

    /// Those of the family's language models.
    pub fn prefixes(&self) -> Prefixes {
        Prefixes { head: "", body: self.prefix }
    }

    /// Such as `self_attn.q_proj`.
    pub fn module(&self, part: Part) -> &'static str {
        self.renamed.iter().find(|(renamed, _)| *renamed == part).map_or(part.names().1, |(_, name)| name)
    }

    /// Such as `model.layers.3.self_attn.q_proj.weight`.
    pub fn name(&self, parameter: Parameter, prefixes: Prefixes) -> String {
        let prefix = if parameter.part == Part::Output { prefixes.head } else { prefixes.body };
        let name = parameter.name(prefix, self.layers, self.module(parameter.part));
        if parameter.part.is_stack() { name.trim_end_matches(".weight").to_owned() } else { name }
    }

    /// The name that transformers gives the tensor that is saved as `name`.
    pub fn loaded_name(&self, name: &str) -> String {
        self.older_names.iter().fold(name.to_owned(), |name, (old, new)| name.replace(old, new))
    }

    /// Such as `blk.3.attn_q.weight`.
    pub fn gguf_name(&self, parameter: Parameter) -> String {
        let renamed = self.gguf_renamed.iter().find(|(renamed, _)| *renamed == parameter.part);
        renamed.map_or_else(|| parameter.gguf_name(), |(_, name)| parameter.name("", "blk", name))
    }

    /// The linear modules of the layers, which an adapter may update.
    pub fn linear_modules(&self, spec: &Spec) -> Vec<Parameter> {
        use Part::*;
        let mut modules = vec![];
        for (index, layer) in spec.layers.iter().enumerate() {
            let mixer = match layer.mixer {
                Mixer::Attention(_) => &[Query, Key, Value, AttentionOutput][..],
                Mixer::DeltaNet(_) => &[DeltaInput, DeltaGate, Decay, Strength, DeltaOutput],
            };
            let feed_forward = match layer.feed_forward {
                FeedForward::Dense(dense) => &[Gate, Up, Down][usize::from(!dense.gated)..],
                FeedForward::Experts(Experts { shared_width: None, .. }) => &[],
                FeedForward::Experts(_) => &[SharedGate, SharedUp, SharedDown, SharedScore],
            };
            let parameter = |&part| Parameter { part, layer: Some(index), bias: false };
            modules.extend(
                mixer.iter().chain(feed_forward).map(|part| parameter(part).holder(spec, self.fused).0),
            );
        }
        modules.dedup();
        modules
    }

    /// The `tensor` that is saved for `parameter`, with its quirks undone.
    pub fn view(&self, tensor: &StoredTensor, parameter: Parameter, spec: &Spec) -> Result<View> {
        match parameter.shape(spec)[..] {
            [rows, cols] if self.transposed && parameter.is_linear(spec) => {
                View::transposed(tensor, rows, cols)
            }
            ref shape if parameter.part == Part::DecayScale => {
                Ok(View::new(tensor, shape)?.restored(|log| -log.exp()))
            }
            ref shape if matches!(parameter.part, Part::DecayBias | Part::DeltaNorm) => {
                View::new(tensor, shape)
            }
            ref shape if self.gains_less_one && parameter.sides(spec).1.is_none() => {
                Ok(View::new(tensor, shape)?.restored(|gain| gain + 1.0))
            }
            ref shape => View::new(tensor, shape),
        }
    }
}

/// What the names in a transformers checkpoint start with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Prefixes {
    /// For the output matrix.
    head: &'static str,
    /// For all the rest.
    body: &'static str,
}

impl Prefixes {
    /// Those of the text model within a multimodal one, once transformers has loaded it.
    pub(crate) const MULTIMODAL: Self = Self { head: "", body: "model.language_model." };

    /// Language models, older ones, bare models, and the two layouts of multimodal checkpoints.
    pub(crate) const ALL: [Self; 5] = [
        Self { head: "", body: "model." },
        Self { head: "", body: "transformer." },
        Self { head: "", body: "" },
        Self { head: "language_model.", body: "language_model.model." },
        Self::MULTIMODAL,
    ];
}

/// Whether a tensor is known to play no part in a text model: a vision tower, a head that predicts further
/// tokens, or a saved constant.
pub(crate) fn is_spare(name: &str) -> bool {
    let name = name.strip_prefix("model.").unwrap_or(name);
    ["v.", "mm.", "vision_tower.", "multi_modal_projector.", "visual.", "mtp."]
        .iter()
        .any(|start| name.starts_with(start))
        || [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"].iter().any(|end| name.ends_with(end))
}
