//! Cases for expressions that read other columns and tables, and for their sums.

use super::Suite;
use super::case::{Case, Draft, EXACT, Turn, tolerance};
use crate::{Activation, Columns, Expression, Format, Function, Result, StreamReader, Streams};

const TURNS: &[&[Turn]] = &[&[(0, 70), (1, 3)], &[(0, 1)], &[(1, 1), (0, 1), (2, 1)], &[(1, 9)]];

/// Three reads: one of given streams, one after an update, and a last one without shares.
fn read_streams(format: Format, streams: Streams, rank: usize) -> Result<Case> {
    let (mut draft, all) = (Draft::default(), streams.count * streams.width);
    let mut x = draft.input(all, 1e3)?;
    let read = |draft: &mut Draft, x| {
        // Large gains carry the gates and the shares well away from a half, and an update into the streams' range.
        let (gain, down) = (draft.vector(all, 3.0)?, draft.matrix(format, rank, all)?);
        let reader = StreamReader { gain, epsilon: 1e5, down, up: draft.matrix(format, all, rank)? };
        streams.read(&mut draft.graph, x, reader)
    };
    for _ in 0..2 {
        let [input, normed] = read(&mut draft, x)?;
        let shares = draft.linear(normed, Format::F16, streams.count, false)?;
        let update = draft.graph.map(Expression::from(input) * 1e3)?;
        x = draft.graph.map(streams.updated(x, update, shares))?;
    }
    let [output, _] = read(&mut draft, x)?;
    draft.with_turns(output, tolerance(format), &TURNS[1..])
}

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
    for (format, count, width, rank) in [
        (Format::F16, 4, 256, 40),
        (Format::BF16, 3, 768, 320),
        (Format::Q4_K, 4, 2304, 256),
        (Format::Q8_0, 2, 512, 320),
        (Format::IQ2_XS, 5, 256, 512),
        (Format::MXFP4, 4, 96, 32),
    ] {
        suite.add(format!("read of {count} streams of {width} in {format}"), move || {
            read_streams(format, Streams { count, width }, rank)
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
