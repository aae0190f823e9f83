//! The lattice formats as a shader wants them, where a thread unpacks sixteen neighbouring values of one row.

use surefoot_core::lattice::{Fields, Lattice};

/// For each point of the grid, the levels that it has while its sign bits are clear: a byte each, plus 128.
pub fn biased_points(lattice: &Lattice) -> impl Iterator<Item = [u32; 2]> {
    let byte = |code: u8| lattice.levels[usize::from(code & 7)].cast_unsigned() ^ 0x80;
    let four = move |codes: u32| u32::from_le_bytes(codes.to_le_bytes().map(byte));
    lattice.grid.iter().map(move |&point| [four(point), four(point >> 4)])
}

/// One kind of field, of which those for sixteen values lie in one word. Bits count from the block's first whole word.
pub struct Located {
    /// What shaders call it.
    pub name: &'static str,
    /// Where they lie.
    pub fields: Fields,
    /// The values that one serves.
    pub span: usize,
}

/// The indices' low bits, their high bits if there are any, the signs and the scales.
pub fn located_fields(lattice: &Lattice) -> impl Iterator<Item = Located> {
    let &Lattice { bytes, point_len, low, high, signs, scales, group, .. } = lattice;
    let kinds = [
        ("LOW", Some(low), point_len),
        ("HIGH", high, point_len),
        ("SIGNS", Some(signs), 8),
        ("SCALES", Some(scales), group),
    ];
    kinds.into_iter().filter_map(move |(name, fields, span)| {
        fields.map(|fields| Located {
            name,
            fields: Fields { at: fields.at - 8 * (bytes % 4), ..fields },
            span,
        })
    })
}
