//! Blocks to floats. Each function states its block's layout; all numbers are little-endian.

use half::{bf16, f16};

use super::Format;

pub(super) fn blocks(format: Format, bytes: &[u8], values: &mut [f32]) {
    match format {
        Format::F32 => each(bytes, values, |b, [v]: &mut [f32; 1]| *v = f32::from_le_bytes(*b)),
        Format::F16 => each(bytes, values, |b, [v]: &mut [f32; 1]| *v = f16::from_le_bytes(*b).to_f32()),
        Format::BF16 => each(bytes, values, |b, [v]: &mut [f32; 1]| *v = bf16::from_le_bytes(*b).to_f32()),
        Format::Q8_0 => each(bytes, values, q8_0),
        Format::Q4_0 => each(bytes, values, q4_0),
        Format::Q4_1 => each(bytes, values, q4_1),
        Format::Q5_0 => each(bytes, values, q5_0),
        Format::Q5_1 => each(bytes, values, q5_1),
        Format::Q2_K => each(bytes, values, q2_k),
        Format::Q3_K => each(bytes, values, q3_k),
        Format::Q4_K => each(bytes, values, q4_k),
        Format::Q5_K => each(bytes, values, q5_k),
        Format::Q6_K => each(bytes, values, q6_k),
        Format::IQ4_NL => each(bytes, values, iq4_nl),
        Format::IQ4_XS => each(bytes, values, iq4_xs),
    }
}

fn each<const BYTES: usize, const LEN: usize>(
    bytes: &[u8],
    values: &mut [f32],
    block: impl Fn(&[u8; BYTES], &mut [f32; LEN]),
) {
    for (from, to) in bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0) {
        block(from, to);
    }
}

fn fill(values: &mut [f32], value: impl Fn(usize) -> f32) {
    values.iter_mut().enumerate().for_each(|(i, v)| *v = value(i));
}

