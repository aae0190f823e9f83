//! Cases for expressions that read other columns and tables, and for their sums.

use super::Suite;
use super::case::{Draft, EXACT, Turn};
use crate::{Activation, Columns, Expression, Function};

const TURNS: &[&[Turn]] = &[&[(0, 70), (1, 3)], &[(0, 1)], &[(1, 1), (0, 1), (2, 1)], &[(1, 9)]];

pub(super) fn add(suite: &mut Suite) {
    for width in [37, 640] {
        suite.add(format!("map of four streams of {width}"), move || {
            let mut draft = Draft::default();
            let (streams, gates, scores) =
                (draft.input(4 * width, 1.0)?, draft.input(4 * width, 2.0)?, draft.input(5, 2.0)?);
            let gain = Expression::Table(draft.vector(4 * width, 1.0)?, Columns::tiled(0, 4 * width));
            let gated = |stream: usize| {
                let [x, gate] =
                    [streams, gates].map(|it| Expression::Columns(it, Columns::tiled(stream * width, width)));
                x * gate.apply(Function::Sigmoid)
            };
            let mixed = draft.graph.map_to(width, (1..4).fold(gated(0), |sum, it| sum + gated(it)) * 0.25)?;
            let score = Expression::Columns(scores, Columns { first: 1, repeat: width, period: 4 });
            let update =
                Expression::Columns(mixed, Columns::tiled(0, width)) * score.through(Activation::Silu);
            let output = draft.graph.map(Expression::from(streams) * gain + update)?;
            draft.with_turns(output, EXACT, TURNS)
        });
    }
    for function in [
        Function::Sigmoid,
        Function::Exp,
        Function::Log,
        Function::Reciprocal,
        Function::InverseRoot,
        Function::SignedRoot,
    ] {
        suite.add(format!("map through {function:?}"), move || {
            let mut draft = Draft::default();
            let x =
                Expression::from(draft.input(259, if function == Function::Sigmoid { 100.0 } else { 2.0 })?);
            let takes_any = matches!(function, Function::Sigmoid | Function::Exp | Function::SignedRoot);
            let output = draft.graph.map(if takes_any { x } else { x.max(0.01) }.apply(function))?;
            draft.with_turns(output, EXACT, TURNS)
        });
    }
    suite.add("map by position, and of the wanted rows", || {
        let mut draft = Draft::default();
        let (x, factor) = (draft.input(66, 1.0)?, draft.vector(1, 1.0)?);
        let growth = (Expression::Position * 0.25).max(1.0).apply(Function::Log) + 1.0;
        let grown = draft.graph.map(Expression::from(x) * growth)?;
        let wanted = draft.graph.select(grown)?;
        let factor = Expression::Table(factor, Columns::tiled(0, 1));
        let output = draft
            .graph
            .map_to(21, (Expression::Columns(wanted, Columns::tiled(43, 21)) * factor).min(1.5))?;
        draft.with_wanted(output, EXACT, TURNS, |row| row % 7 == 2)
    });
    for width in [12, 640] {
        suite.add(format!("map of many columns of {width}, with the deepest stack"), move || {
            let mut draft = Draft::default();
            let x = draft.input(10 * width, 1.0)?;
            let part = |at: usize| Expression::Columns(x, Columns::tiled(at * width, width));
            let deep = (0..5).fold(part(9), |inner, at| {
                let outer = part(at).through(Activation::Tanh) * 0.5;
                if at % 2 == 0 { outer + inner } else { outer * inner }
            });
            let deep = draft.graph.map_to(width, deep)?;
            let long =
                (0..10).fold(Expression::from(deep), |sum, at| (sum + 0.1).max(part(at)) + part(9 - at));
            let output = draft.graph.map(long.through(Activation::GeluTanh))?;
            draft.with_turns(output, EXACT, TURNS)
        });
        suite.add(format!("sum of streams of {width} between their updates"), move || {
            let mut draft = Draft::default();
            let (each, whole) = (Columns::stretched(4, width), Columns::tiled(0, 4 * width));
            let mut streams = draft.input(4 * width, 1.0)?;
            let mut update = draft.input(width, 1.0)?;
            for _ in 0..3 {
                let share = Expression::Columns(draft.input(4, 1.0)?, each).apply(Function::Sigmoid) * 2.0;
                let added = share * Expression::Columns(update, Columns::tiled(0, width));
                streams = draft.graph.map(Expression::from(streams) + added)?;
                let squares = draft.graph.sum(4, width, Expression::from(streams) * streams)?;
                let factor = (Expression::Columns(squares, each) * 0.01 + 0.5).apply(Function::InverseRoot);
                let gain = Expression::Table(draft.vector(4 * width, 1.0)?, whole);
                let normed = draft.graph.map(Expression::from(streams) * factor * gain)?;
                let part = |at: usize| Expression::Columns(normed, Columns::tiled(at * width, width));
                update = draft.graph.map_to(width, part(0) + part(1) * part(2) - part(3))?;
            }
            draft.with_turns(update, EXACT, TURNS)
        });
    }
    for (width, run) in [(1, 2304), (4, 1027), (24, 128), (7, 16), (5, 3)] {
        suite.add(format!("sum of {width} runs of {run}"), move || {
            let mut draft = Draft::default();
            let (x, gain) = (draft.input(width * run, 3.0)?, draft.vector(run, 1.0)?);
            let gained = Expression::from(x) * Expression::Table(gain, Columns::tiled(0, run));
            let squares = draft.graph.sum(width, run, gained.clone() * gained.clone())?;
            let scale =
                Expression::Columns(squares, Columns::stretched(width, run)).apply(Function::InverseRoot);
            let output = draft.graph.map(gained * scale)?;
            draft.with_turns(output, EXACT, TURNS)
        });
    }
}
