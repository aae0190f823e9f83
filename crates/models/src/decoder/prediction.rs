//! A prediction head: one more layer, which goes from a position's hidden row and the token that was drawn there to the
//! token after that.

use surefoot_core::{Columns, Expression, Graph, Result, Rows, Shape, Streams, Value};

use super::Decoder;
use super::streams::{PREDICTION_HEAD, all};
use crate::parameter::{Kind, Part, Place, Sides, Tensor};

const EMBEDDING_GAIN: Part =
    Part::Own(&Tensor::gain("nextn.enorm.weight", "mtp.pre_fc_norm_embedding.weight"));
const HIDDEN_GAIN: Part =
    Part::Own(&Tensor::new(Kind::Gain, "nextn.hnorm.weight", "mtp.pre_fc_norm_hidden.weight", all));
const OUTPUT_GAIN: Part = Part::Own(&Tensor::gain("nextn.shared_head_norm.weight", "mtp.norm.weight"));

/// From an embedding and a hidden row side by side.
const FROM_BOTH: Part = Part::Own(&Tensor::linear("nextn.eh_proj.weight", "mtp.fc.weight", |it| {
    Some((it.hidden(), Some(2 * it.hidden())))
}));
// Qwen4's safetensors have its halves apart.
const FROM_EMBEDDING: Part =
    Part::Own(&Tensor::linear("nextn.e_proj.weight", "mtp.fc_embedding.weight", square));
const FROM_HIDDEN: Part = Part::Own(&Tensor::linear("nextn.h_proj.weight", "mtp.fc_hidden.weight", square));

fn square(place: Place) -> Option<Sides> {
    Some((place.hidden(), Some(place.hidden())))
}

impl Decoder<'_> {
    /// For a spec of the head's one layer. The graph starts with an exchange, which receives each token's embedding and
    /// the hidden row before it.
    pub fn prediction_head(mut self, has_halves: bool) -> Result<Graph> {
        let (spec, width) = (self.spec, self.spec.hidden);
        let streams = spec.streams().map(|it| Streams { count: it.count, width });
        let (count, norm) = (streams.map_or(1, |it| it.count), spec.output_norm);
        let received =
            self.graph.exchange(&[], &[1, count].map(|it| Shape { rows: Rows::Tokens, width: it * width }));
        self.layer = Some(0);
        let embedded = self.norm(received[0], norm, EMBEDDING_GAIN)?;
        let hidden = match streams {
            Some(streams) => self.stream_norms(received[1], HIDDEN_GAIN, streams, norm.epsilon)?,
            None => self.norm(received[1], norm, HIDDEN_GAIN)?,
        };
        let mut each = vec![];
        let from_embedding = has_halves.then(|| self.linear(embedded, FROM_EMBEDDING, false)).transpose()?;
        for first in (0..count).map(|stream| stream * width) {
            each.push(match from_embedding {
                Some(shared) => {
                    let own = self.side_by_side(&[(hidden, first)])?;
                    let own = self.linear(own, FROM_HIDDEN, false)?;
                    (self.graph.add(shared, own)?, 0)
                }
                None => {
                    let both = self.side_by_side(&[(embedded, 0), (hidden, first)])?;
                    (self.linear(both, FROM_BOTH, false)?, 0)
                }
            });
        }
        self.declare_ropes()?;
        let read = if let Some(streams) = streams {
            let x = self.side_by_side(&each)?;
            let x = self.stream_layers(x, streams)?;
            (self.layer, self.hidden) = (Some(0), Some(x));
            self.read(x, PREDICTION_HEAD, streams, norm.epsilon)?[0]
        } else {
            let x = self.layers(each[0].0, 0..1)?;
            self.layer = Some(0);
            self.norm(x, norm, OUTPUT_GAIN)?
        };
        self.layer = None;
        self.sample_from(read).map(|(graph, hidden)| graph.with_hidden(hidden))
    }

    /// A stream's width of each value, from the column beside it on.
    fn side_by_side(&mut self, pieces: &[(Value, usize)]) -> Result<Value> {
        /// With the sum so far and the table of their places, they are as many operands as a map may have.
        const AT_ONCE: usize = 3;
        let (width, count) = (self.spec.hidden, pieces.len());
        let places = self.constant(
            (0..count * count).map(|at| f32::from(at % (count + 1) == 0)).collect(),
            count * count,
        )?;
        let placed = |at: usize| {
            let place = Columns { first: at * count, ..Columns::stretched(count, width) };
            Expression::Columns(pieces[at].0, Columns::tiled(pieces[at].1, width))
                * Expression::Table(places, place)
        };
        let mut joined = None;
        for first in (0..count).step_by(AT_ONCE) {
            let others =
                (first + 1..count.min(first + AT_ONCE)).map(placed).chain(joined.map(Expression::from));
            joined = Some(self.graph.map_to(count * width, others.fold(placed(first), |sum, it| sum + it))?);
        }
        Ok(joined.unwrap_or(pieces[0].0))
    }
}
