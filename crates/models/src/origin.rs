//! The kind of file that a checkpoint came from, which decides its tensors' names and which of them are joined.

use std::collections::BTreeMap;

use surefoot_files::StoredTensor;
use surefoot_files::gguf::Metadata;

use crate::layout::{Layout, Prefixes};
use crate::parameter::{Parameter, Part, Place};
use crate::spec::Spec;

/// Whose conventions the tensors follow.
#[derive(Clone, Debug)]
pub(crate) enum Origin {
    Transformers(Prefixes),
    Gguf(Metadata),
}

impl Origin {
    pub fn name(&self, layout: &Layout, parameter: Parameter) -> String {
        match *self {
            Self::Transformers(prefixes) => layout.name(parameter, prefixes),
            Self::Gguf(_) => layout.gguf_name(parameter),
        }
    }

    /// The name of one `expert` of the `stack`, in files that hold each in a tensor of its own.
    pub fn expert_name(&self, stack: &str, expert: usize) -> String {
        match self {
            Self::Transformers(_) => stack.replace(".experts.", &format!(".experts.{expert}.")) + ".weight",
            Self::Gguf(_) => stack.replace("_exps.", &format!(".{expert}.")),
        }
    }

    /// The parts that hold several of the decoder's matrices in one of `tensors`. Those that a converter joins or
    /// not, as it is asked, are looked for in the first layer that could have them.
    pub fn fused_parts(
        &self,
        spec: &Spec,
        layout: &Layout,
        tensors: &BTreeMap<String, StoredTensor>,
    ) -> Vec<Part> {
        let optional = match self {
            Self::Transformers(_) => vec![Part::ExpertGateUp],
            Self::Gguf(_) => [&[Part::Qkv][..], &Part::MERGED].concat(),
        };
        let is_present = |&&part: &&Part| {
            let layer =
                (0..spec.layers.len()).find(|&layer| part.sides_in(Place::new(spec, Some(layer))).is_some());
            layer.is_some()
                && tensors.contains_key(&self.name(layout, Parameter { part, layer, bias: false }))
        };
        let always = layout.fused.iter().filter(|part| !optional.contains(part));
        optional.iter().filter(is_present).chain(always).copied().collect()
    }
}
