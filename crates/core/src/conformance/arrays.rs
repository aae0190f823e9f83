//! Cases for [`Arrays`], and for the passage of values between arrays and programs.

use super::random::Random;
use crate::array::{Array, Arrays, DType, Elementwise, Function, Operand, Product};
use crate::reference::Reference;
use crate::{Activation, Backend, Bindings, GraphBuilder, Limits, Output, Plan, Result, Sampling, Step};

/// Gives the results of some work on one back end.
pub(super) type Trial = Box<dyn Fn(&mut Bench) -> Result<()>>;

/// Collects what a back end computes from seeded arrays.
pub(super) struct Bench<'a> {
    backend: &'a dyn Backend,
    arrays: &'a dyn Arrays,
    dtype: DType,
    random: Random,
    results: Vec<Vec<f64>>,
}

impl Bench<'_> {
    fn holding(&self, values: &[f32], sides: &[usize]) -> Result<Array> {
        let mut bytes = vec![];
        values.iter().for_each(|&value| self.dtype.store(value.into(), &mut bytes));
        Array::new(self.arrays.upload(&bytes)?, self.dtype, sides)
    }

    fn array(&mut self, sides: &[usize], mean: f32) -> Result<Array> {
        let values = self.random.values(sides.iter().product(), mean, 1.0);
        self.holding(&values, sides)
    }

    fn keep(&mut self, buffer: &crate::Buffer, dtype: DType, count: usize) -> Result<()> {
        let mut bytes = vec![0; count * dtype.bytes()];
        self.arrays.download(buffer, &mut bytes)?;
        self.results.push((0..count).map(|index| dtype.load(&bytes, index)).collect());
        Ok(())
    }

    fn elementwise(&mut self, elementwise: Elementwise) -> Result<()> {
        let elementwise = elementwise.simplified();
        self.keep(&self.arrays.elementwise(&elementwise)?, elementwise.dtype(), elementwise.count())
    }

    fn product(&mut self, left: Array, right: Array) -> Result<()> {
        let product = Product::new(left, right)?;
        let (buffer, dtype) = self.arrays.product(&product)?;
        self.keep(&buffer, dtype, product.sides().iter().product())
    }
}

fn transposed(array: &Array) -> Result<Array> {
    let (mut axes, last) = (array.axes(), array.sides().len() - 1);
    axes.swap(last - 1, last);
    array.view(0, axes)
}

fn functions(bench: &mut Bench) -> Result<()> {
    use Function::*;
    let sides = [3, 37, 5];
    let signed = transposed(&bench.array(&[3, 6, 37], 0.0)?.narrowed(1, 1, 5)?)?;
    let positive = bench.array(&[37, 1], 3.5)?.broadcast(&sides)?;
    let activations = [Activation::Silu, Activation::GeluTanh, Activation::GeluErf, Activation::Tanh];
    let all = [Copy, Add, Subtract, Multiply, Divide, Maximum, Minimum, Exp];
    for function in all.into_iter().chain(activations.map(Activate)) {
        bench.elementwise(Elementwise::new(
            function,
            bench.dtype,
            &sides,
            [(&signed).into(), (&positive).into()],
        ))?;
    }
    for function in [Log, Sqrt, Divide] {
        bench.elementwise(Elementwise::new(
            function,
            bench.dtype,
            &sides,
            [(&positive).into(), Operand::Constant(-0.3)],
        ))?;
    }
    Ok(())
}

fn extremes(bench: &mut Bench) -> Result<()> {
    let values =
        [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e6, -65_519.0, 65_520.0, 1e-6, 0.0, 1.000_488_3];
    let array = bench.holding(&values, &[9])?;
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        for function in [Function::Copy, Function::Maximum, Function::Minimum] {
            bench.elementwise(Elementwise::new(
                function,
                dtype,
                &[9],
                [(&array).into(), Operand::Constant(-2.0)],
            ))?;
        }
    }
    bench.elementwise(Elementwise::folding(Function::Maximum, &array, 0)?)
}

fn rearranging(bench: &mut Bench) -> Result<()> {
    let (a, b) = (bench.array(&[2, 7, 33], 0.0)?, transposed(&bench.array(&[2, 33, 4], 0.0)?)?);
    bench.elementwise(Elementwise::joining(&a, &b, 1)?)?;
    bench.elementwise(Elementwise::masking(&a, 26, f64::NEG_INFINITY))?;
    for (function, axis) in [(Function::Add, 2), (Function::Add, 0), (Function::Minimum, 1)] {
        bench.elementwise(Elementwise::folding(function, &a, axis)?)?;
    }
    Ok(())
}

