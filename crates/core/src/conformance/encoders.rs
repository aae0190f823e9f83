//! Cases for what encoders need: token types, attention without a cache, and pooling.

use super::Suite;
use super::attention::TOLERANCE;
use super::case::{Case, Draft, EXACT, Turn, tolerance};
use crate::{Activation, Format, FullAttentionExtras, Index, NormKind, Pairing, Pooling, Projection, Result};

/// The lengths of each step's sequences: on and off the edges of tiles, and short after long.
const MIXED: &[&[usize]] = &[&[1], &[63, 1, 65, 2], &[16, 17, 64, 33], &[7], &[129, 3]];

/// Every sequence is new, as an encoder's are.
fn whole<T: AsRef<[usize]>>(steps: &[T]) -> Vec<Vec<Turn>> {
    let mut sequences = 0..;
    let turns = |lengths: &T| lengths.as_ref().iter().zip(&mut sequences).map(|(&n, id)| (id, n)).collect();
    steps.iter().map(turns).collect()
}

fn attention<T: AsRef<[usize]>>(heads: usize, head_dim: usize, steps: &[T]) -> Result<Case> {
    let mut draft = Draft::default();
    let width = heads * head_dim;
    let inputs = [draft.input(width, 1.0)?, draft.input(width, 1.0)?, draft.input(width, 1.0)?];
    let output = draft.graph.full_attention(inputs, head_dim, 1.5 / (head_dim as f32).sqrt())?;
    draft.with_turns(output, TOLERANCE, &whole(steps))
}

/// `furthest` is the distance from which on a bias stays the same.
fn extended(
    [heads, kv_heads, head_dim]: [usize; 3],
    reach: Option<usize>,
    furthest: Option<usize>,
    steps: &[&[usize]],
) -> Result<Case> {
    let mut draft = Draft::default();
    let mut input = |heads: usize| draft.input(heads * head_dim, 1.0);
    let inputs = [input(heads)?, input(kv_heads)?, input(kv_heads)?];
    let bias = furthest.map(|furthest| {
        let values = draft.random.values(heads * (2 * furthest + 1), 0.0, 2.0);
        draft.table(2 * furthest + 1, &values)
    });
    let (scale, extras) =
        (1.5 / (head_dim as f32).sqrt(), FullAttentionExtras { reach, bias: bias.transpose()? });
    let output = draft.graph.full_attention_with(inputs, head_dim, scale, extras)?;
    draft.with_turns(output, TOLERANCE, &whole(steps))
}

/// Queries and keys are turned first: by their positions, or by angles that are `given`.
fn turned([heads, kv_heads, head_dim]: [usize; 3], rotary_dim: usize, is_given: bool) -> Result<Case> {
    let mut draft = Draft::default();
    let mut input = |heads: usize| draft.input(heads * head_dim, 1.0);
    let mut inputs = [input(heads)?, input(kv_heads)?, input(kv_heads)?];
    let (angles, rope) =
        (draft.input(rotary_dim, 0.7)?, draft.rope(129, [head_dim, rotary_dim], Pairing::Halves)?);
    for value in &mut inputs[..2] {
        *value = match is_given {
            true => draft.graph.rotate(*value, angles, head_dim, rotary_dim, Pairing::Halves)?,
            false => draft.graph.rope(*value, rope)?,
        };
    }
    let output = draft.graph.full_attention(inputs, head_dim, 1.5 / (head_dim as f32).sqrt())?;
    draft.with_turns(output, TOLERANCE, &whole(MIXED))
}

/// A feed-forward block whose norm comes first, as in a vision tower.
fn block(activation: Activation, inner: usize) -> Result<Case> {
    let mut draft = Draft::default();
    let x = draft.input(80, 1e3)?;
    let normed = draft.norm(x, NormKind::Layer, 80)?;
    let raised = draft.linear(normed, Format::F16, inner, true)?;
    let activated = draft.graph.activation(raised, activation);
    let output = draft.linear(activated, Format::F16, 80, true)?;
    draft.with_turns(output, 2.0 * tolerance(Format::F16), &whole(MIXED))
}

/// A layer of BERT, then pooling and a dense module.
fn layer(format: Format) -> Result<Case> {
    const WIDTH: usize = 96;
    let mut draft = Draft::default();
    let input = draft.input(WIDTH, 1.0)?;
    let x = draft.norm(input, NormKind::Layer, WIDTH)?;
    let mut project = || draft.linear(x, format, WIDTH, true);
    let inputs = [project()?, project()?, project()?];
    let attended = draft.graph.full_attention(inputs, 32, 0.15)?;
    let projected = draft.linear(attended, format, WIDTH, true)?;
    let sum = draft.graph.add(x, projected)?;
    let x = draft.norm(sum, NormKind::Layer, WIDTH)?;
    let raised = draft.linear(x, format, 160, true)?;
    let activated = draft.graph.activation(raised, Activation::GeluErf);
    let lowered = draft.linear(activated, format, WIDTH, true)?;
    let sum = draft.graph.add(x, lowered)?;
    let x = draft.norm(sum, NormKind::Layer, WIDTH)?;
    let pooled = draft.graph.pool(x, Pooling::Mean)?;
    let dense = draft.linear(pooled, format, 41, true)?;
    let output = draft.graph.activation(dense, Activation::Tanh);
    draft.with_wanted(output, 2.0 * tolerance(format), &whole(MIXED), |row| row % 16 == 0)
}

