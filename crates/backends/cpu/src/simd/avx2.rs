//! AVX2 with FMA and F16C: a vector is two registers.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::sync::LazyLock;

use super::{LANES, Line, Simd};

type Floats = [__m256; 2];
type Words = [__m256i; 2];

/// Bytes that repay the wait at the start of a stream.
const SHORTEST_STREAM: usize = 32 << 10;

/// Proof that the processor has AVX2, FMA and F16C.
#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

/// Whether AMD made the processor, whose tuning differs from Intel's.
pub fn is_amd() -> bool {
    static AMD: LazyLock<bool> = LazyLock::new(|| __cpuid(0).ecx.to_le_bytes() == *b"cAMD");
    *AMD
}

/// The same expression for both registers `i` of a vector.
macro_rules! both {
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
        ]
    };
}

/// Folds a vector into one float with the 256-bit and the 128-bit form of an operation.
macro_rules! fold {
    ($a:ident, $wide:ident, $narrow:ident) => {{
        let eight = $wide($a[0], $a[1]);
        let four = $narrow(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
        let two = $narrow(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32($narrow(two, _mm_movehdup_ps(two)))
    }};
}

/// Hides a sum from the optimizer, which would otherwise reorder the additions and run out of registers.
#[inline]
#[target_feature(enable = "avx2")]
fn pinned(mut sum: __m256i) -> __m256i {
    // SAFETY: this is no instruction at all.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// Eight entries, by loads and blends: `vpgatherdd` takes 1.7 times as long on Zen 3, and Intel's microcode against
/// Downfall slows it too. In assembly, so that the optimizer does not move indices and entries between registers.
///
/// # Safety
/// Each of `indices` must be within `table`.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) unsafe fn gather_eight(table: *const u32, indices: &[u32; 8]) -> __m256i {
    let entries;
    // SAFETY: this reads the indices and those entries, and nothing else.
    unsafe {
        std::arch::asm!(
            "mov {index:e}, dword ptr [{indices}]",
            "vpbroadcastd {entries}, dword ptr [{table} + 4 * {index}]",
            ".irp lane, 1, 2, 3, 4, 5, 6, 7",
            r"mov {index:e}, dword ptr [{indices} + 4 * \lane]",
            "vpbroadcastd {entry}, dword ptr [{table} + 4 * {index}]",
            r"vpblendd {entries}, {entries}, {entry}, 1 << \lane",
            ".endr",
            table = in(reg) table, indices = in(reg) indices, index = out(reg) _,
            entries = out(ymm_reg) entries, entry = out(ymm_reg) _,
            options(pure, readonly, nostack, preserves_flags),
        );
    }
    entries
}

impl Simd for Avx2 {
    const ACCUMULATORS: usize = 6;
    const SHORT_SUMS: bool = true;
    // Two signed bytes take four instructions to multiply without saturating. Shorts are faster.
    const SIGNED_SHORTS: bool = true;

    type Floats = Floats;
    type Words = Words;

    fn name(self) -> &'static str {
        "avx2"
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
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

    fn streams(self, bytes: usize) -> usize {
        if is_amd() { (bytes / SHORTEST_STREAM).clamp(1, 4) } else { 2 }
    }

    intrinsics! {
        fn pin(a: Floats) -> Floats { both!(i => _mm256_castsi256_ps(pinned(_mm256_castps_si256(a[i])))) }
        fn splat(value: f32) -> Floats { [_mm256_set1_ps(value); 2] }
        fn load(values: &Line) -> Floats { transmute(*values) }
        fn load_f16(bytes: &[u8; 32]) -> Floats {
            let halves: [__m128i; 2] = transmute(*bytes);
            both!(i => _mm256_cvtph_ps(halves[i]))
        }
        fn load_bf16(bytes: &[u8; 32]) -> Floats {
            let halves: [__m128i; 2] = transmute(*bytes);
            both!(i => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(halves[i]))))
        }
        fn to_line(a: Floats) -> Line { transmute(a) }
        fn to_f16(a: Floats) -> [[u8; 2]; LANES] {
            transmute(both!(i => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a[i])))
        }

        fn add(a: Floats, b: Floats) -> Floats { both!(i => _mm256_add_ps(a[i], b[i])) }
        fn sub(a: Floats, b: Floats) -> Floats { both!(i => _mm256_sub_ps(a[i], b[i])) }
        fn mul(a: Floats, b: Floats) -> Floats { both!(i => _mm256_mul_ps(a[i], b[i])) }
        fn div(a: Floats, b: Floats) -> Floats { both!(i => _mm256_div_ps(a[i], b[i])) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { both!(i => _mm256_fmadd_ps(a[i], b[i], c[i])) }
        fn max(a: Floats, b: Floats) -> Floats { both!(i => _mm256_max_ps(a[i], b[i])) }
        fn min(a: Floats, b: Floats) -> Floats { both!(i => _mm256_min_ps(a[i], b[i])) }
        fn greater(a: Floats, b: Floats) -> Words { transmute(both!(i => _mm256_cmp_ps::<_CMP_GT_OQ>(a[i], b[i]))) }
        fn sum(a: Floats) -> f32 { fold!(a, _mm256_add_ps, _mm_add_ps) }
        fn largest(a: Floats) -> f32 { fold!(a, _mm256_max_ps, _mm_max_ps) }

        fn splat_word(word: u32) -> Words { [_mm256_set1_epi32(word as i32); 2] }
        fn load_words(bytes: &[u8; 64]) -> Words { transmute(*bytes) }
        fn to_words(a: Words) -> [u32; LANES] { transmute(a) }
        fn to_bits(a: Floats) -> Words { transmute(a) }
        fn with_bits(a: Words) -> Floats { transmute(a) }
        fn to_floats(a: Words) -> Floats { both!(i => _mm256_cvtepi32_ps(a[i])) }

        fn and(a: Words, b: Words) -> Words { both!(i => _mm256_and_si256(a[i], b[i])) }
        fn or(a: Words, b: Words) -> Words { both!(i => _mm256_or_si256(a[i], b[i])) }
        fn xor(a: Words, b: Words) -> Words { both!(i => _mm256_xor_si256(a[i], b[i])) }
        fn add_words(a: Words, b: Words) -> Words { both!(i => _mm256_add_epi32(a[i], b[i])) }
        fn shift_left(a: Words, bits: usize) -> Words {
            both!(i => _mm256_sllv_epi32(a[i], _mm256_set1_epi32(bits as i32)))
        }
        fn shift_right(a: Words, bits: usize) -> Words {
            both!(i => _mm256_srlv_epi32(a[i], _mm256_set1_epi32(bits as i32)))
        }
        fn shift_right_signed(a: Words, bits: usize) -> Words {
            both!(i => _mm256_srav_epi32(a[i], _mm256_set1_epi32(bits as i32)))
        }
        fn mul_words(a: Words, factor: u32) -> Words { both!(i => _mm256_mullo_epi32(a[i], _mm256_set1_epi32(factor as i32))) }
        fn load_bytes(bytes: &[u8; LANES]) -> Words {
            let halves: [i64; 2] = transmute(*bytes);
            both!(i => _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(halves[i])))
        }
        fn look_up(table: [i8; 16], a: Words) -> Words { both!(i => _mm256_shuffle_epi8(transmute([table; 2]), a[i])) }

        fn dot(sums: Words, levels: Words, inputs: u32) -> Words {
            let inputs = _mm256_set1_epi32(inputs as i32);
            both!(i => pinned(_mm256_add_epi16(sums[i], _mm256_maddubs_epi16(levels[i], inputs))))
        }
        fn dot_signed(sums: Words, levels: Words, inputs: u32) -> Words {
            let inputs = _mm256_set1_epi32(inputs as i32);
            both!(i => pinned(_mm256_add_epi32(sums[i], _mm256_madd_epi16(levels[i], inputs))))
        }
        fn spread(levels: Words, last: bool) -> Words {
            let first = transmute([[0x0180_0080, 0x0580_0480, 0x0980_0880, 0x0d80_0c80]; 2]);
            let order = _mm256_add_epi8(first, _mm256_set1_epi8(if last { 2 } else { 0 }));
            both!(i => _mm256_shuffle_epi8(levels[i], order))
        }
        fn unscale(shorts: Words) -> Words { both!(i => _mm256_srai_epi16::<8>(shorts[i])) }
        fn dot_crossed(sums: Words, levels: [Words; 2], inputs: [u32; 2]) -> Words {
            let inputs = both!(i => _mm256_set1_epi32(inputs[i] as i32));
            both!(i => pinned(_mm256_add_epi32(sums[i], _mm256_madd_epi16(
                _mm256_add_epi16(levels[0][i], inputs[1]),
                _mm256_add_epi16(levels[1][i], inputs[0]),
            ))))
        }
        fn load_shorts(bytes: &[u8; 32]) -> Words {
            let halves: [__m128i; 2] = transmute(*bytes);
            both!(i => _mm256_cvtepi8_epi16(halves[i]))
        }
        fn dot_shorts(sums: Words, levels: Words, inputs: u32) -> Words {
            let inputs = _mm256_set1_epi32(inputs as i32);
            both!(i => pinned(_mm256_add_epi32(sums[i], _mm256_madd_epi16(levels[i], inputs))))
        }
        fn widen(sums: Words) -> Words { both!(i => _mm256_madd_epi16(sums[i], _mm256_set1_epi16(1))) }
    }

    #[inline(always)]
    unsafe fn gather(self, table: &[u32], indices: &[u32; LANES]) -> Words {
        let (halves, table) = (indices.as_chunks::<8>().0, table.as_ptr());
        // SAFETY: `self` proves that the processor has AVX2, and the caller guarantees the entries.
        unsafe { both!(i => gather_eight(table, &halves[i])) }
    }
}
