//! Launches for expressions and their sums, each of which becomes a shader's straight code.

use surefoot_core::{Columns, Expression, Function, Operand, Postfix, Term, Value};
use surefoot_gpu::activation_name;

use super::{Launch, Lowering, Span, table};
use crate::kernels::Defines;

/// The most columns that a thread evaluates at a time.
const SHARE: usize = 4;

/// A run that more threads would share has a workgroup to itself.
const MOST_LANES: usize = 32;
const LEAST_THREADS: usize = 64;

impl Lowering<'_> {
    pub(super) fn expression_map(&mut self, expression: &Expression, output: Value, span: Span) {
        let cols = self.width(output);
        let threads = self.threads_for(cols);
        let share = cols.div_ceil(threads).min(SHARE);
        let mut launch = self.launch("expression_map", threads, span);
        self.evaluates(launch.spread(cols, share * threads).set("SHARE", share), expression, output, span);
        self.push(launch);
    }

    pub(super) fn expression_sum(&mut self, terms: &Expression, run: usize, output: Value, span: Span) {
        let threads = self.threads_for(run);
        let lanes = Some(run.div_ceil(SHARE).next_power_of_two()).filter(|&lanes| lanes <= MOST_LANES);
        let mut launch = self.launch("expression_sum", threads, span);
        if lanes.is_none() {
            launch.reductions(&["sum_all"]);
        }
        let lanes = lanes.unwrap_or(threads);
        launch.spread(self.width(output), threads / lanes).set("LANES", lanes).set("RUN", run);
        self.evaluates(launch.set("SHARE", run.div_ceil(lanes).min(SHARE)), terms, output, span);
        self.push(launch);
    }

    fn threads_for(&self, cols: usize) -> usize {
        cols.div_ceil(SHARE).next_power_of_two().clamp(LEAST_THREADS, self.target.tuning.threads)
    }

    /// What `expression.wgsl` needs.
    fn evaluates(&mut self, launch: &mut Launch, expression: &Expression, output: Value, span: Span) {
        let Postfix { operands, terms, .. } = expression.postfix();
        let mut pitches = vec![];
        for (o, &operand) in operands.iter().enumerate() {
            let (buffer, pitch) = match operand {
                Operand::Value(value) => (self.value(value, span), self.width(value)),
                Operand::Table(id) => (table(id), 0),
            };
            launch.bind(format!("operand{o}u"), buffer);
            pitches.push(pitch);
        }
        // The stack has the numbers of the terms whose results are still to be used.
        let (mut list, mut stack) = (vec![], vec![]);
        for (at, &term) in terms.iter().enumerate() {
            let (mut defines, arguments) = definitions(term, &pitches);
            for name in &["LAST", "LEFT"][..arguments] {
                defines.set(name, stack.pop().unwrap_or(0));
            }
            list.push(defines);
            stack.push(at);
        }
        let word = |term: &Term| match *term {
            Term::Read(_, Some(columns)) => columns.first as u32,
            Term::Constant(constant) => constant.to_bits(),
            _ => 0,
        };
        launch
            .bind("constants", self.constants(terms.iter().map(word).collect()))
            .bind("output", self.value(output, span))
            .set("COLS", self.width(output))
            .set("OPERANDS", operands.len())
            .set("RESULT", terms.len() - 1)
            .set("TERMS", list);
    }
}

/// What a term is in the shader, and how many arguments it takes. `pitches` has the distance between an operand's rows.
fn definitions(term: Term, pitches: &[usize]) -> (Defines, usize) {
    let defines = Defines::default();
    match term {
        Term::Read(operand, columns) => {
            let mut defines = defines.with("OPERAND", operand).with("PITCH", pitches[operand]);
            if let Some(Columns { repeat, period, .. }) = columns {
                defines.set("REPEAT", repeat).set("PERIOD", period);
            }
            (defines, 0)
        }
        Term::Constant(_) => (defines.with("CONSTANT", true), 0),
        Term::Position => (defines.with("POSITION", true), 0),
        Term::Add => (defines.with("OPERATOR", "+"), 2),
        Term::Multiply => (defines.with("OPERATOR", "*"), 2),
        Term::Min => (defines.with("EXTREME", "min"), 2),
        Term::Max => (defines.with("EXTREME", "max"), 2),
        Term::Activation(activation) => {
            (defines.with("ACTIVATION", true).with(activation_name(activation), true), 1)
        }
        Term::Function(Function::Sigmoid) => (defines.with("FUNCTION", "sigmoid"), 1),
        Term::Function(Function::Exp) => (defines.with("FUNCTION", "exp"), 1),
        Term::Function(Function::Log) => (defines.with("FUNCTION", "log"), 1),
        Term::Function(Function::InverseRoot) => (defines.with("FUNCTION", "inverseSqrt"), 1),
        Term::Function(Function::Reciprocal) => (defines.with("RECIPROCAL", true), 1),
        Term::Function(Function::SignedRoot) => (defines, 1),
    }
}