pub(super) fn add(suite: &mut Suite) {
    suite.add("embed segments", || {
        let mut draft = Draft::default();
        let (tokens, table) = (draft.input(45, 1.0)?, draft.matrix(Format::F32, 2, 45)?);
        let segments = draft.graph.embed(table, Index::Segment, 1.0)?;
        let output = draft.graph.add(tokens, segments)?;
        draft.with_turns(output, EXACT, &whole(MIXED))
    });
    for (heads, head_dim) in [(2, 8), (3, 16), (2, 26), (12, 32), (3, 64), (2, 72), (1, 80), (2, 128)] {
        suite.add(format!("full attention, {heads} heads of {head_dim}"), move || {
            attention(heads, head_dim, MIXED)
        });
    }
    suite.add("full attention of long sequences", || attention(1, 32, &[&[512, 5][..], &[3, 531]]));
    for (shape, rotary_dim, is_given) in
        [([2, 2, 72], 72, true), ([3, 1, 64], 32, false), ([2, 2, 20], 12, false)]
    {
        suite.add(format!("full attention {shape:?}, with {rotary_dim} turned"), move || {
            turned(shape, rotary_dim, is_given)
        });
    }
    for (activation, inner) in [
        (Activation::GeluTanh, 592),
        (Activation::GeluErf, 48),
        (Activation::Silu, 64),
        (Activation::GeluErf, 50),
    ] {
        suite.add(format!("tower block, {activation:?} of {inner}"), move || block(activation, inner));
    }
    const LONG: &[&[usize]] = &[&[3, 531], &[200, 70]];
    for (shape, reach, furthest, steps) in [
        ([3, 1, 256], None, None, MIXED),
        ([3, 1, 256], Some(40), None, MIXED),
        ([6, 2, 26], None, None, MIXED),
        ([4, 2, 128], Some(100), None, LONG),
        ([2, 2, 64], Some(64), None, LONG),
        ([2, 2, 72], None, None, LONG),
        ([1, 1, 96], Some(300), None, LONG),
        ([3, 1, 256], Some(60), None, &[&[200], &[1, 193]]),
        ([2, 2, 64], Some(0), None, MIXED),
        ([3, 3, 64], None, Some(20), MIXED),
        ([1, 1, 64], None, Some(128), LONG),
        ([4, 2, 72], Some(9), Some(5), MIXED),
        ([2, 1, 8], Some(1000), Some(0), MIXED),
    ] {
        suite.add(format!("full attention {shape:?}, reach {reach:?}, bias to {furthest:?}"), move || {
            extended(shape, reach, furthest, steps)
        });
    }
    suite.add("full attention of many sequences", || {
        attention(2, 32, &[(0..301).map(|sequence| 1 + sequence % 5).collect::<Vec<_>>()])
    });
    for pooling in [Pooling::Mean, Pooling::Max] {
        for (width, spread) in [(37, 1.0), (384, 1e6), (1030, 1.0)] {
            suite.add(format!("pool {pooling:?} of {width}"), move || {
                let mut draft = Draft::default();
                let input = draft.input(width, spread)?;
                let output = draft.graph.pool(input, pooling)?;
                // A step with no wanted row; a sequence with none, or several; a wanted row that is the last.
                let steps: &[&[usize]] = &[&[1], &[2, 1, 70, 3, 1, 9], &[300], &[1, 1, 1]];
                draft.with_wanted(output, EXACT, &whole(steps), |row| matches!(row % 75, 1 | 2 | 5))
            });
        }
    }
    for format in [Format::F32, Format::F16, Format::Q8_0] {
        suite.add(format!("encoder layer {format}"), move || layer(format));
    }
    suite.add("encoder score, a matrix of one row", || {
        let mut draft = Draft::default();
        // Rows like the weight's own keep the lone sum far from zero, where no relative error holds.
        let values = draft.random.values(61 * 96, 1.0, 0.3);
        let input = draft.input_of(96, &values)?;
        let selected = draft.graph.select(input)?;
        let weight = draft.matrix_of(Format::F32, 1, 96, bytemuck::pod_collect_to_vec(&values[..96]))?;
        let output = draft.graph.linear(selected, Projection { weight, bias: None })?;
        draft.with_wanted(output, tolerance(Format::F32), &whole(MIXED), |row| row % 2 == 0)
    });
}
