//! What ends a layer of Gemma 4: a block that takes in the layer's own embedding of the token, and a learnt factor.

use std::f32::consts::FRAC_1_SQRT_2;

use surefoot_core::{Columns, Expression, Result, Value};

use super::Decoder;
use crate::parameter::{Kind, Part, Place, Tensor};
use crate::spec::{LayerEmbeddings, Norm};

const TABLE: Part = Part::Own(&Tensor::new(
    Kind::InFile,
    "per_layer_token_embd.weight",
    "embed_tokens_per_layer.weight",
    |it| Some((it.spec.layer_embeddings?.vocabulary, all_layers(it))),
));
const PROJECTION: Part =
    Part::Own(&Tensor::linear("per_layer_model_proj.weight", "per_layer_model_projection.weight", |it| {
        Some((all_layers(it)?, Some(it.hidden())))
    }));
const PROJECTION_NORM: Part = Part::Own(&Tensor::new(
    Kind::Gain,
    "per_layer_proj_norm.weight",
    "per_layer_projection_norm.weight",
    |it| Some((one_layer(it)?, None)),
));
const GATE: Part = Part::Own(&Tensor::linear("inp_gate.weight", "per_layer_input_gate.weight", |it| {
    Some((one_layer(it)?, Some(it.hidden())))
}));
const OUTPUT: Part = Part::Own(&Tensor::linear("proj.weight", "per_layer_projection.weight", |it| {
    Some((it.hidden(), one_layer(it)))
}));
const POST_NORM: Part = Part::Own(&Tensor::gain("post_norm.weight", "post_per_layer_input_norm.weight"));
pub(crate) const LAYER_FACTOR: Part =
    Part::Own(&Tensor::new(Kind::Vector, "layer_output_scale.weight", "layer_scalar", |_| Some((1, None))));

fn one_layer(place: Place) -> Option<usize> {
    Some(place.spec.layer_embeddings?.width)
}

fn all_layers(place: Place) -> Option<usize> {
    Some(one_layer(place)? * place.spec.layers.len())
}

impl Decoder<'_> {
    /// Those of all layers side by side: the table's row for the token, and a projection of its embedding `x`.
    pub(super) fn layer_inputs(
        &mut self,
        x: Value,
        LayerEmbeddings { width, norm, .. }: LayerEmbeddings,
    ) -> Result<Value> {
        let table = self.weights.file_table(self.place(TABLE), None)?;
        let (rows, projected) = (self.graph.look_up(table)?, self.linear(x, PROJECTION, false)?);
        // The projection is divided by the root of its inputs, which a norm notices only in its epsilon.
        let norm = Norm { epsilon: norm.epsilon * self.spec.hidden as f32, ..norm };
        let projected = self.norm(projected, norm, PROJECTION_NORM)?;
        self.graph.map((Expression::from(rows) * (width as f32).sqrt() + projected) * FRAC_1_SQRT_2)
    }

    /// Adds the feed-forward block's `update` to the stream, then the block of the layer's inputs, and scales the sum.
    pub(super) fn end_layer(
        &mut self,
        mut x: Value,
        update: Value,
        inputs: Option<Value>,
        index: usize,
    ) -> Result<Value> {
        let layer = &self.spec.layers[index];
        let after = layer.feed_forward_norms.after;
        let mut update =
            after.map_or(Ok(update), |norm| self.norm(update, norm, Part::PostFeedForwardNorm))?;
        if let Some((inputs, LayerEmbeddings { width, activation, norm, .. })) =
            inputs.zip(self.spec.layer_embeddings)
        {
            x = self.graph.add(x, update)?;
            let gate = Expression::from(self.linear(x, GATE, false)?).through(activation);
            let gated =
                self.graph.map(gate * Expression::Columns(inputs, Columns::tiled(index * width, width)))?;
            let projected = self.linear(gated, OUTPUT, false)?;
            update = self.norm(projected, norm, POST_NORM)?;
        }
        if !layer.has_factor {
            return self.graph.add(x, update);
        }
        let factor = Expression::Table(self.weight(LAYER_FACTOR)?, Columns::tiled(0, 1));
        self.graph.map((Expression::from(x) + update) * factor)
    }
}
