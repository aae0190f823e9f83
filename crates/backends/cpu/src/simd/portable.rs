//! Plain arrays, for any processor. The compiler vectorizes what it can.

use std::array::from_fn;

use bytemuck::cast;

use super::{LANES, Line, Simd};

type Words = [u32; LANES];

/// Needs no particular instructions.
#[derive(Clone, Copy)]
pub struct Portable;

/// Implements methods that treat each lane `i` alike.
macro_rules! lanewise {
    ($i:ident; $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $lane:block)*) => {$(
        #[inline]
        fn $name(self, $($argument: $type),*) -> $result {
            let mut result = <$result>::default();
            for ($i, lane) in result.iter_mut().enumerate() {
                *lane = $lane;
            }
            result
        }
    )*};
}

/// Without branches, so that it vectorizes: the product moves the exponent and normalizes subnormals.
#[inline]
fn widen_f16(bits: u32) -> f32 {
    let magnitude = f32::from_bits((bits & 0x7fff) << 13) * f32::from_bits((127 + 112) << 23);
    let not_finite = if bits & 0x7c00 == 0x7c00 { 0x7f80_0000 } else { 0 };
    f32::from_bits(magnitude.to_bits() | not_finite | (bits & 0x8000) << 16)
}

#[inline]
fn half_at(bytes: &[u8; 32], i: usize) -> u32 {
    u16::from_le_bytes([bytes[2 * i], bytes[2 * i + 1]]).into()
}

impl Simd for Portable {
    const NATIVE: bool = false;
    const ACCUMULATORS: usize = 2;
    const SHORT_SUMS: bool = true;

    type Floats = Line;
    type Words = Words;

    fn name(self) -> &'static str {
        "portable"
    }

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    lanewise! { i;
        fn load(values: &Line) -> Line { values[i] }
        fn load_f16(bytes: &[u8; 32]) -> Line { widen_f16(half_at(bytes, i)) }
        fn load_bf16(bytes: &[u8; 32]) -> Line { f32::from_bits(half_at(bytes, i) << 16) }
        fn to_line(a: Line) -> Line { a[i] }
        fn to_f16(a: Line) -> [[u8; 2]; LANES] { half::f16::from_f32(a[i]).to_le_bytes() }
        fn add(a: Line, b: Line) -> Line { a[i] + b[i] }
        fn sub(a: Line, b: Line) -> Line { a[i] - b[i] }
        fn mul(a: Line, b: Line) -> Line { a[i] * b[i] }
        fn div(a: Line, b: Line) -> Line { a[i] / b[i] }
        fn mul_add(a: Line, b: Line, c: Line) -> Line { a[i] * b[i] + c[i] }
        fn max(a: Line, b: Line) -> Line { if a[i] > b[i] { a[i] } else { b[i] } }
        fn min(a: Line, b: Line) -> Line { if a[i] < b[i] { a[i] } else { b[i] } }
        fn greater(a: Line, b: Line) -> Words { if a[i] > b[i] { !0 } else { 0 } }
        fn load_words(bytes: &[u8; 64]) -> Words { u32::from_le_bytes(bytes.as_chunks().0[i]) }
        fn to_words(a: Words) -> Words { a[i] }
        fn to_bits(a: Line) -> Words { a[i].to_bits() }
        fn with_bits(a: Words) -> Line { f32::from_bits(a[i]) }
        fn to_floats(a: Words) -> Line { a[i] as i32 as f32 }
        fn and(a: Words, b: Words) -> Words { a[i] & b[i] }
        fn or(a: Words, b: Words) -> Words { a[i] | b[i] }
        fn xor(a: Words, b: Words) -> Words { a[i] ^ b[i] }
        fn add_words(a: Words, b: Words) -> Words { a[i].wrapping_add(b[i]) }
        fn shift_left(a: Words, bits: usize) -> Words { a[i] << bits }
        fn shift_right(a: Words, bits: usize) -> Words { a[i] >> bits }
        fn widen(sums: Words) -> Words { (i32::from(sums[i] as i16) + (sums[i] as i32 >> 16)) as u32 }
    }

    #[cfg(not(target_family = "wasm"))]
    lanewise! { i;
        fn load_bytes(bytes: &[u8; LANES]) -> Words { bytes[i].into() }
        fn mul_words(a: Words, factor: u32) -> Words { a[i].wrapping_mul(factor) }
        fn shift_right_signed(a: Words, bits: usize) -> Words { (a[i] as i32 >> bits) as u32 }
    }

    #[inline]
    fn splat(self, value: f32) -> Line {
        [value; LANES]
    }

    #[inline]
    fn splat_word(self, word: u32) -> Words {
        [word; LANES]
    }

    #[inline]
    fn sum(self, a: Line) -> f32 {
        a.iter().sum()
    }

    #[inline]
    fn largest(self, a: Line) -> f32 {
        a.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(never)]
    fn look_up(self, table: [i8; 16], a: Words) -> Words {
        cast(cast::<_, [u8; 64]>(a).map(|index| table[usize::from(index & 15)]))
    }

    #[inline]
    fn dot(self, sums: Words, levels: Words, inputs: u32) -> Words {
        self.dot_signed(sums, levels, inputs)
    }

    #[inline]
    fn dot_signed(self, sums: Words, levels: Words, inputs: u32) -> Words {
        let [sums, levels, inputs]: [[i16; 32]; 3] = [cast(sums), cast(levels), cast([inputs; LANES])];
        cast::<[i16; 32], _>(from_fn(|i| {
            let (level, input) = (levels[i], inputs[i]);
            sums[i].wrapping_add((level << 8 >> 8) * (input << 8 >> 8) + (level >> 8) * (input >> 8))
        }))
    }
}
