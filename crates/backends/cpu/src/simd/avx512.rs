//! AVX-512 with VNNI (Cascade Lake, Zen 4 and later): a vector is one register.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::avx2::{gather_eight, is_amd};
use super::{LANES, Line, Simd};

type Floats = __m512;
type Words = __m512i;

/// Proof that the processor has AVX-512 F, BW, DQ, VL and VNNI, and BF16 if `bf16`.
#[derive(Clone, Copy)]
pub struct Avx512 {
    bf16: bool,
}

impl Avx512 {
    pub fn detect(bf16: bool) -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni")
            && (!bf16 || is_x86_feature_detected!("avx512bf16"));
        present.then_some(Self { bf16 })
    }
}

/// Hides a sum from the optimizer, which would otherwise reorder the additions and run out of registers.
#[inline]
#[target_feature(enable = "avx512f")]
fn pinned(mut sum: Words) -> Words {
    // SAFETY: this is no instruction at all.
    unsafe { std::arch::asm!("/* {0} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// `vdpbf16ps`. Its intrinsic would need a second copy of every kernel, compiled for one more feature.
///
/// # Safety
/// The processor must have AVX-512 BF16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn dot_pairs(mut sums: Floats, a: Floats, b: Floats) -> Floats {
    // SAFETY: the instruction touches only these registers, and the caller guarantees that it exists.
    unsafe {
        std::arch::asm!(
            "vdpbf16ps {0}, {1}, {2}",
            inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Simd for Avx512 {
    const ACCUMULATORS: usize = 24;
    const SHORT_SUMS: bool = false;
    const SIGNED_BIAS: f32 = 128.0;
    const MAY_DOT_BF16: bool = true;

    type Floats = Floats;
    type Words = Words;

    fn name(self) -> &'static str {
        if self.bf16 { "avx512_bf16" } else { "avx512" }
    }

    fn dots_bf16(self) -> bool {
        self.bf16
    }

    fn without_bf16(self) -> Self {
        Self { bf16: false }
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        #[inline(never)]
        fn call<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` proves that the processor has these features.
        unsafe { call(kernel) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    fn streams(self, _: usize) -> usize {
        if is_amd() { 1 } else { 2 }
    }

    intrinsics! {
        fn pin(a: Floats) -> Floats { _mm512_castsi512_ps(pinned(_mm512_castps_si512(a))) }
        fn splat(value: f32) -> Floats { _mm512_set1_ps(value) }
        fn load(values: &Line) -> Floats { transmute(*values) }
        fn load_f16(bytes: &[u8; 32]) -> Floats { _mm512_cvtph_ps(transmute(*bytes)) }
        fn load_bf16(bytes: &[u8; 32]) -> Floats {
            transmute(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(transmute(*bytes))))
        }
        fn to_line(a: Floats) -> Line { transmute(a) }
        fn to_f16(a: Floats) -> [[u8; 2]; LANES] { transmute(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)) }

        fn add(a: Floats, b: Floats) -> Floats { _mm512_add_ps(a, b) }
        fn sub(a: Floats, b: Floats) -> Floats { _mm512_sub_ps(a, b) }
        fn mul(a: Floats, b: Floats) -> Floats { _mm512_mul_ps(a, b) }
        fn div(a: Floats, b: Floats) -> Floats { _mm512_div_ps(a, b) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { _mm512_fmadd_ps(a, b, c) }
        fn max(a: Floats, b: Floats) -> Floats { _mm512_max_ps(a, b) }
        fn min(a: Floats, b: Floats) -> Floats { _mm512_min_ps(a, b) }
        fn greater(a: Floats, b: Floats) -> Words { _mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(a, b)) }
        fn sum(a: Floats) -> f32 { _mm512_reduce_add_ps(a) }
        fn largest(a: Floats) -> f32 { _mm512_reduce_max_ps(a) }

        fn splat_word(word: u32) -> Words { _mm512_set1_epi32(word as i32) }
        fn load_words(bytes: &[u8; 64]) -> Words { transmute(*bytes) }
        fn to_words(a: Words) -> [u32; LANES] { transmute(a) }
        fn to_bits(a: Floats) -> Words { transmute(a) }
        fn with_bits(a: Words) -> Floats { transmute(a) }
        fn to_floats(a: Words) -> Floats { _mm512_cvtepi32_ps(a) }

        fn and(a: Words, b: Words) -> Words { _mm512_and_si512(a, b) }
        fn or(a: Words, b: Words) -> Words { _mm512_or_si512(a, b) }
        fn xor(a: Words, b: Words) -> Words { _mm512_xor_si512(a, b) }
        fn add_words(a: Words, b: Words) -> Words { _mm512_add_epi32(a, b) }
        fn shift_left(a: Words, bits: usize) -> Words { _mm512_sllv_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn shift_right(a: Words, bits: usize) -> Words { _mm512_srlv_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn shift_right_signed(a: Words, bits: usize) -> Words { _mm512_srav_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn mul_words(a: Words, factor: u32) -> Words { _mm512_mullo_epi32(a, _mm512_set1_epi32(factor as i32)) }
        fn load_bytes(bytes: &[u8; LANES]) -> Words { _mm512_cvtepu8_epi32(transmute(*bytes)) }
        fn look_up(table: [i8; 16], a: Words) -> Words { _mm512_shuffle_epi8(transmute([table; 4]), a) }

        fn dot(sums: Words, levels: Words, inputs: u32) -> Words {
            pinned(_mm512_dpbusd_epi32(sums, levels, _mm512_set1_epi32(inputs as i32)))
        }
        fn load_shorts(bytes: &[u8; 32]) -> Words { _mm512_cvtepi8_epi16(transmute(*bytes)) }
        fn dot_shorts(sums: Words, levels: Words, inputs: u32) -> Words {
            pinned(_mm512_dpwssd_epi32(sums, levels, _mm512_set1_epi32(inputs as i32)))
        }
        fn dot_signed(sums: Words, levels: Words, inputs: u32) -> Words {
            let biased = _mm512_xor_si512(levels, _mm512_set1_epi8(i8::MIN));
            pinned(_mm512_dpbusd_epi32(sums, biased, _mm512_set1_epi32(inputs as i32)))
        }
    }

    #[inline(always)]
    fn dot_bf16(self, sums: Floats, a: Floats, b: Floats) -> Floats {
        assert!(self.bf16);
        // SAFETY: `bf16` proves that the processor has the instruction.
        unsafe { dot_pairs(sums, a, b) }
    }

    #[inline(always)]
    unsafe fn gather(self, table: &[u32], indices: &[u32; LANES]) -> Words {
        let (halves, table) = (indices.as_chunks().0, table.as_ptr());
        // SAFETY: `self` proves that the processor has these instructions, and the caller guarantees the entries.
        unsafe {
            let (low, high) = (gather_eight(table, &halves[0]), gather_eight(table, &halves[1]));
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high)
        }
    }

    #[inline(always)]
    fn widen(self, sums: Words) -> Words {
        sums
    }
}
