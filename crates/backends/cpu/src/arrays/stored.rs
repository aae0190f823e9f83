//! An array's memory, and how its values are read.

use std::ops::{Add, Div, Mul, Sub};
use std::sync::{Mutex, PoisonError, RwLock, RwLockReadGuard};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use surefoot_core::array::DType;
use surefoot_core::{Buffer, Result};

use super::spares::Words;
use crate::memory::Held;
use crate::processor::Processor;
use crate::simd::Line;

pub struct Stored {
    words: RwLock<Words>,
    _held: Held,
}

impl Stored {
    /// `fill` must write all the bytes.
    pub fn filled(bytes: u64, fill: impl FnOnce(&mut [u64]) -> Result<()>) -> Result<Buffer> {
        let mut words = Words::new(bytes)?;
        fill(&mut words)?;
        Ok(Buffer::new(Self { words: RwLock::new(words), _held: Held::new(bytes) }))
    }

    pub fn read(&self) -> RwLockReadGuard<'_, Words> {
        self.words.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn overwrite(&self, first: usize, values: &[f32]) {
        let mut words = self.words.write().unwrap_or_else(PoisonError::into_inner);
        cast_slice_mut(&mut words)[first..][..values.len()].copy_from_slice(values);
    }
}

/// Memory for each thread's own use.
pub struct Scratch(Vec<Mutex<Words>>);

impl Scratch {
    pub fn new(processor: &Processor, bytes: u64) -> Result<Self> {
        let each = |_| Words::new(bytes + size_of::<Line>() as u64).map(Mutex::new);
        (0..processor.threads).map(each).collect::<Result<_>>().map(Self)
    }

    /// The memory starts at a cache line.
    pub fn lend(&self, thread: usize, work: impl FnOnce(&mut [u8])) {
        let mut words = self.0[thread].lock().unwrap_or_else(PoisonError::into_inner);
        let skip = words.as_ptr().align_offset(size_of::<Line>());
        work(cast_slice_mut(&mut words[skip..]));
    }
}

/// A type that arithmetic is done in.
pub trait Real:
    Pod
    + Send
    + Sync
    + Into<f64>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
{
    fn of(value: f64) -> Self;
}

impl Real for f32 {
    fn of(value: f64) -> Self {
        value as Self
    }
}

impl Real for f64 {
    fn of(value: f64) -> Self {
        value
    }
}

/// An array's memory, and its type.
#[derive(Clone, Copy)]
pub struct Source<'a>(pub &'a [u64], pub DType);

impl Source<'_> {
    /// Fills `run` from value `first` on, `stride` apart.
    pub fn gather<T: Real>(self, first: usize, stride: usize, run: &mut [T]) {
        fn each<S: Copy, T>(from: &[S], stride: usize, run: &mut [T], convert: impl Fn(S) -> T) {
            match stride {
                1 => run.iter_mut().zip(from).for_each(|(to, &value)| *to = convert(value)),
                _ => run.iter_mut().enumerate().for_each(|(at, to)| *to = convert(from[at * stride])),
            }
        }
        let (words, bits) = (self.0, || &cast_slice::<_, u16>(self.0)[first..]);
        let widen = |value: f32| T::of(value.into());
        match self.1 {
            DType::F16 => each(bits(), stride, run, |bits| widen(f16::from_bits(bits).into())),
            DType::BF16 => each(bits(), stride, run, |bits| widen(bf16::from_bits(bits).into())),
            DType::F64 => each(&cast_slice(words)[first..], stride, run, T::of),
            _ => each(&cast_slice(words)[first..], stride, run, widen),
        }
    }
}
