//! The arithmetic, written once for every instruction set. A kernel runs on one thread.

pub mod attention;
mod blocks;
mod float;
mod integer;
pub mod rows;
pub mod sample;

use std::ops::Range;

use surefoot_core::{Activation, Format, Step, Wanted};

pub use blocks::GROUP;
pub use float::CHUNK_COLS;
pub use integer::{CHUNK_GROUPS, Quantized};

use crate::simd::{self, Line, Simd};

/// How many parts of a matrix one token's product reads at once. Tuned on Zen 3.
const STREAMS: usize = 4;
/// How far ahead of its use a weight is asked for. Tuned on Zen 3.
const PREFETCH_BYTES: usize = 1024;
/// Up to this many tokens, a product waits for memory as much as for arithmetic.
const FEW_TOKENS: usize = 24;

/// The scratch memory that [`Kernels::multiply`] needs, in bytes.
pub const MULTIPLY_SCRATCH: usize = float::WIDENED_PANELS * CHUNK_COLS * size_of::<Line>();

/// The input of a product, in the forms that its matrices need.
pub struct Inputs<'a> {
    pub rows: usize,
    pub cols: usize,
    /// The rows to multiply.
    pub tokens: Range<usize>,
    /// Indexed by chunk, row and column, in chunks of [`Inputs::float_chunk`] columns.
    pub floats: &'a [f32],
    /// Indexed by chunk, row and group, in chunks of [`CHUNK_GROUPS`] groups.
    pub quantized: &'a [Quantized],
}

impl Inputs<'_> {
    /// The columns in a chunk of the floats of an input of this shape.
    pub fn float_chunk(rows: usize, cols: usize) -> usize {
        if rows > FEW_TOKENS { CHUNK_COLS } else { cols }
    }

    fn are_many(&self) -> bool {
        self.rows > FEW_TOKENS
    }
}

/// The kernels of one instruction set.
pub trait Kernels: Send + Sync {
    fn name(&self) -> &'static str;

    /// Sets `sums`, indexed by panel and token, to the products of whole `panels` with the inputs.
    fn multiply(&self, format: Format, panels: &[u8], inputs: &Inputs, sums: &mut [Line], scratch: &mut [u8]);
    /// See [`integer::quantize`].
    fn quantize(&self, values: &[f32], groups: &mut [Quantized]);
    /// See [`rows::finish`].
    fn finish(&self, epilogue: &rows::Epilogue, output: &mut [f32]);
    /// See [`rows::normalize`].
    fn normalize(&self, norm: &rows::Normalizer, input: &[f32], output: &mut [f32]);
    /// See [`rows::activate_all`].
    fn activate(&self, activation: Activation, input: &[f32], output: &mut [f32]);
    /// See [`attention::store`].
    fn store(&self, entries: &attention::Entries, pages: &mut [u8], scratch: &mut [u8]);
    /// See [`attention::attend`].
    fn attend(
        &self,
        queries: &attention::Queries,
        segments: Range<usize>,
        states: &mut [Line],
        scratch: &mut [u8],
    );
    /// See [`attention::merge`].
    fn merge(&self, state: &mut [Line], later: &[Line]);
    /// See [`sample::sample`].
    fn sample(&self, logits: &[f32], wanted: &Wanted, step: &Step, scratch: &mut [u8]) -> u32;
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

impl<S: Simd> Kernels for S {
    fn name(&self) -> &'static str {
        S::NAME
    }

    fn multiply(
        &self,
        format: Format,
        panels: &[u8],
        inputs: &Inputs,
        sums: &mut [Line],
        scratch: &mut [u8],
    ) {
        let kernel = match format {
            Format::F32 => float::multiply::<S, float::F32>,
            Format::F16 => float::multiply::<S, float::F16>,
            Format::BF16 => float::multiply::<S, float::Bf16>,
            Format::Q8_0 => integer::multiply::<S, blocks::Q8_0>,
            Format::Q4_0 => integer::multiply::<S, blocks::Q4_0>,
            Format::Q4_1 => integer::multiply::<S, blocks::Q4_1>,
            Format::Q5_0 => integer::multiply::<S, blocks::Q5_0>,
            Format::Q5_1 => integer::multiply::<S, blocks::Q5_1>,
            Format::Q2_K => integer::multiply::<S, blocks::Q2_K>,
            Format::Q3_K => integer::multiply::<S, blocks::Q3_K>,
            Format::Q4_K => integer::multiply::<S, blocks::Q4_K>,
            Format::Q5_K => integer::multiply::<S, blocks::Q5_K>,
            Format::Q6_K => integer::multiply::<S, blocks::Q6_K>,
            Format::IQ4_NL => integer::multiply::<S, blocks::IQ4_NL>,
            Format::IQ4_XS => integer::multiply::<S, blocks::IQ4_XS>,
        };
        kernel(*self, panels, inputs, sums, scratch);
    }

    entered! {
        fn quantize(values: &[f32], groups: &mut [Quantized]) = integer::quantize;
        fn finish(epilogue: &rows::Epilogue, output: &mut [f32]) = rows::finish;
        fn normalize(norm: &rows::Normalizer, input: &[f32], output: &mut [f32]) = rows::normalize;
        fn activate(activation: Activation, input: &[f32], output: &mut [f32]) = rows::activate_all;
        fn store(entries: &attention::Entries, pages: &mut [u8], scratch: &mut [u8]) = attention::store;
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
        boxed(simd::avx2::Avx2::detect()),
        boxed(Some(simd::portable::Portable)),
    ];
    sets.into_iter().flatten().collect()
}
