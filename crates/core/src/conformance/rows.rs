//! Cases for the ops that work row by row.

use super::Suite;
use super::attention::MIXED;
use super::case::{Draft, EXACT};
use crate::{Activation, Columns, Expression, Format, Index, NormKind, Pairing};

const COUNTS: [usize; 3] = [1, 7, 70];

pub(super) fn add(suite: &mut Suite) {
    for format in Format::ALL {
        suite.add(format!("embed {format}"), move || {
            let mut draft = Draft::default();
            let weight =
                draft.matrix(format, 301, if format.is_float() { 77 } else { 3 * format.block_len() })?;
            let output = draft.graph.embed(weight, Index::Token, 2.5)?;
            draft.with_counts(output, EXACT, &COUNTS)
        });
    }
    suite.add("embed positions, add and multiply", || {
        let mut draft = Draft::default();
        let (tokens, table) = (draft.input(45, 1.0)?, draft.matrix(Format::F16, 40, 45)?);
        let positions = draft.graph.embed(table, Index::Position, 1.0)?;
        let sum = draft.graph.add(tokens, positions)?;
        let output = draft.graph.multiply(sum, tokens)?;
        draft.with_turns(output, EXACT, &[&[(0, 30), (1, 5)][..], &[(1, 1), (0, 10)], &[(1, 1)]])
    });
    for kind in [NormKind::Rms, NormKind::Layer] {
        for (width, len, spread) in [(33, 33, 0.1), (576, 576, 1.0), (5003, 5003, 1e6), (480, 96, 1.0)] {
            suite.add(format!("norm {kind:?} of {len} in {width}"), move || {
                let mut draft = Draft::default();
                let input = draft.input(width, spread)?;
                let output = draft.norm(input, kind, len)?;
                draft.with_counts(output, EXACT, &COUNTS)
            });
        }
    }
    for (width, len) in [(2816, 2816), (7168, 7168), (7172, 7172), (96, 12)] {
        suite.add(format!("norms of {len} in {width} between sums"), move || {
            let mut draft = Draft::default();
            let (mut x, a, b) =
                (draft.input(width, 1.0)?, draft.input(width, 1e6)?, draft.input(width, 0.1)?);
            let norm = |draft: &mut Draft, x| draft.norm(x, NormKind::Rms, len);
            // A block's norm and the residual, and the next block's norm.
            let update = norm(&mut draft, a)?;
            x = draft.graph.add(x, update)?;
            let (input, other) = (norm(&mut draft, x)?, draft.graph.activation(x, Activation::Tanh));
            // Two blocks side by side, and a factor.
            let (first, second) = (norm(&mut draft, other)?, norm(&mut draft, b)?);
            let both = draft.graph.add(first, second)?;
            let (update, factor) = (norm(&mut draft, both)?, draft.vector(1, 2.0)?);
            x = draft
                .graph
                .map((Expression::from(x) + update) * Expression::Table(factor, Columns::tiled(0, 1)))?;
            // A norm that is needed again after its sum.
            let product = draft.graph.multiply(x, input)?;
            let again = norm(&mut draft, product)?;
            x = draft.graph.add(again, x)?;
            let output = draft.graph.multiply(x, again)?;
            draft.with_counts(output, EXACT, &COUNTS[..2])
        });
    }
    for activation in [Activation::Silu, Activation::GeluTanh, Activation::GeluErf, Activation::Tanh] {
        for spread in [2.0, 50.0, 1e6] {
            suite.add(format!("activation {activation:?} at {spread}"), move || {
                let mut draft = Draft::default();
                let input = draft.input(259, spread)?;
                let output = draft.graph.activation(input, activation);
                draft.with_counts(output, EXACT, &COUNTS)
            });
        }
    }
    for pairing in [Pairing::Halves, Pairing::Adjacent] {
        for dims in [[64, 64], [80, 20]] {
            suite.add(format!("rope {pairing:?} {dims:?}"), move || {
                let mut draft = Draft::default();
                let (input, rope) = (draft.input(3 * dims[0], 1.0)?, draft.rope(300, dims, pairing)?);
                let output = draft.graph.rope(input, rope)?;
                draft.with_turns(output, EXACT, &[&[(0, 290), (1, 3)][..], &[(1, 1), (0, 10)]])
            });
        }
        suite.add(format!("rope {pairing:?} with rope offsets"), move || {
            let mut draft = Draft::default();
            draft.has_rope_offsets = true;
            let (input, rope) = (draft.input(160, 1.0)?, draft.rope(300, [80, 20], pairing)?);
            let turned = draft.graph.rope(input, rope)?;
            // All else keeps the position.
            let table = draft.matrix(Format::F32, 300, 160)?;
            let positions = draft.graph.embed(table, Index::Position, 1.0)?;
            let output = draft.graph.add(turned, positions)?;
            draft.with_turns(output, EXACT, MIXED)
        });
        for [heads, head_dim, rotary_dim, sets] in
            [[3, 72, 72, 1], [6, 36, 36, 2], [2, 256, 64, 1], [7, 10, 6, 3]]
        {
            suite.add(format!("rotate {pairing:?} {rotary_dim} of {head_dim} by {sets} sets"), move || {
                let mut draft = Draft::default();
                let (input, angles) =
                    (draft.input(heads * head_dim, 1.0)?, draft.input(sets * rotary_dim, 0.7)?);
                let output = draft.graph.rotate(input, angles, head_dim, rotary_dim, pairing)?;
                draft.with_turns(output, EXACT, &[&[(0, 290), (1, 3)][..], &[(1, 1), (0, 10)], &[(0, 1)]])
            });
        }
    }
    suite.add("map a gate, a scale and a soft cap", || {
        let mut draft = Draft::default();
        let (gate, input) = (draft.input(259, 2.0)?, draft.input(259, 1e6)?);
        let sigmoid = (Expression::from(gate) * 0.5).through(Activation::Tanh) * 0.5 + 0.5;
        let gated = draft.graph.map(Expression::from(input) * sigmoid * 1e-5)?;
        let selected = draft.graph.select(gated)?;
        let capped = draft.graph.map((Expression::from(selected) * 0.1).through(Activation::Tanh) * 10.0)?;
        let output = draft.graph.map(capped.into())?;
        draft.with_wanted(output, EXACT, &[[(0, 2)], [(0, 70)], [(0, 1)]], |row| row % 7 == 2)
    });
    suite.add("select some rows, or none", || {
        let mut draft = Draft::default();
        let input = draft.input(37, 1.0)?;
        let selected = draft.graph.select(input)?;
        let output = draft.norm(selected, NormKind::Rms, 37)?;
        draft.with_wanted(output, EXACT, &[[(0, 2)], [(0, 3)], [(0, 40)], [(0, 1)]], |row| row % 7 == 2)
    });
}
