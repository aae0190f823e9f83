//! The arithmetic, written once for every instruction set. A kernel runs on one thread.

/// A loop of up to sixteen rounds. Where `S` is native they are written out, so that each is compiled
/// for its own constant index.
macro_rules! unrolled {
    ($index:ident in $count:expr => $body:block) => {
        if const { S::NATIVE } {
            unrolled!($index, $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        } else {
            for $index in 0..$count $body
        }
    };
    ($index:ident, $count:expr, $body:block, $($round:literal)*) => {$(
        if const { $round < $count } {
            let $index: usize = $round;
            $body
        }
    )*};
}

/// Implements methods that are one call of a kernel, compiled for the instruction set.
macro_rules! entered {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $kernel:path;)*) => {$(
        fn $name(&self, $($argument: $type),*) $(-> $result)? {
            let s = *self;
            s.enter(#[inline(always)] move || $kernel(s, $($argument),*))
        }
    )*};
}

pub mod attention;
mod blocks;
mod float;
pub mod full_attention;
mod integer;
pub mod rows;
pub mod sample;
#[cfg(not(target_family = "wasm"))]
mod training;
#[cfg(not(target_family = "wasm"))]
pub mod training_attention;

use std::ops::Range;

use surefoot_core::{Activation, Format, Step, Wanted};

use crate::memory::Disjoint;
use crate::simd::{self, Line, Simd};

/// How many bytes of weights have been asked for ahead of their use, in all streams together: enough to
/// span the latency of memory. Tuned on Zen 5 and Sapphire Rapids.
const PREFETCH_BYTES: usize = 6144;
/// Up to this many tokens, a product waits for memory as much as for arithmetic.
const FEW_TOKENS: usize = 24;

/// The scratch memory that [`Kernels::multiply`] needs, in bytes.
pub const MULTIPLY_SCRATCH: usize = integer::SCRATCH_BYTES;

/// How the input of a product is laid out for a weight format: by chunk of columns, then by row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// As it is, in one chunk.
    Floats,
    /// Rounded to BF16, in one chunk.
    Pairs,
    /// Rounded to 8 bits.
    Bytes,
    /// Rounded to 12 bits, and held in 16.
    Shorts,
}

impl Form {
    pub const ALL: [Self; 4] = [Self::Floats, Self::Pairs, Self::Bytes, Self::Shorts];

    /// The columns in a chunk of rows that have `cols`, and the words that one row takes in it.
    pub const fn chunk(self, cols: usize) -> (usize, usize) {
        match self {
            Self::Floats => (cols, cols),
            Self::Pairs => (cols, cols.div_ceil(2)),
            _ => (integer::CHUNK_GROUPS * blocks::GROUP, integer::CHUNK_GROUPS * integer::group_words(self)),
        }
    }

    /// Words that one row takes in all chunks.
    pub const fn row_words(self, cols: usize) -> usize {
        let (chunk_cols, words) = self.chunk(cols);
        cols.div_ceil(chunk_cols) * words
    }
}

/// The input of a product.
pub struct Inputs<'a> {
    pub rows: usize,
    pub cols: usize,
    /// The rows to multiply.
    pub tokens: Range<usize>,
    /// In each of [`Form::ALL`] that is needed.
    pub forms: [&'a [u32]; 4],
}

impl Inputs<'_> {
    /// The input from the first token's place in a chunk onwards.
    #[inline]
    fn chunk(&self, form: Form, chunk: usize) -> &[u32] {
        &self.forms[form as usize][(chunk * self.rows + self.tokens.start) * form.chunk(self.cols).1..]
    }

    fn are_many(&self) -> bool {
        self.rows > FEW_TOKENS
    }
}

/// Writes one chunk of one row in a form.
#[inline(always)]
fn convert<S: Simd>(s: S, form: Form, values: &[f32], words: &mut [u32]) {
    match form {
        Form::Floats => words[..values.len()].copy_from_slice(bytemuck::cast_slice(values)),
        Form::Pairs => float::round_to_pairs(values, words),
        Form::Shorts if S::SIGNED_SHORTS => integer::quantize::<S, true>(s, values, words),
        _ => integer::quantize::<S, false>(s, values, words),
    }
}

type Multiply<S> = fn(S, &[u8], &Inputs, &mut [Line], &mut [u8]);

/// What multiplies by a format, and the form of input that it takes.
struct Multiplier<S> {
    form: Form,
    kernel: Multiply<S>,
}

impl<S: Simd> Multiplier<S> {
    fn floats<E: float::Element>() -> Self {
        Self { form: E::FORM, kernel: float::multiply::<S, E> }
    }

    fn blocks<B: blocks::Blocks>() -> Self {
        Self { form: integer::form::<S, B>(), kernel: integer::multiply::<S, B> }
    }

    fn of(s: S, format: Format) -> Self {
        if const { S::MAY_DOT_BF16 } && format == Format::BF16 && s.dots_bf16() {
            return Self::floats::<float::Bf16Pairs>();
        }
        match format {
            Format::F32 => Self::floats::<float::F32>(),
            Format::F16 => Self::floats::<float::F16>(),
            Format::BF16 => Self::floats::<float::Bf16>(),
            Format::Q8_0 => Self::blocks::<blocks::Q8_0>(),
            Format::Q4_0 => Self::blocks::<blocks::Q4_0>(),
            Format::Q4_1 => Self::blocks::<blocks::Q4_1>(),
            Format::Q5_0 => Self::blocks::<blocks::Q5_0>(),
            Format::Q5_1 => Self::blocks::<blocks::Q5_1>(),
            Format::Q2_K => Self::blocks::<blocks::Q2_K>(),
            Format::Q3_K => Self::blocks::<blocks::Q3_K>(),
            Format::Q4_K => Self::blocks::<blocks::Q4_K>(),
            Format::Q5_K => Self::blocks::<blocks::Q5_K>(),
            Format::Q6_K => Self::blocks::<blocks::Q6_K>(),
            Format::IQ4_NL => Self::blocks::<blocks::IQ4_NL>(),
            Format::IQ4_XS => Self::blocks::<blocks::IQ4_XS>(),
            _ => unreachable!("the conformance suite runs every format"),
        }
    }
}

