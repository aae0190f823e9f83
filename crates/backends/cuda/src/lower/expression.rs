//! Launches of `kernels/expression.cu`, and the programs that it interprets.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use surefoot_core::{Columns, Expression, Function, Op, Operand, Postfix, Term, Value};
use surefoot_gpu::activation_code;

use super::Lowering;
use crate::kernels::threads_for;
use crate::memory::Address;

/// It takes an operator to join two reads.
const MOST_READS: usize = Postfix::MOST_TERMS / 2;
const _: () = assert!(MOST_READS == 32 && Postfix::MOST_DEPTH == 6, "the kernel has these limits too");

/// The stack of a thread that takes four columns.
const DEPTH_OF_FOURS: i32 = 3;

const MAP_THREADS: usize = 256;
const SUM_THREADS: usize = 512;
const NORM_THREADS: usize = 768;

/// Blocks for each multiprocessor. Past that, each takes several rows.
const MOST_BLOCKS: usize = 12;

/// The sources that are no reads.
const CONSTANT: u8 = MOST_READS as u8;
const POSITION: u8 = CONSTANT + 1;
const TOP: u8 = CONSTANT + 2;
const POP: u8 = CONSTANT + 3;
const MAPPED: u8 = CONSTANT + 4;
const SUMMED: u8 = CONSTANT + 5;

/// The ways to join a value to the stack.
const PUSH: u8 = 0;
const REPLACE: u8 = 1;
const ADD: u8 = 2;
const MULTIPLY: u8 = 3;
const MIN: u8 = 4;
const MAX: u8 = 5;

#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Read {
    values: Address,
    stride: u32,
    repeat: u32,
    period: u32,
    padding: u32,
}

