//! The gated short convolution: one projection gives an input and two gates, of which one comes before the convolution.

use surefoot_core::{Columns, Expression, Result, Value};

use super::Decoder;
use crate::parameter::{Kind, Part, Tensor};

const INPUT: Part = Part::Own(&Tensor::linear("shortconv.in_proj.weight", "conv.in_proj.weight", |it| {
    Some((3 * it.hidden(), Some(it.hidden())))
}));
const TAPS: Part = Part::Own(&Tensor::new(Kind::Taps, "shortconv.conv.weight", "conv.conv.weight", |it| {
    Some((it.hidden(), it.layer?.convolution_taps()))
}));
pub(super) const OUTPUT: Part =
    Part::Own(&Tensor::linear("shortconv.out_proj.weight", "conv.out_proj.weight", |it| {
        Some((it.hidden(), Some(it.hidden())))
    }));

impl Decoder<'_> {
    /// As far as its output projection.
    pub(super) fn gated_convolution(&mut self, x: Value) -> Result<Value> {
        let (hidden, projected, taps) = (self.spec.hidden, self.linear(x, INPUT, false)?, self.weight(TAPS)?);
        let [before, after, input] =
            [0, 1, 2].map(|at| Expression::Columns(projected, Columns::tiled(at * hidden, hidden)));
        let gated = self.graph.map_to(hidden, before * input)?;
        let convolved = self.graph.convolution(gated, taps, 1, None)?;
        self.graph.map(Expression::from(convolved) * after)
    }
}
