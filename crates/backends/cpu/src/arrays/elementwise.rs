//! Elementwise ops, a run of the last axis at a time: gather the operands, combine them, round and store.

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use surefoot_core::Result;
use surefoot_core::array::{DType, Elementwise, Function, Line, Operand};

use super::stored::{Real, Source, Stored};
use crate::memory::Disjoint;
use crate::processor::Processor;

/// The most values in a run, so that its operands stay in L1.
const RUN: usize = 512;
/// Values read by one task.
const TASK_VALUES: usize = 16 << 10;
/// The partial results of a fold that has no neighbours to share vectors with.
const FOLD_LANES: usize = 32;

enum Reader<'a> {
    Stored(Source<'a>, &'a Line),
    Constant(f64),
}

struct ElementwiseLoop<'a> {
    processor: &'a Processor,
    elementwise: &'a Elementwise,
    readers: [Reader<'a>; 2],
}

#[derive(Clone, Copy)]
enum Run<'a> {
    Each(&'a [f32]),
    Same(f32),
}

fn pairwise(a: Run<'_>, b: Run<'_>, output: &mut [f32], function: impl Fn(f32, f32) -> f32) {
    let output = output.iter_mut();
    match (a, b) {
        (Run::Each(a), Run::Each(b)) => output.zip(a).zip(b).for_each(|((to, &a), &b)| *to = function(a, b)),
        (Run::Each(a), Run::Same(b)) => output.zip(a).for_each(|(to, &a)| *to = function(a, b)),
        (Run::Same(a), Run::Each(b)) => output.zip(b).for_each(|(to, &b)| *to = function(a, b)),
        (Run::Same(a), Run::Same(b)) => output.for_each(|to| *to = function(a, b)),
    }
}

fn last_stride(line: &Line) -> i64 {
    line.strides.last().copied().unwrap_or_default()
}

fn combine<T: Real>(function: Function, a: &mut [T], b: &[T]) {
    fn each<T: Copy>(a: &mut [T], b: &[T], function: impl Fn(T, T) -> T) {
        a.iter_mut().zip(b).for_each(|(a, &b)| *a = function(*a, b));
    }
    let by_definition = |function: Function| move |a: T, b: T| T::of(function.of(a.into(), b.into()));
    match function {
        Function::Copy => {}
        Function::Add => each(a, b, T::add),
        Function::Subtract => each(a, b, T::sub),
        Function::Multiply => each(a, b, T::mul),
        Function::Divide => each(a, b, T::div),
        Function::Maximum => each(a, b, by_definition(Function::Maximum)),
        _ => each(a, b, by_definition(function)),
    }
}

fn store<T: Real>(dtype: DType, run: &[T], bytes: &mut [u8]) {
    fn each<T: Real, const N: usize>(run: &[T], bytes: &mut [u8], round: impl Fn(f64) -> [u8; N]) {
        bytes.as_chunks_mut().0.iter_mut().zip(run).for_each(|(to, &value)| *to = round(value.into()));
    }
    match dtype {
        DType::F16 => each(run, bytes, |value| f16::from_f32(value as f32).to_le_bytes()),
        DType::BF16 => each(run, bytes, |value| bf16::from_f32(value as f32).to_le_bytes()),
        DType::F64 => each(run, bytes, f64::to_le_bytes),
        _ => each(run, bytes, |value| (value as f32).to_le_bytes()),
    }
}

