//! A decoder taken apart, for those who build one by hand: its weights by name.

use surefoot_core::{Format, GraphBuilder, Result, WeightId};

use crate::decoder::{self, Declare};
use crate::parameter::{Parameter, Prefixes};
use crate::{Family, Rotary, Spec};

/// One weight of a decoder, and its place in a transformers checkpoint.
#[derive(Clone, Debug)]
pub struct Needed {
    /// As in GGUF, but with queries, keys and values apart: `blk.0.attn_q.weight`.
    pub name: String,
    /// `[outputs, inputs]` for a matrix, `[len]` for a gain or a bias.
    pub shape: Vec<usize>,
    /// The tensor that holds it. Neighbours that share one are joined along their first side.
    pub stored_as: String,
    /// Whether that tensor is then transposed.
    pub transposed: bool,
}

struct Lister<'a> {
    spec: &'a Spec,
    needed: Vec<Needed>,
    holders: Vec<Parameter>,
}

impl Declare for Lister<'_> {
    fn parameter(&mut self, graph: &mut GraphBuilder, parameter: Parameter) -> Result<WeightId> {
        let (spec, name, shape) = (self.spec, parameter.gguf_name(), parameter.shape(self.spec));
        let id = match shape[..] {
            [rows, cols] => graph.matrix(&name, Format::F32, rows, cols),
            _ => graph.table(&name, 1, shape[0]),
        };
        let (holder, is_gpt2) =
            (Parameter { part: parameter.part.holder(spec).0, ..parameter }, spec.family == Family::Gpt2);
        let stored_as = holder.transformers_name(spec.family, Prefixes::ALL[usize::from(is_gpt2)]);
        let transposed = is_gpt2 && parameter.layer.is_some() && shape.len() == 2;
        if parameter.part.holder(spec).1 == 0 {
            self.holders.push(holder);
        }
        self.needed.push(Needed { name, shape, stored_as, transposed });
        id
    }

    fn rope_table(&mut self, graph: &mut GraphBuilder, rotary: &Rotary) -> Result<WeightId> {
        graph.table("rope", 1, rotary.dims)
    }
}

impl Spec {
    /// Every weight, in the order in which the decoder uses them.
    pub fn needed(&self) -> Result<Vec<Needed>> {
        self.list().map(|lister| lister.needed)
    }

    /// The tensors that hold them, in the same order.
    pub(crate) fn holders(&self) -> Result<Vec<Parameter>> {
        self.list().map(|lister| lister.holders)
    }

    fn list(&self) -> Result<Lister<'_>> {
        let mut lister = Lister { spec: self, needed: vec![], holders: vec![] };
        decoder::build(self, 1, &mut lister).map(|_| lister)
    }
}
