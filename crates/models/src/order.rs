//! Where GGUF files order a tensor's rows or columns otherwise than transformers does.

use surefoot_core::{HeadOrder, Pairing};

use crate::parameter::{Parameter, Part};
use crate::spec::{DeltaNet, Spec};

/// The row that comes to be `row` when the two halves of each head are interleaved.
pub(crate) fn halves_row(row: usize, head_dim: usize) -> usize {
    let within = row % head_dim;
    row - within + within / 2 + within % 2 * (head_dim / 2)
}

/// Where a DeltaNet's value heads lie along one side of a tensor. They take all of it from `first` on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ValueHeads {
    net: DeltaNet,
    first: usize,
    /// Rows or columns in each.
    size: usize,
}

impl ValueHeads {
    /// Those among the rows of `parameter`, and those among its columns, if its layer has them in `order`.
    pub fn of(parameter: Parameter, spec: &Spec, order: HeadOrder) -> [Option<Self>; 2] {
        let net = parameter.layer.and_then(|layer| spec.layers[layer].delta_net());
        let differs = |net: &&DeltaNet| net.order == order && net.state.value_heads > net.state.key_heads;
        let Some(&net) = net.filter(differs) else { return [None; 2] };
        let (heads, size) = (|first, size| Some(Self { net, first, size }), net.state.value_dim);
        match parameter.part {
            Part::DeltaInput | Part::Convolution => [heads(net.state.channels() - net.values(), size), None],
            Part::DeltaGate => [heads(0, size), None],
            Part::Decay | Part::Strength | Part::DecayBias | Part::DecayScale => [heads(0, 1), None],
            Part::DeltaOutput => [None, heads(0, size)],
            _ => [None; 2],
        }
    }

    /// The index that comes to be `index` when grouped heads are tiled.
    pub fn grouped(self, index: usize) -> usize {
        let Some(within) = index.checked_sub(self.first) else { return index };
        let (head, keys) = (within / self.size, self.net.state.key_heads);
        let grouped = head % keys * (self.net.state.value_heads / keys) + head / keys;
        self.first + grouped * self.size + within % self.size
    }

    /// `values`, which are rows with grouped heads, with those heads tiled.
    pub fn tile_columns<T: FromIterator<f32>>(self, values: &[f32]) -> T {
        let cols = self.first + self.net.values();
        values.chunks(cols).flat_map(|row| (0..cols).map(move |col| row[self.grouped(col)])).collect()
    }
}

/// For each of a module's rows in this model's files, which row that is in transformers.
pub(crate) fn row_order(place: Parameter, spec: &Spec) -> impl Iterator<Item = usize> {
    let interleaved = place.turned_in(spec).filter(|attention| attention.pairing == Pairing::Adjacent);
    let [tiled, _] = ValueHeads::of(place, spec, HeadOrder::Tiled);
    (0..place.sides(spec).0).map(move |row| match (interleaved, tiled) {
        (Some(attention), _) => halves_row(row, attention.head_dim),
        (_, Some(heads)) => heads.grouped(row),
        _ => row,
    })
}

/// `values`, which are rows as wide as a module of transformers, with the columns in this model's order.
pub(crate) fn order_columns(place: Parameter, spec: &Spec, values: &[f32]) -> Vec<f32> {
    let [_, tiled] = ValueHeads::of(place, spec, HeadOrder::Tiled);
    tiled.map_or_else(|| values.to_vec(), |heads| heads.tile_columns(values))
}