impl ElementwiseLoop<'_> {
    /// An operand's values for the results from `index` on.
    fn read<T: Real>(&self, which: usize, index: usize, run: &mut [T]) {
        match self.readers[which] {
            Reader::Stored(source, line) => {
                let first = line.at(self.elementwise.sides(), index) as usize;
                source.gather(first, last_stride(line) as usize, run);
            }
            Reader::Constant(value) => run.fill(T::of(value)),
        }
    }

    fn fold<T: Real>(&self, (len, stride): (usize, usize), index: usize, a: &mut [T], b: &mut [T]) {
        let Reader::Stored(source, line) = self.readers[0] else { return };
        let function = self.elementwise.function();
        let (first, apart) = (line.at(self.elementwise.sides(), index) as usize, last_stride(line) as usize);
        if apart < stride && a.len() > 1 {
            source.gather(first, apart, a);
            for at in 1..len {
                source.gather(first + at * stride, apart, &mut b[..a.len()]);
                combine(function, a, b);
            }
            return;
        }
        let (lanes, more) = b.split_at_mut(len.min(FOLD_LANES));
        for (result, first) in a.iter_mut().zip((0..).map(|at| first + at * apart)) {
            source.gather(first, stride, lanes);
            for at in (FOLD_LANES..len).step_by(FOLD_LANES) {
                let more = &mut more[..FOLD_LANES.min(len - at)];
                source.gather(first + at * stride, stride, more);
                combine(function, lanes, more);
            }
            *result = T::of(lanes[1..].iter().fold(lanes[0].into(), |all, &it| function.of(all, it.into())));
        }
    }

    /// An operand's values for `len` results from `index` on, if they lie in a row of F32 or are all the same.
    fn lying(&self, which: usize, index: usize, len: usize) -> Option<Run<'_>> {
        match self.readers[which] {
            Reader::Stored(Source(words, DType::F32), line) => {
                let values = &cast_slice(words)[line.at(self.elementwise.sides(), index) as usize..];
                match last_stride(line) {
                    0 => Some(Run::Same(values[0])),
                    stride => (stride == 1).then(|| Run::Each(&values[..len])),
                }
            }
            Reader::Stored(..) => None,
            Reader::Constant(value) => Some(Run::Same(value as f32)),
        }
    }

    /// The usual work, from where its operands lie to where its results go. `None` if this is other work.
    fn directly(&self, index: usize, output: &mut [f32]) -> Option<()> {
        let function = Some(self.elementwise.function()).filter(|&function| function != Function::Choose)?;
        let (a, b) = (self.lying(0, index, output.len())?, self.lying(1, index, output.len())?);
        match (function, a) {
            (Function::Copy, _) => pairwise(a, b, output, |a, _| a),
            (Function::Add, _) => pairwise(a, b, output, f32::add),
            (Function::Subtract, _) => pairwise(a, b, output, f32::sub),
            (Function::Multiply, _) => pairwise(a, b, output, f32::mul),
            (Function::Divide, _) => pairwise(a, b, output, f32::div),
            (Function::Maximum, _) => pairwise(a, b, output, |a, b| if (a > b) | a.is_nan() { a } else { b }),
            (Function::Minimum, _) => pairwise(a, b, output, |a, b| if (a < b) | a.is_nan() { a } else { b }),
            (Function::Exp, Run::Each(input)) => self.processor.kernels.exp(input, output),
            (Function::Activate(it), Run::Each(input)) => self.processor.kernels.activate(it, input, output),
            _ => return None,
        }
        Some(())
    }

    /// Computes the results from `index` on that `bytes` has room for.
    fn fill<T: Real>(&self, mut index: usize, mut bytes: &mut [u8]) {
        let (elementwise, size) = (self.elementwise, self.elementwise.dtype().bytes());
        let (width, mut a, mut b) =
            (elementwise.sides()[elementwise.sides().len() - 1], [T::zeroed(); RUN], [T::zeroed(); RUN]);
        while !bytes.is_empty() {
            let len = (width - index % width).min(bytes.len() / size);
            let is_plain =
                elementwise.dtype() == DType::F32 && size_of::<T>() == size && elementwise.fold().is_none();
            if is_plain && self.directly(index, cast_slice_mut(&mut bytes[..len * size])).is_some() {
                (index, bytes) = (index + len, &mut bytes[len * size..]);
                continue;
            }
            let mut run = &mut a[..RUN.min(len)];
            match (elementwise.function(), elementwise.fold()) {
                (_, Some(fold)) => self.fold(fold, index, run, &mut b),
                (Function::Choose, _) => {
                    let (test, step) =
                        (elementwise.test().at(elementwise.sides(), index), last_stride(elementwise.test()));
                    let alike =
                        (0..run.len() as i64).take_while(|at| (test + at * step < 0) == (test < 0)).count();
                    run = &mut run[..alike];
                    self.read(usize::from(test >= 0), index, run);
                }
                (Function::Activate(activation), _) if size_of::<T>() == size_of::<f32>() => {
                    let input = &mut b[..run.len()];
                    self.read(0, index, input);
                    self.processor.kernels.activate(activation, cast_slice_mut(input), cast_slice_mut(run));
                }
                (function, _) => {
                    self.read(0, index, run);
                    self.read(1, index, &mut b[..run.len()]);
                    combine(function, run, &b);
                }
            }
            store(elementwise.dtype(), run, bytes);
            (index, bytes) = (index + run.len(), &mut bytes[run.len() * size..]);
        }
    }
}

pub fn run(processor: &Processor, elementwise: &Elementwise, output: &mut [u64]) -> Result<()> {
    let mut stored = [None, None];
    for (place, operand) in stored.iter_mut().zip(elementwise.operands()) {
        if let Operand::Stored(buffer, ..) = operand {
            *place = Some(buffer.get::<Stored>()?);
        }
    }
    let memory = stored.each_ref().map(|stored| stored.as_deref().map(Stored::read));
    let readers = [0, 1].map(|which| match (&elementwise.operands()[which], &memory[which]) {
        (Operand::Stored(_, dtype, line), Some(words)) => Reader::Stored(Source(words, *dtype), line),
        (Operand::Constant(value), _) => Reader::Constant(*value),
        _ => Reader::Constant(f64::NAN),
    });
    let is_double = |reader: &Reader| matches!(reader, Reader::Stored(Source(_, DType::F64), _));
    // Long sums lose too much in single precision.
    let is_sum = elementwise.fold().is_some() && elementwise.function() == Function::Add;
    let doubles = elementwise.dtype() == DType::F64 || is_sum || readers.iter().any(is_double);
    let (inner_loop, output) =
        (ElementwiseLoop { processor, elementwise, readers }, Disjoint::new(cast_slice_mut::<_, u8>(output)));
    let (each, size) = (
        (TASK_VALUES / elementwise.fold().map_or(1, |(len, _)| len)).max(FOLD_LANES),
        elementwise.dtype().bytes(),
    );
    processor.pool().run(elementwise.count().div_ceil(each), &|task, _| {
        let first = task * each;
        // SAFETY: each task runs once, and takes its own range.
        let bytes = unsafe { output.part(first * size..elementwise.count().min(first + each) * size) };
        if doubles { inner_loop.fill::<f64>(first, bytes) } else { inner_loop.fill::<f32>(first, bytes) }
    })
}