/// The kernels of one instruction set.
pub trait Kernels: Send + Sync {
    fn name(&self) -> &'static str;

    /// Sets `sums`, indexed by panel and token, to the products of whole `panels` with the inputs.
    fn multiply(&self, format: Format, panels: &[u8], inputs: &Inputs, sums: &mut [Line], scratch: &mut [u8]);
    /// The form of input that a format is multiplied by.
    fn form(&self, format: Format) -> Form;
    /// See [`convert`].
    fn convert(&self, form: Form, values: &[f32], words: &mut [u32]);
    /// See [`rows::finish`].
    fn finish(&self, epilogue: &rows::Epilogue, output: &mut [f32]);
    /// See [`rows::normalize`].
    fn normalize(&self, norm: &rows::Normalizer, input: &[f32], output: &mut [f32]);
    /// See [`rows::activate_all`].
    fn activate(&self, activation: Activation, input: &[f32], output: &mut [f32]);
    /// See [`rows::exp_all`].
    fn exp(&self, input: &[f32], output: &mut [f32]);
    /// See [`attention::store`].
    fn store(&self, entries: &attention::Entries, page: &mut [u8], scratch: &mut [u8]);
    /// See [`attention::attend`].
    fn attend(
        &self,
        queries: &attention::Queries,
        segments: Range<usize>,
        states: &mut [Line],
        scratch: &mut [u8],
    );
    /// See [`full_attention::attend`].
    ///
    /// # Safety
    /// As there.
    unsafe fn attend_fully(
        &self,
        head: &full_attention::Head,
        output: (&Disjoint<f32>, usize),
        scratch: &mut [u8],
    );
    /// See [`attention::merge`].
    fn merge(&self, state: &mut [Line], later: &[Line]);
    /// See [`sample::sample`].
    fn sample(&self, logits: &[f32], wanted: &Wanted, step: &Step, scratch: &mut [u8]) -> u32;
    #[cfg(not(target_family = "wasm"))]
    fn training(&self) -> &dyn training::TrainingKernels;
}

impl<S: Simd> Kernels for S {
    fn name(&self) -> &'static str {
        Simd::name(*self)
    }

    fn multiply(
        &self,
        format: Format,
        panels: &[u8],
        inputs: &Inputs,
        sums: &mut [Line],
        scratch: &mut [u8],
    ) {
        (Multiplier::of(*self, format).kernel)(*self, panels, inputs, sums, scratch);
    }

    fn form(&self, format: Format) -> Form {
        Multiplier::of(*self, format).form
    }

    unsafe fn attend_fully(
        &self,
        head: &full_attention::Head,
        output: (&Disjoint<f32>, usize),
        scratch: &mut [u8],
    ) {
        let s = *self;
        s.enter(
            #[inline(always)]
            // SAFETY: the caller's guarantee.
            move || unsafe { full_attention::attend(s, head, output, scratch) },
        );
    }

    #[cfg(not(target_family = "wasm"))]
    fn training(&self) -> &dyn training::TrainingKernels {
        self
    }

    entered! {
        fn convert(form: Form, values: &[f32], words: &mut [u32]) = convert;
        fn finish(epilogue: &rows::Epilogue, output: &mut [f32]) = rows::finish;
        fn normalize(norm: &rows::Normalizer, input: &[f32], output: &mut [f32]) = rows::normalize;
        fn activate(activation: Activation, input: &[f32], output: &mut [f32]) = rows::activate_all;
        fn exp(input: &[f32], output: &mut [f32]) = rows::exp_all;
        fn store(entries: &attention::Entries, page: &mut [u8], scratch: &mut [u8]) = attention::store;
        fn attend(queries: &attention::Queries, segments: Range<usize>, states: &mut [Line], scratch: &mut [u8])
            = attention::attend;
        fn merge(state: &mut [Line], later: &[Line]) = attention::merge;
        fn sample(logits: &[f32], wanted: &Wanted, step: &Step, scratch: &mut [u8]) -> u32 = sample::sample;
    }
}

/// The kernels that this processor can run, fastest first. The last is the portable set.
pub fn available() -> Vec<Box<dyn Kernels>> {
    fn boxed(s: Option<impl Simd>) -> Option<Box<dyn Kernels>> {
        Some(Box::new(s?))
    }
    let sets = [
        #[cfg(target_arch = "x86_64")]
        // Sapphire Rapids multiplies BF16 pairs half as fast as F32, and Zen 5 twice as fast.
        boxed(simd::avx512::Avx512::detect(simd::avx2::is_amd())),
        #[cfg(target_arch = "x86_64")]
        boxed(simd::avx512::Avx512::detect(!simd::avx2::is_amd())),
        #[cfg(target_arch = "x86_64")]
        boxed(simd::avx2::Avx2::detect()),
        #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
        boxed(simd::neon::Neon::<true>::detect()),
        #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
        boxed(simd::neon::Neon::<false>::detect()),
        #[cfg(target_feature = "simd128")]
        boxed(Some(simd::simd128::Simd128)),
        #[cfg(not(target_feature = "simd128"))]
        boxed(Some(simd::portable::Portable)),
    ];
    sets.into_iter().flatten().collect()
}
