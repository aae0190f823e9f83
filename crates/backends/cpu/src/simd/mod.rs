//! Sixteen lanes of 32 bits, on each instruction set. Kernels are written once, against [`Simd`].
//!
//! A value of an implementing type can only be made on a processor that has its instructions, so
//! holding one makes every method safe to call.

/// Implements methods whose bodies are intrinsics, or casts between arrays and vectors.
#[cfg(any(
    target_arch = "x86_64",
    all(target_arch = "aarch64", target_endian = "little"),
    target_feature = "simd128"
))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        #[allow(clippy::missing_transmute_annotations, reason = "the signature names both types")]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the processor has these instructions. None of them takes a
            // pointer, and every bit pattern is valid on both sides of each cast.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
pub mod neon;
#[cfg(not(target_feature = "simd128"))]
pub mod portable;
#[cfg(target_feature = "simd128")]
pub mod simd128;

/// Lanes in a vector, and so rows in a panel of a matrix.
pub const LANES: usize = surefoot_core::panels::PANEL_ROWS;

/// One vector of floats in memory: a cache line.
pub type Line = [f32; LANES];

/// An instruction set. Its methods are fast only inside [`Simd::enter`].
pub trait Simd: Copy + Send + Sync + 'static {
    /// Whether each method is a few instructions. If not, kernels prefer small code to special cases.
    const NATIVE: bool = true;
    /// How many vectors of sums fit in registers, beside their operands.
    const ACCUMULATORS: usize;
    /// Whether [`Simd::dot`] keeps two 16-bit sums in a lane, which soon overflow, or one of 32 bits.
    const SHORT_SUMS: bool;
    /// What [`Simd::dot_signed`] adds to each level before it multiplies.
    const SIGNED_BIAS: f32 = 0.0;
    /// Whether [`Simd::dot_signed`] multiplies two 16-bit numbers a lane, into 32-bit sums, and not four bytes.
    const SIGNED_SHORTS: bool = false;
    /// Whether any value of this type has [`Simd::dot_bf16`] as one instruction.
    const MAY_DOT_BF16: bool = false;

    /// Sixteen floats.
    type Floats: Copy;
    /// Sixteen words of four bytes.
    type Words: Copy;

    /// The name that users see.
    fn name(self) -> &'static str;

    /// Whether [`Simd::dot_bf16`] is one instruction.
    fn dots_bf16(self) -> bool {
        false
    }

    /// The same set, less any use of [`Simd::dot_bf16`].
    fn without_bf16(self) -> Self {
        self
    }

    /// Calls `kernel`, which must be `#[inline(always)]`, compiled for this instruction set.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// Asks for a cache line. The address need not be valid.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// How many parts of so many bytes a core reads fastest at once. Tuned on Zen 3, Zen 5 and Sapphire Rapids.
    fn streams(self, _bytes: usize) -> usize {
        2
    }

    /// Gives `a` back, at this very place among the instructions. Without that the optimizer moves
    /// loads ahead of a tile's products, and runs out of registers.
    #[inline(always)]
    fn pin(self, a: Self::Floats) -> Self::Floats {
        a
    }

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &Line) -> Self::Floats;
    fn load_f16(self, bytes: &[u8; 32]) -> Self::Floats;
    fn load_bf16(self, bytes: &[u8; 32]) -> Self::Floats;
    fn to_line(self, a: Self::Floats) -> Line;
    fn to_f16(self, a: Self::Floats) -> [[u8; 2]; LANES];

    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// NaN where `b` is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// NaN where `b` is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// All ones where `a > b`.
    fn greater(self, a: Self::Floats, b: Self::Floats) -> Self::Words;
    fn sum(self, a: Self::Floats) -> f32;
    fn largest(self, a: Self::Floats) -> f32;

    fn splat_word(self, word: u32) -> Self::Words;
    fn load_words(self, bytes: &[u8; 64]) -> Self::Words;
    fn to_words(self, a: Self::Words) -> [u32; LANES];
    fn to_bits(self, a: Self::Floats) -> Self::Words;
    fn with_bits(self, a: Self::Words) -> Self::Floats;
    /// The values of signed words.
    fn to_floats(self, a: Self::Words) -> Self::Floats;

    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn xor(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn add_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(self, a: Self::Words, bits: usize) -> Self::Words;
    fn shift_right(self, a: Self::Words, bits: usize) -> Self::Words;
    /// Replaces each byte, which is below 16, with that entry of `table`.
    fn look_up(self, table: [i8; 16], a: Self::Words) -> Self::Words;
    /// Sixteen bytes, each as a word.
    #[cfg(not(target_family = "wasm"))]
    fn load_bytes(self, bytes: &[u8; LANES]) -> Self::Words;
    /// The low halves of the products.
    #[cfg(not(target_family = "wasm"))]
    fn mul_words(self, a: Self::Words, factor: u32) -> Self::Words;
    /// Copies the top bit.
    #[cfg(not(target_family = "wasm"))]
    fn shift_right_signed(self, a: Self::Words, bits: usize) -> Self::Words;

    /// Those entries of `table`.
    ///
    /// # Safety
    /// It must have them all.
    #[cfg(not(target_family = "wasm"))]
    #[inline(always)]
    unsafe fn gather(self, table: &[u32], indices: &[u32; LANES]) -> Self::Words {
        let mut words = [[0; 4]; LANES];
        for (word, &index) in words.iter_mut().zip(indices) {
            // SAFETY: the caller's guarantee.
            *word = unsafe { table.get_unchecked(index as usize) }.to_le_bytes();
        }
        self.load_words(&bytemuck::cast(words))
    }

    /// Adds to each lane the products of its four `levels`, all below 128, with four signed `inputs`.
    fn dot(self, sums: Self::Words, levels: Self::Words, inputs: u32) -> Self::Words;
    /// The same for signed levels. No input is -128.
    fn dot_signed(self, sums: Self::Words, levels: Self::Words, inputs: u32) -> Self::Words;
    /// With [`Simd::SIGNED_SHORTS`], the first or the last two bytes of each lane as shorts, times 256.
    #[inline(always)]
    fn spread(self, levels: Self::Words, _last: bool) -> Self::Words {
        levels
    }
    /// With [`Simd::SIGNED_SHORTS`], what [`Simd::spread`] gave, without its factor.
    #[cfg(not(target_family = "wasm"))]
    #[inline(always)]
    fn unscale(self, shorts: Self::Words) -> Self::Words {
        shorts
    }
    /// With [`Simd::SIGNED_SHORTS`], adds to each lane the dot product of two pairs of shorts: each of `levels` plus
    /// the other one's `inputs`.
    #[inline(always)]
    fn dot_crossed(self, sums: Self::Words, _levels: [Self::Words; 2], _inputs: [u32; 2]) -> Self::Words {
        sums
    }
    /// The sums of a dot product of bytes as signed words.
    fn widen(self, sums: Self::Words) -> Self::Words;

    /// Two signed bytes for each lane, in the form that [`Simd::dot_shorts`] takes.
    #[inline(always)]
    fn load_shorts(self, bytes: &[u8; 32]) -> Self::Words {
        self.load_words(&bytemuck::cast(bytes.map(|byte| i16::from(byte.cast_signed()).to_le_bytes())))
    }
    /// Adds to each lane's 32 bits the products of its pair of `levels` with the two signed halves of `inputs`.
    #[inline(always)]
    fn dot_shorts(self, sums: Self::Words, levels: Self::Words, inputs: u32) -> Self::Words {
        let product = |a: u32, b: u32| i32::from(a as i16) * i32::from(b as i16);
        let both = |pair| (product(pair, inputs) + product(pair >> 16, inputs >> 16)).to_le_bytes();
        self.add_words(sums, self.load_words(&bytemuck::cast(self.to_words(levels).map(both))))
    }

    /// Adds to each lane the products of the two BF16 numbers in that lane of `a` and of `b`.
    #[inline(always)]
    fn dot_bf16(self, sums: Self::Floats, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        let low = |pairs| self.with_bits(self.shift_left(self.to_bits(pairs), 16));
        let high = |pairs| self.with_bits(self.and(self.to_bits(pairs), self.splat_word(0xffff_0000)));
        self.mul_add(low(a), low(b), self.mul_add(high(a), high(b), sums))
    }

    /// Up to sixteen values, with `filler` in the lanes that are left.
    #[inline(always)]
    fn load_part(self, values: &[f32], filler: f32) -> Self::Floats {
        match values.first_chunk() {
            Some(whole) => self.load(whole),
            None => self.load(&padded(values, filler)),
        }
    }

    /// Stores as many lanes as fit in `values`.
    #[inline(always)]
    fn store_part(self, a: Self::Floats, values: &mut [f32]) {
        match values.first_chunk_mut() {
            Some(whole) => *whole = self.to_line(a),
            None => values.copy_from_slice(&self.to_line(a)[..values.len()]),
        }
    }

    /// `a` where `mask` is all ones, and `b` where it is zero.
    #[inline(always)]
    fn select(self, mask: Self::Words, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        let (a, b) = (self.to_bits(a), self.to_bits(b));
        self.with_bits(self.xor(b, self.and(mask, self.xor(a, b))))
    }

    #[inline(always)]
    fn abs(self, a: Self::Floats) -> Self::Floats {
        self.with_bits(self.and(self.to_bits(a), self.splat_word(!0 >> 1)))
    }

    /// `e^x`, to a few units in the last place. Exactly 1 at 0 and 0 below -88; finite above 88; NaN at NaN.
    #[inline(always)]
    fn exp(self, x: Self::Floats) -> Self::Floats {
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        let x = self.min(self.splat(88.0), self.max(self.splat(-88.0), x));
        let rounder = self.splat(ROUNDER + 127.0);
        let biased = self.mul_add(x, self.splat(std::f32::consts::LOG2_E), rounder);
        let exponent = self.sub(biased, rounder);
        let rest = self.mul_add(exponent, self.splat(-LN_2_HIGH), x);
        let rest = self.mul_add(exponent, self.splat(-LN_2_LOW), rest);
        let mut series = self.splat(1.0 / 720.0);
        for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = self.mul_add(series, rest, self.splat(coefficient));
        }
        self.mul(series, self.with_bits(self.shift_left(self.to_bits(biased), 23)))
    }
}

/// Adding this to a small float rounds it, and leaves the integer in the low bits of the sum.
pub const ROUNDER: f32 = 12_582_912.0;

#[cold]
fn padded(values: &[f32], filler: f32) -> Line {
    let mut line = [filler; LANES];
    line[..values.len()].copy_from_slice(values);
    line
}
