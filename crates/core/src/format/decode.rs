//! Blocks to floats, by their description.

use half::{bf16, f16};

use super::Format;
use super::block::{Block, Scales};

pub(super) fn blocks(format: Format, bytes: &[u8], values: &mut [f32]) {
    match format.block() {
        Some(layout) => {
            let blocks = bytes.chunks_exact(layout.bytes).zip(values.chunks_exact_mut(layout.len));
            blocks.for_each(|(block, values)| expand(layout, block, values));
        }
        None if format == Format::F32 => floats(bytes, values, f32::from_le_bytes),
        None if format == Format::F16 => floats(bytes, values, |bytes| f16::from_le_bytes(bytes).to_f32()),
        None => floats(bytes, values, |bytes| bf16::from_le_bytes(bytes).to_f32()),
    }
}

fn floats<const BYTES: usize>(bytes: &[u8], values: &mut [f32], widen: impl Fn([u8; BYTES]) -> f32) {
    values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, &bytes)| *value = widen(bytes));
}

fn expand(layout: &Block, block: &[u8], values: &mut [f32]) {
    let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
    let (unit, offset_unit) = (half(layout.unit), layout.offset_unit.map(half));
    for (group, values) in values.chunks_exact_mut(layout.group).enumerate() {
        let [scale, offset] = layout.scale_and_offset(block, group);
        // A negative zero is what leaves every sum as it is, and GGML's pairs subtract their offsets.
        let offset = match (offset_unit, layout.scales) {
            (None, _) => -0.0,
            (Some(unit), Scales::None) => unit,
            (Some(unit), _) => -(unit * -offset as f32),
        };
        let scale = unit * scale as f32;
        for (part, values) in values.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let levels =
                layout.levels.meanings(layout.levels.sixteen(block, group * layout.group + 16 * part));
            *values = levels.map(|level| scale * f32::from(level) + offset);
        }
    }
}