impl Read {
    /// Whether four neighbouring columns take one value, or four that are aligned.
    fn goes_in_fours(&self) -> bool {
        let is_aligned =
            self.values.is_multiple_of(16) && self.stride.is_multiple_of(4) && self.period.is_multiple_of(4);
        self.repeat.is_multiple_of(4) || self.repeat == 1 && is_aligned
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Instruction {
    source: u8,
    function: u8,
    join: u8,
    is_shared: u8,
    factor: f32,
    offset: f32,
}

impl Instruction {
    fn new(source: u8, join: u8) -> Self {
        // Adding -0 changes nothing, not even the sign of a zero.
        Self { source, function: 0, join, is_shared: 0, factor: 1.0, offset: -0.0 }
    }

    /// Whether the top of the stack is then its source times its factor plus its offset.
    fn is_open(&self) -> bool {
        self.function == 0 && matches!(self.join, PUSH | REPLACE)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Program {
    step: Address,
    output: Address,
    mapped: Address,
    rows: u32,
    width: u32,
    run: u32,
    run_warps: u32,
    read_count: u32,
    ends: [u32; 3],
    reads: [Read; MOST_READS],
    instructions: [Instruction; Postfix::MOST_TERMS],
}

/// Folds terms into as few instructions as it can, since each costs a token a few branches.
#[derive(Default)]
struct Assembler {
    reads: Vec<Read>,
    instructions: Vec<Instruction>,
    /// The instruction after each expression.
    ends: Vec<u32>,
}

impl Assembler {
    /// Whether a thread can take four columns.
    fn goes_in_fours(&self) -> bool {
        let mut depth = 0;
        let is_shallow = self.instructions.iter().zip(0..).all(|(instruction, at)| {
            depth = if self.ends.contains(&at) { 0 } else { depth };
            depth += i32::from(instruction.join == PUSH) - i32::from(instruction.source == POP);
            depth <= DEPTH_OF_FOURS
        });
        is_shallow && self.reads.iter().all(Read::goes_in_fours)
    }

    fn push(&mut self, source: u8, is_shared: bool, factor: f32) {
        self.instructions.push(Instruction {
            is_shared: is_shared.into(),
            factor,
            ..Instruction::new(source, PUSH)
        });
    }

    fn read(&mut self, read: Read) {
        let number = self.reads.iter().position(|&known| known == read).unwrap_or_else(|| {
            self.reads.push(read);
            self.reads.len() - 1
        });
        self.push(number as u8, read.repeat > 1, 1.0);
    }

    fn apply(&mut self, function: u8) {
        match self.instructions.last_mut() {
            Some(last) if last.is_open() => last.function = function,
            _ => self.instructions.push(Instruction { function, ..Instruction::new(TOP, REPLACE) }),
        }
    }

    fn join(&mut self, join: u8) {
        if let [.., left, right] = &mut self.instructions[..]
            && (right.source, right.offset) == (CONSTANT, 0.0)
            && right.is_open()
            && left.is_open()
            && left.offset == 0.0
            && (join == ADD || join == MULTIPLY && left.factor == 1.0)
        {
            *if join == ADD { &mut left.offset } else { &mut left.factor } = right.factor;
            self.instructions.pop();
            return;
        }
        // Every join is commutative.
        match self.instructions.last_mut() {
            Some(last) if last.join == PUSH => last.join = join,
            Some(last) if last.join == REPLACE => (last.source, last.join) = (POP, join),
            _ => self.instructions.push(Instruction::new(POP, join)),
        }
    }
}

/// Its number in the kernel, where the activations come first.
fn function_code(function: Function) -> u8 {
    match function {
        Function::Sigmoid => 5,
        Function::Exp => 6,
        Function::Log => 7,
        Function::Reciprocal => 8,
        Function::InverseRoot => 9,
        Function::SignedRoot => 10,
    }
}

impl Lowering<'_> {
    fn read(&self, operand: Operand, columns: Option<Columns>) -> Read {
        let (values, stride) = match operand {
            Operand::Value(value) => (self.bound.value(value), self.size(value).1),
            Operand::Table(table) => (self.bound.table(table), 0),
        };
        let Columns { first, repeat, period } = columns.unwrap_or(Columns::tiled(0, stride));
        // A lone value is shared by any four columns.
        let repeat = if period == 1 { 4 } else { repeat };
        let [stride, repeat, period] = [stride, repeat, period].map(|it| it as u32);
        Read { values: values + 4 * first as u64, stride, repeat, period, padding: 0 }
    }

    /// Adds `expression`, which has the values of `held` from those sources and not from memory.
    fn assemble(&self, code: &mut Assembler, expression: &Expression, held: &[(Value, u8)]) {
        let Postfix { operands, terms, .. } = expression.postfix();
        for term in terms {
            match term {
                Term::Read(operand, columns) => {
                    match held.iter().find(|it| operands[operand] == Operand::Value(it.0)) {
                        Some(&(_, source)) => code.push(source, false, 1.0),
                        None => code.read(self.read(operands[operand], columns)),
                    }
                }
                Term::Constant(constant) => code.push(CONSTANT, true, constant),
                Term::Position => code.push(POSITION, true, 1.0),
                Term::Add => code.join(ADD),
                Term::Multiply => code.join(MULTIPLY),
                Term::Min => code.join(MIN),
                Term::Max => code.join(MAX),
                Term::Activation(activation) => code.apply(activation_code(Some(activation)) as u8),
                Term::Function(function) => code.apply(function_code(function)),
            }
        }
        code.ends.push(code.instructions.len() as u32);
    }

    /// The program of one expression, and whether a thread can take four columns.
    fn program_of(&self, expression: &Expression, output: Value) -> (Program, bool) {
        let mut code = Assembler::default();
        self.assemble(&mut code, expression, &[]);
        (self.program(&code, output), code.goes_in_fours())
    }

    fn program(&self, code: &Assembler, output: Value) -> Program {
        let (rows, width) = self.size(output);
        let mut program = Program {
            step: self.bound.workspace.step,
            output: self.bound.value(output),
            rows: rows as u32,
            width: width as u32,
            read_count: code.reads.len() as u32,
            ..Program::zeroed()
        };
        program.reads[..code.reads.len()].copy_from_slice(&code.reads);
        program.instructions[..code.instructions.len()].copy_from_slice(&code.instructions);
        program.ends[..code.ends.len()].copy_from_slice(&code.ends);
        program
    }

    fn interpret(&mut self, name: &'static str, blocks: usize, threads: usize, program: &Program) {
        let rows =
            (MOST_BLOCKS * self.bound.target.multiprocessors).div_ceil(blocks).min(program.rows as usize);
        self.launch(name, [blocks, rows, 1], threads, program);
    }

    pub(super) fn map_columns(&mut self, expression: &Expression, output: Value) {
        let ((program, in_fours), (rows, width)) = (self.program_of(expression, output), self.size(output));
        // While the card has a thread to spare for each value, that ends soonest.
        let is_large = rows * width > 2 * MAP_THREADS * self.bound.target.multiprocessors;
        let (name, each) = if in_fours && width.is_multiple_of(4) && is_large {
            ("map_columns_4", 4)
        } else {
            ("map_columns_1", 1)
        };
        let threads = threads_for(width / each).min(MAP_THREADS);
        self.interpret(name, width.div_ceil(each * threads), threads, &program);
    }

    pub(super) fn sum_columns(&mut self, terms: &Expression, run: usize, output: Value) {
        let ((program, in_fours), width) = (self.program_of(terms, output), self.size(output).1);
        let (name, each) =
            if in_fours && run.is_multiple_of(4) { ("sum_columns_4", 4) } else { ("sum_columns_1", 1) };
        let team = threads_for(run / each).min(SUM_THREADS);
        let threads = if team == 32 { threads_for(32 * width).min(MAP_THREADS) } else { team };
        let program = Program { run: run as u32, run_warps: team as u32 / 32, ..program };
        self.interpret(name, width.div_ceil(threads / team), threads, &program);
    }

    /// Runs the first of `nodes` in one launch, if they are a sum and the one map that reads it, or a map and then those.
    /// Returns the node after them.
    pub(super) fn norm_columns(&mut self, nodes: Range<usize>) -> Option<usize> {
        let (plan, all) = (&self.bound.plan, &self.graph.nodes()[nodes.clone()]);
        let first =
            if let Op::Map(first) = &all.first()?.op { Some((first, all[0].outputs[0])) } else { None };
        let [sum, map, ..] = &all[usize::from(first.is_some())..] else { return None };
        let (&Op::Sum { ref terms, run }, Op::Map(last)) = (&sum.op, &map.op) else { return None };
        let (sums, output, end) =
            (sum.outputs[0], map.outputs[0], nodes.start + 2 + usize::from(first.is_some()));
        let (runs, shape, mapped) = (self.size(sums).1, self.graph.shape(output), first.map(|it| it.1));
        let is_own = |(value, columns): (Value, Option<Columns>)| {
            if value == sums {
                return columns == Some(Columns::stretched(runs, run));
            }
            // Other threads may have written over what lies in the output's slot, and have yet to write the first map.
            columns.is_none() || Some(value) != mapped && plan.slot(value) != plan.slot(output)
        };
        let fits = run.is_multiple_of(4)
            && run <= 4 * NORM_THREADS
            && (shape.rows, shape.width) == (self.graph.shape(sums).rows, runs * run)
            && mapped.is_none_or(|it| self.graph.shape(it) == shape)
            && self.bound.folding.is_only_for(sums, end - 1..end)
            && first.iter().map(|it| it.0).chain([terms, last]).flat_map(values_read).all(is_own);
        fits.then_some(())?;

        let (mut code, mut held) = (Assembler::default(), vec![]);
        match first {
            Some((first, _)) => self.assemble(&mut code, first, &held),
            None => code.ends.push(0),
        }
        held.extend(mapped.map(|it| (it, MAPPED)).into_iter().chain([(sums, SUMMED)]));
        [terms, last].into_iter().for_each(|expression| self.assemble(&mut code, expression, &held));
        let fits = code.reads.len() <= MOST_READS && code.instructions.len() <= Postfix::MOST_TERMS;
        (fits && code.goes_in_fours()).then_some(())?;
        let mapped = mapped.map_or(0, |it| self.bound.value(it));
        let program = Program { mapped, run: run as u32, ..self.program(&code, output) };
        self.interpret("norm_columns", runs, threads_for(run / 4), &program);
        Some(end)
    }
}

/// Each read of a value, with its columns.
fn values_read(expression: &Expression) -> impl Iterator<Item = (Value, Option<Columns>)> {
    let Postfix { operands, terms, .. } = expression.postfix();
    terms.into_iter().filter_map(move |term| {
        let Term::Read(operand, columns) = term else { return None };
        if let Operand::Value(value) = operands[operand] { Some((value, columns)) } else { None }
    })
}