fn products(bench: &mut Bench) -> Result<()> {
    // The last two have the whole 16-byte pieces that tensor cores need.
    for [rows, inner, cols] in
        [[1, 1, 1], [1, 131, 70], [67, 19, 1], [65, 47, 130], [130, 328, 264], [64, 8, 72]]
    {
        let (left, right) = (bench.array(&[rows, inner], 0.0)?, bench.array(&[inner, cols], 0.0)?);
        let turned = transposed(&bench.array(&[cols, inner], 0.0)?)?;
        bench.product(left.clone(), right.clone())?;
        bench.product(left, turned)?;
        let left = transposed(&bench.array(&[inner, rows + 1], 0.0)?.narrowed(1, 1, rows)?)?;
        bench.product(left, right)?;
    }
    let left = bench.array(&[2, 1, 65, 24], 0.0)?.broadcast(&[2, 3, 65, 24])?;
    let right = bench.array(&[3, 24, 64], 0.0)?.broadcast(&[2, 3, 24, 64])?;
    bench.product(left, right)
}

fn passage(bench: &mut Bench) -> Result<()> {
    let mut graph = GraphBuilder::new();
    let input = graph.input(7)?;
    let doubled = graph.add(input, input)?;
    let output = graph.select(doubled)?;
    let limits = Limits::new(5, 1, 5, 5, vec![]);
    let plan = Plan::for_backend(&graph.finish(output)?, bench.backend, limits)?;
    bench.backend.check(plan.graph())?;
    let mut program = plan.compile(bench.backend, Bindings::default())?;
    let mut step = Step::default();
    for row in step.push_sequence::<&[u32]>(&[0; 3], 0, &[], None) {
        step.want(row, Sampling::GREEDY, &[], &[]);
    }
    let (from, to) = (bench.array(&[30], 0.0)?, bench.array(&[20], 0.0)?);
    program.set_input(from.buffer(), 3..24)?;
    program.run(&step)?;
    program.wait(&mut Output::default())?;
    program.copy_output(7..21, to.buffer(), 5)?;
    bench.keep(to.buffer(), DType::F32, 20)
}

/// Each case's name, the type of its arrays, and its work.
pub(super) fn cases() -> Vec<(String, DType, Trial)> {
    let mut cases = vec![("array passage".to_owned(), DType::F32, Box::new(passage) as Trial)];
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        cases.push((format!("array functions {dtype}"), dtype, Box::new(functions)));
        cases.push((format!("array extremes {dtype}"), dtype, Box::new(extremes)));
        cases.push((format!("array rearranging {dtype}"), dtype, Box::new(rearranging)));
        cases.push((format!("array products {dtype}"), dtype, Box::new(products)));
    }
    cases
}

/// How a back end's results differ from the reference's, if they do.
pub(super) fn difference(
    backend: &dyn Backend,
    arrays: &dyn Arrays,
    dtype: DType,
    trial: &Trial,
) -> Result<Option<String>> {
    let run = |backend, arrays| {
        let mut bench = Bench { backend, arrays, dtype, random: Random::default(), results: vec![] };
        trial(&mut bench).map(|()| bench.results)
    };
    // One step of the type's rounding, and F32's error in a sum of a few hundred terms.
    let share = if dtype == DType::BF16 {
        1.0 / 128.0
    } else if dtype == DType::F16 {
        1.0 / 1024.0
    } else {
        0.0
    };
    let agree = |got: f64, wanted: f64| match wanted.is_finite() {
        true => (got - wanted).abs() <= (share + 1e-5) * wanted.abs() + 5e-5,
        false => got == wanted || (got.is_nan() && wanted.is_nan()),
    };
    let (got, wanted) = (run(backend, arrays)?, run(&Reference, &Reference)?);
    Ok(got.iter().zip(&wanted).enumerate().find_map(|(result, (got, wanted))| {
        let at = got.iter().zip(wanted).position(|(&got, &wanted)| !agree(got, wanted))?;
        Some(format!("value {at} of result {result} is {}, not {}", got[at], wanted[at]))
    }))
}
