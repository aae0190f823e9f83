//! The arithmetic, written once for every instruction set. A kernel runs on one thread.

/// A loop of up to sixteen rounds. Where `S` is native they are written out, so that each is compiled
/// for its own constant index.
macro_rules! unrolled {
    ($index:ident in $count:expr => $body:block) => {
        if const { S::NATIVE } {
            unrolled!($index, $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        } else {
            #[allow(clippy::needless_range_loop, reason = "the other branch has only an index")]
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
pub mod bias;
mod blocks;
#[cfg(not(target_family = "wasm"))]
pub mod convolution;
#[cfg(not(target_family = "wasm"))]
mod extended;
mod float;
pub mod full_attention;
#[cfg(not(target_family = "wasm"))]
pub mod indexer;
mod inputs;
mod integer;
#[cfg(not(target_family = "wasm"))]
mod lattices;
#[cfg(not(target_family = "wasm"))]
pub mod map;
#[cfg(not(target_family = "wasm"))]
mod minifloats;
mod quantized_cache;
pub mod recurrent;
pub mod rows;
pub mod sample;
pub mod selection;
#[cfg(not(target_family = "wasm"))]
mod training;
#[cfg(not(target_family = "wasm"))]
pub mod training_attention;

use std::ops::Range;

use surefoot_core::{Activation, Format, Step, Wanted};

pub use self::inputs::{CHUNK_COLUMNS, Form, Inputs};
use crate::memory::Disjoint;
use crate::simd::{self, Line, Simd};

/// The browser's module leaves out the 8-bit cache, and the extensions of attention, routing and experts.
pub const EXTENDED: bool = cfg!(not(target_family = "wasm"));

/// The scratch memory that [`Kernels::multiply`] needs, in bytes.
pub const MULTIPLY_SCRATCH: usize = integer::SCRATCH_BYTES;

/// Writes one chunk of one row in a form.
#[inline(always)]
fn convert<S: Simd>(s: S, form: Form, values: &[f32], words: &mut [u32]) {
    match form {
        Form::Floats => words[..values.len()].copy_from_slice(bytemuck::cast_slice(values)),
        Form::Pairs => float::round_to_pairs(values, words),
        Form::Refined => integer::refine(s, values, words),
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

    fn of(s: S, format: KernelFormat) -> Self {
        if const { S::MAY_DOT_BF16 } && format == KernelFormat::BF16 && s.dots_bf16() {
            return Self::floats::<float::Bf16Pairs>();
        }
        format.multiplier()
    }
}

/// Lists the formats that have a kernel here. The last two lists are left out of a browser.
macro_rules! formats {
    (
        $($float:ident: $element:ident),*; $($block:ident),*;
        $($native:ident: $module:ident::$kind:ident),*; $($other:ident: $kernel:ident),*
    ) => {
        /// A format that has a kernel here.
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[allow(non_camel_case_types, reason = "named as the format is")]
        pub enum KernelFormat {
            $($float,)*
            $($block,)*
            $(#[cfg(not(target_family = "wasm"))] $native,)*
            $(#[cfg(not(target_family = "wasm"))] $other,)*
        }

        impl KernelFormat {
            pub const DECLARED: &[Format] = &[
                $(Format::$float,)*
                $(Format::$block,)*
                $(#[cfg(not(target_family = "wasm"))] Format::$native,)*
                $(#[cfg(not(target_family = "wasm"))] Format::$other,)*
            ];

            pub fn of(format: Format) -> Option<Self> {
                match format {
                    $(Format::$float => Some(Self::$float),)*
                    $(Format::$block => Some(Self::$block),)*
                    $(#[cfg(not(target_family = "wasm"))] Format::$native => Some(Self::$native),)*
                    $(#[cfg(not(target_family = "wasm"))] Format::$other => Some(Self::$other),)*
                    _ => None,
                }
            }

            fn multiplier<S: Simd>(self) -> Multiplier<S> {
                match self {
                    $(Self::$float => Multiplier::floats::<float::$element>(),)*
                    $(Self::$block => Multiplier::blocks::<blocks::Packed<{ Format::$block as usize }>>(),)*
                    $(#[cfg(not(target_family = "wasm"))]
                    Self::$native => Multiplier::blocks::<$module::$kind<{ Format::$native as usize }>>(),)*
                    $(#[cfg(not(target_family = "wasm"))]
                    Self::$other => Multiplier { form: Form::Floats, kernel: minifloats::$kernel::<S> },)*
                }
            }
        }
    };
}

formats! {
    F32: F32, F16: F16, BF16: Bf16;
    Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS;
    Q2_0: blocks::Packed, IQ3_S: lattices::Points, IQ3_XXS: lattices::Points, IQ2_S: lattices::Points,
    IQ2_XS: lattices::Points, IQ2_XXS: lattices::Points, IQ1_S: lattices::Points, IQ1_M: lattices::Points,
    MXFP4: minifloats::Fp4, NVFP4: minifloats::Fp4, NVFP4_SCALED: minifloats::Fp4;
    FP8: multiply_fp8
}

/// The kernels of one instruction set.
pub trait Kernels: Send + Sync {
    fn name(&self) -> &'static str;
    /// The same kernels, or if those round the inputs of BF16 matrices, the nearest that do not.
    fn unrounded(&self) -> Box<dyn Kernels>;

    /// Sets `sums`, indexed by panel and token, to the products of whole `panels` with the inputs.
    fn multiply(
        &self,
        format: KernelFormat,
        panels: &[u8],
        inputs: &Inputs,
        sums: &mut [Line],
        scratch: &mut [u8],
    );
    /// The form of input that a format is multiplied by.
    fn form(&self, format: KernelFormat) -> Form;
    /// See [`convert`].
    fn convert(&self, form: Form, values: &[f32], words: &mut [u32]);
    /// See [`rows::finish`].
    fn finish(&self, epilogue: &rows::Epilogue, output: &mut [f32]);
    /// See [`rows::add_weighted`].
    fn add_weighted(&self, sums: &rows::Projected, weight: f32, output: &mut [f32]);
    /// See [`rows::gate_all`].
    fn gate(&self, gates: &[f32], values: &mut [f32]);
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
    /// See [`recurrent::advance`].
    ///
    /// # Safety
    /// As there.
    unsafe fn advance(
        &self,
        layer: &recurrent::Layer,
        part: (Range<usize>, usize),
        state: &mut [Line],
        scratch: &mut [u8],
    );
    /// See [`sample::sample`].
    fn sample(&self, logits: &[f32], wanted: &Wanted, step: &Step, scratch: &mut [u8]) -> u32;
    #[cfg(not(target_family = "wasm"))]
    fn training(&self) -> &dyn training::TrainingKernels;
    #[cfg(not(target_family = "wasm"))]
    fn extended(&self) -> &dyn extended::ExtendedKernels;
}

impl<S: Simd> Kernels for S {
    fn name(&self) -> &'static str {
        Simd::name(*self)
    }

    fn unrounded(&self) -> Box<dyn Kernels> {
        Box::new(self.without_bf16())
    }

    fn multiply(
        &self,
        format: KernelFormat,
        panels: &[u8],
        inputs: &Inputs,
        sums: &mut [Line],
        scratch: &mut [u8],
    ) {
        (Multiplier::of(*self, format).kernel)(*self, panels, inputs, sums, scratch);
    }

    fn form(&self, format: KernelFormat) -> Form {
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

    unsafe fn advance(
        &self,
        layer: &recurrent::Layer,
        part: (Range<usize>, usize),
        state: &mut [Line],
        scratch: &mut [u8],
    ) {
        let s = *self;
        s.enter(
            #[inline(always)]
            // SAFETY: the caller's guarantee.
            move || unsafe { recurrent::advance(s, layer, part, state, scratch) },
        );
    }

    #[cfg(not(target_family = "wasm"))]
    fn training(&self) -> &dyn training::TrainingKernels {
        self
    }

    #[cfg(not(target_family = "wasm"))]
    fn extended(&self) -> &dyn extended::ExtendedKernels {
        self
    }

    entered! {
        fn convert(form: Form, values: &[f32], words: &mut [u32]) = convert;
        fn finish(epilogue: &rows::Epilogue, output: &mut [f32]) = rows::finish;
        fn add_weighted(sums: &rows::Projected, weight: f32, output: &mut [f32]) = rows::add_weighted;
        fn gate(gates: &[f32], values: &mut [f32]) = rows::gate_all;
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
