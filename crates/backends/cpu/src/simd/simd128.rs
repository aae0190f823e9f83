//! WebAssembly's SIMD: a vector is four registers. A module that was built with it loads nowhere else.
//!
//! The same holds for the `relaxed-simd` feature, which adds products of bytes and fused multiply-adds.

use std::arch::wasm32::*;
use std::mem::transmute;

use super::{LANES, Line, Simd};

type Vector = [v128; 4];

const RELAXED: bool = cfg!(feature = "relaxed-simd");

/// Needs no proof, since the feature is chosen when the module is compiled.
#[derive(Clone, Copy)]
pub struct Simd128;

/// The same expression for each register `i` of a vector. A closure would lack the features of its caller.
macro_rules! parts {
    ($i:ident => $register:expr) => {
        parts!($i, $register, 0 1 2 3)
    };
    ($i:ident, $register:expr, $($index:literal)*) => {
        [$({
            let $i = $index;
            $register
        }),*]
    };
}

/// Implements methods that are one instruction on each pair of registers.
macro_rules! pairwise {
    ($($name:ident = $instruction:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, a: Vector, b: Vector) -> Vector {
            parts!(i => $instruction(a[i], b[i]))
        }
    )*};
}

#[inline(always)]
fn each(a: Vector, op: impl Fn(v128) -> v128) -> Vector {
    [op(a[0]), op(a[1]), op(a[2]), op(a[3])]
}

/// Sixteen halves, each in the low bits of its lane.
#[inline(always)]
fn widened([low, high]: [v128; 2]) -> Vector {
    [
        u32x4_extend_low_u16x8(low),
        u32x4_extend_high_u16x8(low),
        u32x4_extend_low_u16x8(high),
        u32x4_extend_high_u16x8(high),
    ]
}

/// Eight F16 numbers as floats. The product moves the exponent, and normalizes subnormal numbers.
#[inline(always)]
fn from_f16(bits: v128) -> [v128; 2] {
    let exponent = u16x8_splat(0x7c00);
    let not_finite = i16x8_eq(v128_and(bits, exponent), exponent);
    let high =
        v128_or(v128_and(i16x8_shr(bits, 3), u16x8_splat(0x8fff)), v128_and(not_finite, u16x8_splat(0x7000)));
    let low = i16x8_shl(bits, 13);
    [
        i16x8_shuffle::<0, 8, 1, 9, 2, 10, 3, 11>(low, high),
        i16x8_shuffle::<4, 12, 5, 13, 6, 14, 7, 15>(low, high),
    ]
    .map(|it| f32x4_mul(it, u32x4_splat((127 + 112) << 23)))
}

/// Has `sums` computed at this very place, by a branch that needs them and is never taken, since no input is -128.
/// Without it the compiler loads all the levels of a group first, and the browser runs out of registers.
#[inline(always)]
fn pinned(sums: Vector, inputs: u32) -> Vector {
    if inputs == 0x8080_8080 {
        let mut slot = sums[0];
        for part in sums {
            // SAFETY: the place is a local variable.
            unsafe { (&raw mut slot).write_volatile(part) };
        }
    }
    sums
}

/// The even and the odd bytes of `inputs` as 16-bit numbers, in every lane.
#[inline(always)]
fn factors(inputs: u32) -> [v128; 2] {
    let inputs = u32x4_splat(inputs);
    [i16x8_shr(i16x8_shl(inputs, 8), 8), i16x8_shr(inputs, 8)]
}

/// Adds `even * low + odd * high` to 16-bit sums, which wrap.
#[inline(always)]
fn add_pairs(sums: Vector, even: Vector, odd: Vector, [low, high]: [v128; 2]) -> Vector {
    parts!(i => i16x8_add(sums[i], i16x8_add(i16x8_mul(even[i], low), i16x8_mul(odd[i], high))))
}

impl Simd for Simd128 {
    const ACCUMULATORS: usize = 2;
    const SHORT_SUMS: bool = true;

    type Floats = Vector;
    type Words = Vector;

    // Arithmetic is the limit here, not memory, so a second stream only takes registers.
    fn streams(self, _: usize) -> usize {
        1
    }

