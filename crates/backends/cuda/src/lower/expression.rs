//! Launches of `kernels/expression.cu`, and the programs that it interprets.

use bytemuck::{Pod, Zeroable};
use surefoot_core::{Columns, Expression, Function, Operand, Postfix, Term, Value};
use surefoot_gpu::activation_code;

use super::Lowering;
use crate::kernels::threads_for;
use crate::memory::Address;

/// It takes an operator to join two reads.
const MOST_READS: usize = Postfix::MOST_TERMS / 2;
const _: () = assert!(MOST_READS == 32 && Postfix::MOST_DEPTH == 6, "the kernel has these limits too");

const MAP_THREADS: usize = 256;
const SUM_THREADS: usize = 512;

/// Blocks for each multiprocessor. Past that, each takes several rows.
const MOST_BLOCKS: usize = 12;

/// The sources that are no reads.
const CONSTANT: u8 = MOST_READS as u8;
const POSITION: u8 = CONSTANT + 1;
const TOP: u8 = CONSTANT + 2;
const POP: u8 = CONSTANT + 3;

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
    rows: u32,
    width: u32,
    run: u32,
    run_warps: u32,
    read_count: u32,
    length: u32,
    reads: [Read; MOST_READS],
    instructions: [Instruction; Postfix::MOST_TERMS],
}

/// Folds terms into as few instructions as it can, since each costs a token a few branches.
#[derive(Default)]
struct Assembler {
    reads: Vec<Read>,
    instructions: Vec<Instruction>,
}

impl Assembler {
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

    /// The program, and whether its reads let a thread take four columns.
    fn program(&self, expression: &Expression, output: Value) -> (Program, bool) {
        let (Postfix { operands, terms, .. }, mut code) = (expression.postfix(), Assembler::default());
        for term in terms {
            match term {
                Term::Read(operand, columns) => code.read(self.read(operands[operand], columns)),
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
        let (rows, width) = self.size(output);
        let mut program = Program {
            step: self.bound.workspace.step,
            output: self.bound.value(output),
            rows: rows as u32,
            width: width as u32,
            read_count: code.reads.len() as u32,
            length: code.instructions.len() as u32,
            ..Program::zeroed()
        };
        program.reads[..code.reads.len()].copy_from_slice(&code.reads);
        program.instructions[..code.instructions.len()].copy_from_slice(&code.instructions);
        (program, code.reads.iter().all(Read::goes_in_fours))
    }

    fn interpret(&mut self, name: &'static str, blocks: usize, threads: usize, program: &Program) {
        let rows =
            (MOST_BLOCKS * self.bound.target.multiprocessors).div_ceil(blocks).min(program.rows as usize);
        self.launch(name, [blocks, rows, 1], threads, program);
    }

    pub(super) fn map_columns(&mut self, expression: &Expression, output: Value) {
        let ((program, in_fours), (rows, width)) = (self.program(expression, output), self.size(output));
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
        let ((program, in_fours), width) = (self.program(terms, output), self.size(output).1);
        let (name, each) =
            if in_fours && run.is_multiple_of(4) { ("sum_columns_4", 4) } else { ("sum_columns_1", 1) };
        let team = threads_for(run / each).min(SUM_THREADS);
        let threads = if team == 32 { threads_for(32 * width).min(MAP_THREADS) } else { team };
        let program = Program { run: run as u32, run_warps: team as u32 / 32, ..program };
        self.interpret(name, width.div_ceil(threads / team), threads, &program);
    }
}
