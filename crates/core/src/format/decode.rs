//! Blocks to floats, by their description.

use half::{bf16, f16};

use super::block::{Block, Scales};
use super::lattice::Lattice;
use super::minifloat::Minifloats;
use super::{Format, Layout};
use crate::{Error, ErrorKind, Result};

pub(super) fn blocks(format: Format, bytes: &[u8], values: &mut [f32]) -> Result<()> {
    if format.is_float() {
        match format {
            Format::F32 => floats(bytes, values, f32::from_le_bytes),
            Format::F16 => floats(bytes, values, |bytes| f16::from_le_bytes(bytes).to_f32()),
            _ => floats(bytes, values, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        }
        return Ok(());
    }
    let blocks = bytes.chunks_exact(format.block_bytes()).zip(values.chunks_exact_mut(format.block_len()));
    match format.facts().2 {
        Layout::Block(layout) => blocks.for_each(|(block, values)| expand(layout, block, values)),
        Layout::Lattice(layout) if cfg!(not(target_family = "wasm")) => {
            blocks.for_each(|(block, values)| expand_lattice(layout, block, values));
        }
        Layout::Minifloats(layout) if cfg!(not(target_family = "wasm")) => {
            blocks.for_each(|(block, values)| expand_minifloats(layout, block, values));
        }
        _ => {
            let (what, why) = (format!("cannot read {format}"), "a browser lacks that format");
            return Err(Error::new(ErrorKind::Model, what, why, "Use another, such as q4_k."));
        }
    }
    Ok(())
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

fn expand_lattice(layout: &Lattice, block: &[u8], values: &mut [f32]) {
    let unit = f16::from_bits(layout.unit_bits(block)).to_f32() * layout.factor;
    for (eight, values) in values.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let scale = unit * (2 * layout.scales.get(block, 8 * eight / layout.group) + 1) as f32;
        *values = layout.codes(block, eight).map(|code| scale * f32::from(layout.levels[usize::from(code)]));
    }
}

fn expand_minifloats(layout: &Minifloats, block: &[u8], values: &mut [f32]) {
    for (group, values) in values.chunks_exact_mut(layout.group).enumerate() {
        let factor = layout.factor(block, group);
        for (index, value) in (group * layout.group..).zip(values) {
            *value = factor * layout.element(block, index);
        }
    }
}
