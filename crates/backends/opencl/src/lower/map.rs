//! Maps and sums, each of which is a program of its own that is written from its expression.
//!
//! Sizes and constants are arguments, so expressions of one form share a program.

use surefoot_core::{Columns, Expression, Function, Operand, Postfix, Shape, Term, Value};
use surefoot_gpu::activation_code;

use super::{Argument, Grid, Lowering, Resource, arguments, height};
use crate::kernels::Source;
use crate::target::THREADS;

/// The fewest columns of a run that are worth a thread.
const THREAD_COLUMNS: usize = 4;

/// The kernel's `OPERANDS`, and what is passed for them.
#[derive(Default)]
struct Operands {
    declarations: Vec<String>,
    arguments: Vec<Argument>,
}

impl Operands {
    /// Adds one of this type, and gives its name.
    fn pass(&mut self, of_type: &str, argument: impl Into<Argument>) -> String {
        let name = format!("x{}", self.arguments.len());
        self.declarations.push(format!("{of_type} {name}"));
        self.arguments.push(argument.into());
        name
    }

    /// The column that is read in a row of `width`, with no division that it does not need.
    fn column(&mut self, Columns { first, repeat, period }: Columns, width: usize) -> String {
        let mut text = format!("{} + column", self.pass("uint", first));
        if repeat > 1 {
            text += &format!(" / {}", self.pass("uint", repeat));
        }
        if width.div_ceil(repeat) > period {
            text += &format!(" % {}", self.pass("uint", period));
        }
        text
    }
}

fn function_name(function: Function) -> &'static str {
    match function {
        Function::Sigmoid => "sigmoid",
        Function::Exp => "exp",
        Function::Log => "log",
        Function::Reciprocal => "reciprocal",
        Function::InverseRoot => "rsqrt",
        Function::SignedRoot => "signed_root",
    }
}

impl Lowering<'_> {
    /// The definitions that `map.cl` needs for so many `columns` of `expression`, and the arguments up to the output.
    fn write_out(&self, expression: &Expression, columns: usize) -> (String, Vec<Argument>) {
        let (Postfix { operands, terms, .. }, mut passed) = (expression.postfix(), Operands::default());
        let row_of = |operand| match operand {
            Operand::Value(value) => {
                let values = passed.pass("global const float* restrict", self.slot(value));
                format!("({values} + row * {})", passed.pass("uint", self.graph.shape(value).width))
            }
            Operand::Table(table) => passed.pass("global const float* restrict", Some(table)),
        };
        let (rows, mut stack): (Vec<_>, Vec<String>) = (operands.into_iter().map(row_of).collect(), vec![]);
        for term in terms {
            let mut take = |count: usize, between: &str| stack.split_off(stack.len() - count).join(between);
            let text = match term {
                Term::Read(operand, None) => format!("{}[column]", rows[operand]),
                Term::Read(operand, Some(read)) => {
                    format!("{}[{}]", rows[operand], passed.column(read, columns))
                }
                Term::Constant(constant) => passed.pass("float", constant),
                Term::Position => "(float)batch_token(batch, row).y".to_owned(),
                Term::Add => format!("({})", take(2, " + ")),
                Term::Multiply => format!("({})", take(2, " * ")),
                Term::Min => format!("smaller({})", take(2, ", ")),
                Term::Max => format!("larger({})", take(2, ", ")),
                Term::Activation(it) => format!("activate({}, {})", activation_code(Some(it)), take(1, "")),
                Term::Function(it) => format!("{}({})", function_name(it), take(1, "")),
            };
            stack.push(text);
        }
        let text = format!(
            "#define OPERANDS {}\n#define EXPRESSION {}\n",
            passed.declarations.join(", "),
            stack.concat()
        );
        (text, [arguments![Resource::Step], passed.arguments].concat())
    }

    pub(super) fn map(&mut self, expression: &Expression, output: Value) {
        let width = self.graph.shape(output).width;
        let (definitions, mut arguments) = self.write_out(expression, width);
        arguments.extend(arguments![self.slot(output), width]);
        self.for_each_value(Source::Map { definitions, sums: false }, "map", arguments, output);
    }

    pub(super) fn sum(&mut self, terms: &Expression, run: usize, output: Value) {
        let Shape { rows, width } = self.graph.shape(output);
        let (definitions, mut arguments) = self.write_out(terms, width * run);
        let team = (run / THREAD_COLUMNS).next_power_of_two().min(THREADS);
        arguments.extend(arguments![self.slot(output), width, run, team]);
        self.launch(Source::Map { definitions, sums: true }, "sum", arguments, move |counts| {
            let sums = height(rows, counts) * width;
            Grid::threads(sums * team).with_count(sums)
        });
    }
}