    fn name(self) -> &'static str {
        if RELAXED { "relaxed_simd" } else { "simd128" }
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[cfg_attr(feature = "relaxed-simd", target_feature(enable = "relaxed-simd"))]
        #[inline(never)]
        fn call<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        call(kernel)
    }

    pairwise! {
        add = f32x4_add;
        sub = f32x4_sub;
        mul = f32x4_mul;
        div = f32x4_div;
        // These two give their first operand when either is NaN.
        max = |a, b| f32x4_pmax(b, a);
        min = |a, b| f32x4_pmin(b, a);
        greater = f32x4_gt;
        and = v128_and;
        or = v128_or;
        xor = v128_xor;
        add_words = i32x4_add;
    }

    intrinsics! {
        fn load(values: &Line) -> Vector { transmute(*values) }
        fn load_f16(bytes: &[u8; 32]) -> Vector {
            let [first, second]: [v128; 2] = transmute(*bytes);
            transmute([from_f16(first), from_f16(second)])
        }
        fn load_bf16(bytes: &[u8; 32]) -> Vector { each(widened(transmute(*bytes)), |bits| i32x4_shl(bits, 16)) }
        fn load_words(bytes: &[u8; 64]) -> Vector { transmute(*bytes) }
        fn to_line(a: Vector) -> Line { transmute(a) }
        fn to_words(a: Vector) -> [u32; LANES] { transmute(a) }
        fn look_up(table: [i8; 16], a: Vector) -> Vector { each(a, |indices| i8x16_swizzle(transmute(table), indices)) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        [f32x4_splat(value); 4]
    }

    #[inline(always)]
    fn splat_word(self, word: u32) -> Vector {
        [u32x4_splat(word); 4]
    }

    #[inline]
    fn to_f16(self, a: Vector) -> [[u8; 2]; LANES] {
        self.to_line(a).map(|value| half::f16::from_f32(value).to_le_bytes())
    }

    #[inline(always)]
    fn mul_add(self, a: Vector, b: Vector, c: Vector) -> Vector {
        if RELAXED {
            return parts!(i => f32x4_relaxed_madd(a[i], b[i], c[i]));
        }
        self.add(self.mul(a, b), c)
    }

    #[inline(always)]
    fn sum(self, a: Vector) -> f32 {
        self.to_line([f32x4_add(f32x4_add(a[0], a[1]), f32x4_add(a[2], a[3])); 4])[..4].iter().sum()
    }

    #[inline]
    fn largest(self, a: Vector) -> f32 {
        self.to_line(a).into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn to_bits(self, a: Vector) -> Vector {
        a
    }

    #[inline(always)]
    fn with_bits(self, a: Vector) -> Vector {
        a
    }

    #[inline(always)]
    fn to_floats(self, a: Vector) -> Vector {
        each(a, |part| f32x4_convert_i32x4(part))
    }

    #[inline(always)]
    fn shift_left(self, a: Vector, bits: usize) -> Vector {
        each(a, |words| i32x4_shl(words, bits as u32))
    }

    #[inline(always)]
    fn shift_right(self, a: Vector, bits: usize) -> Vector {
        each(a, |words| u32x4_shr(words, bits as u32))
    }

    #[inline(always)]
    fn dot(self, sums: Vector, levels: Vector, inputs: u32) -> Vector {
        let sums = if RELAXED {
            parts!(i => i16x8_add(sums[i], i16x8_relaxed_dot_i8x16_i7x16(u32x4_splat(inputs), levels[i])))
        } else {
            // A pair of levels is `even + 256 * odd`. Taking the excess out of the odd factor saves masking each pair.
            let [low, high] = factors(inputs);
            let high = i16x8_sub(high, i16x8_shl(low, 8));
            add_pairs(sums, levels, each(levels, |it| u16x8_shr(it, 8)), [low, high])
        };
        pinned(sums, inputs)
    }

    #[inline(always)]
    fn dot_signed(self, sums: Vector, levels: Vector, inputs: u32) -> Vector {
        let sums = if RELAXED {
            // Processors agree only while the second factor is not negative, so the inputs are split by sign.
            let above = i8x16_max(u32x4_splat(inputs), u32x4_splat(0));
            let below = i8x16_sub(above, u32x4_splat(inputs));
            parts!(i => i16x8_sub(
                i16x8_add(sums[i], i16x8_relaxed_dot_i8x16_i7x16(levels[i], above)),
                i16x8_relaxed_dot_i8x16_i7x16(levels[i], below),
            ))
        } else {
            let even = each(levels, |it| i16x8_shr(i16x8_shl(it, 8), 8));
            add_pairs(sums, even, each(levels, |it| i16x8_shr(it, 8)), factors(inputs))
        };
        pinned(sums, inputs)
    }

    #[inline(always)]
    fn widen(self, sums: Vector) -> Vector {
        each(sums, |part| i32x4_extadd_pairwise_i16x8(part))
    }
}
