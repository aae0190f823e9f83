//! How a family's tensors lie in a checkpoint of transformers: their names and their quirks.

use std::collections::BTreeMap;

use surefoot_core::Result;
use surefoot_files::StoredTensor;
use surefoot_files::tensor::Extent;

use crate::parameter::{Kind, Parameter, Part};
use crate::parts::map_holders;
use crate::spec::Spec;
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
    /// Those of [`Part::MERGED`] that llama.cpp reads in no other form.
    pub stays_merged: &'static [Part],
    /// Undoes the quirks of a tensor that has others than these.
    pub own_view: fn(&StoredTensor, Parameter, &Spec) -> Result<Option<View>>,
    /// Sorts out the tensors, by their loaded names, that are not simply one parameter's.
    pub settle: fn(&mut Spec, &mut BTreeMap<String, StoredTensor>, Extent) -> Result<()>,
}

/// What one of the tensors is called whose rows, one after the other, are those of the tensor `name`.
pub(crate) fn piece_name(name: &str, number: usize) -> String {
    format!("{name}#{number}")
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
        stays_merged: &[],
        own_view: |_, _, _| Ok(None),
        settle: |_, _, _| Ok(()),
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
        if parameter.part.is_stack() {
            name.trim_end_matches(".weight").replace(".bias", "_bias")
        } else {
            name
        }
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

    /// The linear modules but the head, which an adapter may update.
    pub fn linear_modules(&self, spec: &Spec) -> Result<Vec<Parameter>> {
        Ok(map_holders(spec, self.fused, Ok)?.into_iter().filter(|place| place.is_linear(spec)).collect())
    }

    /// The `tensor` that is saved for `parameter`, with its quirks undone.
    pub fn view(&self, tensor: &StoredTensor, parameter: Parameter, spec: &Spec) -> Result<View> {
        if let Some(view) = (self.own_view)(tensor, parameter, spec)? {
            return Ok(view);
        }
        let is_gain =
            parameter.part.kind().map_or(parameter.sides(spec).1.is_none(), |kind| kind == Kind::Gain);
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
            ref shape if self.gains_less_one && is_gain => {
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

    /// What SmolVLM has in place of that.
    pub(crate) const TEXT_MODEL: &str = "model.text_model.";

    /// Language models, older ones, bare models, and the layouts of multimodal checkpoints.
    pub(crate) const ALL: [Self; 6] = [
        Self { head: "", body: "model." },
        Self { head: "", body: "transformer." },
        Self { head: "", body: "" },
        Self { head: "language_model.", body: "language_model.model." },
        Self::MULTIMODAL,
        Self { head: "", body: Self::TEXT_MODEL },
    ];
}

/// Whether a tensor is known to play no part in a text model: a tower for images or sound, a head that predicts further
/// tokens, or a saved constant.
pub(crate) fn is_spare(name: &str) -> bool {
    let name = name.strip_prefix("model.").unwrap_or(name);
    [
        "v.",
        "a.",
        "mm.",
        "vision_",
        "audio_tower.",
        "embed_vision.",
        "embed_audio.",
        "multi_modal_projector.",
        "connector.",
        "visual.",
        "mtp.",
    ]
    .iter()
    .any(|start| name.starts_with(start))
        || [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"].iter().any(|end| name.ends_with(end))
}
