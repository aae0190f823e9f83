//! NEON, with or without the dot-product extension: a vector is four registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use super::{LANES, Line, Simd};

type Floats = [float32x4_t; 4];
type Words = [uint32x4_t; 4];

/// Proof that the processor has NEON and, if `DOT`, its dot products.
#[derive(Clone, Copy)]
pub struct Neon<const DOT: bool>(());

impl<const DOT: bool> Neon<DOT> {
    pub fn detect() -> Option<Self> {
        (is_aarch64_feature_detected!("neon") && (!DOT || is_aarch64_feature_detected!("dotprod")))
            .then_some(Self(()))
    }
}

/// The same expression for each register `i` of a vector.
macro_rules! each {
    ($i:ident => $register:expr) => {
        [
            {
                let $i = 0;
                $register
            },
            {
                let $i = 1;
                $register
            },
            {
                let $i = 2;
                $register
            },
            {
                let $i = 3;
                $register
            },
        ]
    };
}

/// `sdot`, which has no stable intrinsic.
#[inline]
#[target_feature(enable = "dotprod")]
fn dot_quads(mut sums: uint32x4_t, levels: uint32x4_t, inputs: uint32x4_t) -> uint32x4_t {
    // SAFETY: the instruction touches only these registers, and this function requires its feature.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums, in(vreg) levels, in(vreg) inputs,
            options(nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// Adds the products of neighbouring bytes to 16-bit sums.
#[inline]
#[target_feature(enable = "neon")]
fn dot_pairs(sums: uint32x4_t, levels: uint32x4_t, inputs: uint32x4_t) -> uint32x4_t {
    let (levels, inputs) = (vreinterpretq_s8_u32(levels), vreinterpretq_s8_u32(inputs));
    let pairs = vpaddq_s16(vmull_s8(vget_low_s8(levels), vget_low_s8(inputs)), vmull_high_s8(levels, inputs));
    vreinterpretq_u32_s16(vaddq_s16(vreinterpretq_s16_u32(sums), pairs))
}

impl<const DOT: bool> Simd for Neon<DOT> {
    const ACCUMULATORS: usize = 6;
    const SHORT_SUMS: bool = !DOT;

    type Floats = Floats;
    type Words = Words;

    fn name(self) -> &'static str {
        if DOT { "neon_dot" } else { "neon" }
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn with_dot<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[inline(never)]
        fn plain<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: with `DOT`, `self` proves that the processor has the feature.
        if const { DOT } { unsafe { with_dot(kernel) } } else { plain(kernel) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe { asm!("prfm pldl1keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { [vdupq_n_f32(value); 4] }
        fn load(values: &Line) -> Floats { transmute(*values) }
        fn load_f16(bytes: &[u8; 32]) -> Floats {
            let halves: [float16x4_t; 4] = transmute(*bytes);
            each!(i => vcvt_f32_f16(halves[i]))
        }
        fn load_bf16(bytes: &[u8; 32]) -> Floats {
            let halves: [uint16x4_t; 4] = transmute(*bytes);
            transmute(each!(i => vshll_n_u16::<16>(halves[i])))
        }
        fn to_line(a: Floats) -> Line { transmute(a) }
        fn to_f16(a: Floats) -> [[u8; 2]; LANES] { transmute(each!(i => vcvt_f16_f32(a[i]))) }

        fn add(a: Floats, b: Floats) -> Floats { each!(i => vaddq_f32(a[i], b[i])) }
        fn sub(a: Floats, b: Floats) -> Floats { each!(i => vsubq_f32(a[i], b[i])) }
        fn mul(a: Floats, b: Floats) -> Floats { each!(i => vmulq_f32(a[i], b[i])) }
        fn div(a: Floats, b: Floats) -> Floats { each!(i => vdivq_f32(a[i], b[i])) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { each!(i => vfmaq_f32(c[i], a[i], b[i])) }
        fn max(a: Floats, b: Floats) -> Floats { each!(i => vmaxq_f32(a[i], b[i])) }
        fn min(a: Floats, b: Floats) -> Floats { each!(i => vminq_f32(a[i], b[i])) }
        fn greater(a: Floats, b: Floats) -> Words { each!(i => vcgtq_f32(a[i], b[i])) }
        fn sum(a: Floats) -> f32 { vaddvq_f32(vaddq_f32(vaddq_f32(a[0], a[1]), vaddq_f32(a[2], a[3]))) }
        fn largest(a: Floats) -> f32 { vmaxvq_f32(vmaxq_f32(vmaxq_f32(a[0], a[1]), vmaxq_f32(a[2], a[3]))) }

        fn splat_word(word: u32) -> Words { [vdupq_n_u32(word); 4] }
        fn load_words(bytes: &[u8; 64]) -> Words { transmute(*bytes) }
        fn to_words(a: Words) -> [u32; LANES] { transmute(a) }
        fn to_bits(a: Floats) -> Words { transmute(a) }
        fn with_bits(a: Words) -> Floats { transmute(a) }
        fn to_floats(a: Words) -> Floats { each!(i => vcvtq_f32_s32(transmute(a[i]))) }

        fn and(a: Words, b: Words) -> Words { each!(i => vandq_u32(a[i], b[i])) }
        fn or(a: Words, b: Words) -> Words { each!(i => vorrq_u32(a[i], b[i])) }
        fn xor(a: Words, b: Words) -> Words { each!(i => veorq_u32(a[i], b[i])) }
        fn add_words(a: Words, b: Words) -> Words { each!(i => vaddq_u32(a[i], b[i])) }
        fn shift_left(a: Words, bits: usize) -> Words { each!(i => vshlq_u32(a[i], vdupq_n_s32(bits as i32))) }
        fn shift_right(a: Words, bits: usize) -> Words { each!(i => vshlq_u32(a[i], vdupq_n_s32(-(bits as i32)))) }
        fn shift_right_signed(a: Words, bits: usize) -> Words {
            transmute(each!(i => vshlq_s32(transmute(a[i]), vdupq_n_s32(-(bits as i32)))))
        }
        fn mul_words(a: Words, factor: u32) -> Words { each!(i => vmulq_n_u32(a[i], factor)) }
        fn load_bytes(bytes: &[u8; LANES]) -> Words {
            let halves: [uint8x8_t; 2] = transmute(*bytes);
            let quarters: [uint16x4_t; 4] = transmute([vmovl_u8(halves[0]), vmovl_u8(halves[1])]);
            each!(i => vmovl_u16(quarters[i]))
        }
        fn look_up(table: [i8; 16], a: Words) -> Words {
            transmute(each!(i => vqtbl1q_s8(transmute(table), transmute(a[i]))))
        }

        fn dot_signed(sums: Words, levels: Words, inputs: u32) -> Words {
            let inputs = vdupq_n_u32(inputs);
            each!(i => if DOT { dot_quads(sums[i], levels[i], inputs) } else { dot_pairs(sums[i], levels[i], inputs) })
        }
        // The first level of all lanes, and then the second.
        fn load_shorts(bytes: &[u8; 32]) -> Words {
            let pairs: [int16x8_t; 2] = transmute(*bytes);
            let first = |half: usize| vshrq_n_s16::<8>(vshlq_n_s16::<8>(pairs[half]));
            transmute([first(0), first(1), vshrq_n_s16::<8>(pairs[0]), vshrq_n_s16::<8>(pairs[1])])
        }
        fn dot_shorts(sums: Words, levels: Words, inputs: u32) -> Words {
            let (sums, [first, second]): ([int32x4_t; 4], [[int16x4_t; 4]; 2]) = (transmute(sums), transmute(levels));
            let (low, high) = (inputs as i16, (inputs >> 16) as i16);
            transmute(each!(i => vmlal_n_s16(vmlal_n_s16(sums[i], first[i], low), second[i], high)))
        }
        fn widen(sums: Words) -> Words {
            if DOT { sums } else { transmute(each!(i => vpaddlq_s16(transmute(sums[i])))) }
        }
    }

    #[inline(always)]
    fn dot(self, sums: Words, levels: Words, inputs: u32) -> Words {
        self.dot_signed(sums, levels, inputs)
    }
}