fn half(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

/// Field `i` of `bits` bits, where each run of `run` bytes holds its fields lowest bits first: the
/// first `run` fields are the low bits of those bytes, the next `run` the bits above, and so on.
fn field(bytes: &[u8], run: usize, bits: usize, i: usize) -> u8 {
    let per_byte = 8 / bits;
    let byte = bytes[i / (run * per_byte) * run + i % run];
    (byte >> (i / run % per_byte * bits)) & ((1 << bits) - 1)
}

/// Scale, 32 signed bytes.
fn q8_0(block: &[u8; 34], values: &mut [f32; 32]) {
    let scale = half(block, 0);
    fill(values, |i| scale * f32::from(block[2 + i] as i8));
}

/// Scale, 16 bytes of nibbles.
fn q4_0(block: &[u8; 18], values: &mut [f32; 32]) {
    let scale = half(block, 0);
    fill(values, |i| scale * (f32::from(field(&block[2..], 16, 4, i)) - 8.0));
}

/// Scale, offset, 16 bytes of nibbles.
fn q4_1(block: &[u8; 20], values: &mut [f32; 32]) {
    let (scale, offset) = (half(block, 0), half(block, 2));
    fill(values, |i| scale * f32::from(field(&block[4..], 16, 4, i)) + offset);
}

/// 4 bytes of fifth bits, then 16 bytes of nibbles.
fn five_bits(bytes: &[u8], i: usize) -> f32 {
    f32::from(field(&bytes[4..], 16, 4, i) | field(bytes, 1, 1, i) << 4)
}

/// Scale, five-bit values.
fn q5_0(block: &[u8; 22], values: &mut [f32; 32]) {
    let scale = half(block, 0);
    fill(values, |i| scale * (five_bits(&block[2..], i) - 16.0));
}

/// Scale, offset, five-bit values.
fn q5_1(block: &[u8; 24], values: &mut [f32; 32]) {
    let (scale, offset) = (half(block, 0), half(block, 2));
    fill(values, |i| scale * five_bits(&block[4..], i) + offset);
}

/// 16 bytes of (scale, offset) nibbles, 64 bytes of two-bit values, scale unit, offset unit.
fn q2_k(block: &[u8; 84], values: &mut [f32; 256]) {
    let (unit, offset_unit) = (half(block, 80), half(block, 82));
    fill(values, |i| {
        let (scale, offset) = (f32::from(block[i / 16] & 15), f32::from(block[i / 16] >> 4));
        unit * scale * f32::from(field(&block[16..], 32, 2, i)) - offset_unit * offset
    });
}

/// 32 bytes of third bits, 64 bytes of two-bit values, 12 bytes of six-bit scales, scale unit.
fn q3_k(block: &[u8; 110], values: &mut [f32; 256]) {
    let unit = half(block, 108);
    fill(values, |i| {
        let scale = field(&block[96..], 8, 4, i / 16) | field(&block[104..], 4, 2, i / 16) << 4;
        let level = field(&block[32..], 32, 2, i) | field(block, 32, 1, i) << 2;
        unit * (f32::from(scale) - 32.0) * (f32::from(level) - 4.0)
    });
}

/// The part that Q4_K and Q5_K share: scale unit, offset unit, 12 bytes of six-bit scales and offsets.
fn scaled_by_32(block: &[u8], values: &mut [f32; 256], level: impl Fn(usize) -> u8) {
    let (unit, offset_unit, packed) = (half(block, 0), half(block, 2), &block[4..16]);
    for (j, group) in values.chunks_exact_mut(32).enumerate() {
        let (scale, offset) = if j < 4 {
            (packed[j] & 63, packed[j + 4] & 63)
        } else {
            (packed[j + 4] & 15 | packed[j - 4] >> 6 << 4, packed[j + 4] >> 4 | packed[j] >> 6 << 4)
        };
        let (scale, offset) = (unit * f32::from(scale), offset_unit * f32::from(offset));
        fill(group, |i| scale * f32::from(level(32 * j + i)) - offset);
    }
}

/// Scales, 128 bytes of nibbles.
fn q4_k(block: &[u8; 144], values: &mut [f32; 256]) {
    scaled_by_32(block, values, |i| field(&block[16..], 32, 4, i));
}

/// Scales, 32 bytes of fifth bits, 128 bytes of nibbles.
fn q5_k(block: &[u8; 176], values: &mut [f32; 256]) {
    scaled_by_32(block, values, |i| field(&block[48..], 32, 4, i) | field(&block[16..], 32, 1, i) << 4);
}

/// 128 bytes of nibbles, 64 bytes of upper bit pairs, 16 signed scales, scale unit.
fn q6_k(block: &[u8; 210], values: &mut [f32; 256]) {
    let unit = half(block, 208);
    fill(values, |i| {
        let level = field(block, 64, 4, i) | field(&block[128..], 32, 2, i) << 4;
        unit * f32::from(block[192 + i / 16] as i8) * (f32::from(level) - 32.0)
    });
}

fn iq4_level(nibbles: &[u8], i: usize) -> f32 {
    f32::from(Format::IQ4_LEVELS[usize::from(field(nibbles, 16, 4, i))])
}

/// Scale, 16 bytes of nibbles.
fn iq4_nl(block: &[u8; 18], values: &mut [f32; 32]) {
    let scale = half(block, 0);
    fill(values, |i| scale * iq4_level(&block[2..], i));
}

/// Scale unit, 2 bytes of upper scale bits, 4 bytes of scale nibbles, 128 bytes of nibbles.
fn iq4_xs(block: &[u8; 136], values: &mut [f32; 256]) {
    let unit = half(block, 0);
    fill(values, |i| {
        let scale = field(&block[4..], 1, 4, i / 32) | field(&block[2..], 1, 2, i / 32) << 4;
        unit * (f32::from(scale) - 32.0) * iq4_level(&block[8..], i)
    });
}
