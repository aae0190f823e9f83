//! Attention without rope, whose queries each choose a bias for every distance. Its keys and values are convolved, and its
//! heads are clipped to a length.

use surefoot_core::{
    AttentionExtras, Columns, Error, Expression, Function, RelativeBias, Result, Sinks, Value,
};

use super::{Decoder, SEPARATE_GATE};
use crate::parameter::{Kind, Part, Place, Sides, Tensor};
use crate::spec::{Layer, Relative};

/// Is added to a head's length before that divides.
const LENGTH_EPSILON: f32 = 1e-6;

const QUERY_GAIN: Part =
    Part::Own(&Tensor::new(Kind::Vector, "attn_q_clip.weight", "self_attn.q_proj.norm.scale", |it| {
        it.attention().map(|own| (own.heads, Some(own.head_dim)))
    }));
const SINKS: Part = Part::Own(&Tensor::linear("attn_sink_proj.weight", "self_attn.sink_proj.weight", |it| {
    Some((it.attention()?.heads, Some(it.hidden())))
}));
const BIAS_QUERY: Part =
    Part::Own(&Tensor::linear("attn_rel.weight", "self_attn.relative_position_bias.linear.weight", |it| {
        Some((it.attention()?.heads * relative(it)?.width, Some(it.hidden())))
    }));
const BIAS_GAIN: Part = Part::Own(&Tensor::new(
    Kind::Vector,
    "attn_rel_clip.weight",
    "self_attn.relative_position_bias.norm.scale",
    |it| Some((it.attention()?.heads, Some(relative(it)?.width))),
));
/// A row for each distance.
pub(crate) const DISTANCES: Part = Part::Own(&Tensor::new(
    Kind::Table,
    "attn_rel_bias.weight",
    "self_attn.relative_position_bias.proj",
    |it| relative(it).map(|own| (own.reach, Some(own.width))),
));

/// For the keys and for the values: the convolution, and what gives a token's own additions to its weights.
const CONVOLUTIONS: [[Part; 2]; 2] = [
    [
        Part::Own(&Tensor::new(
            Kind::Taps,
            "attn_k_conv.weight",
            "self_attn.k_proj.sconv.conv1d.weight",
            taps,
        )),
        Part::Own(&Tensor::linear(
            "attn_k_conv_proj.weight",
            "self_attn.k_proj.sconv.weight_proj.weight",
            own_taps,
        )),
    ],
    [
        Part::Own(&Tensor::new(
            Kind::Taps,
            "attn_v_conv.weight",
            "self_attn.v_proj.sconv.conv1d.weight",
            taps,
        )),
        Part::Own(&Tensor::linear(
            "attn_v_conv_proj.weight",
            "self_attn.v_proj.sconv.weight_proj.weight",
            own_taps,
        )),
    ],
];

fn relative(place: Place) -> Option<Relative> {
    place.attention()?.relative
}

fn taps(place: Place) -> Option<Sides> {
    Some((place.attention().map(|it| it.kv_heads * it.head_dim)?, Some(relative(place)?.taps)))
}

fn own_taps(place: Place) -> Option<Sides> {
    Some((place.attention()?.kv_heads * relative(place)?.taps, Some(place.hidden())))
}

impl Decoder<'_> {
    /// With its output projection. The first input gives all but the keys and the values.
    pub(super) fn relative_attention(
        &mut self,
        [x, keyed, valued]: [Value; 3],
        layer: &Layer,
    ) -> Result<Value> {
        let Some((attention, relative)) = layer.attention().and_then(|it| Some((it, it.relative?))) else {
            return Err(Error::internal("cannot build a layer", "it has no relative attention"));
        };
        let (heads, head_dim) = (attention.heads, attention.head_dim);
        let growth = relative.is_global.then(|| {
            let reached = ((Expression::Position + 1.0) * (relative.growth_from as f32).recip()).max(1.0);
            reached.apply(Function::Log) * relative.growth + 1.0
        });
        let mut queries = vec![];
        for (part, gain, len, limit) in [
            (Part::Query, QUERY_GAIN, head_dim, relative.head_limit),
            (BIAS_QUERY, BIAS_GAIN, relative.width, relative.bias_limit),
        ] {
            let projected = self.linear(x, part, false)?;
            let gained = Expression::from(projected)
                * Expression::Table(self.weight(gain)?, Columns::tiled(0, heads * len));
            let clipped = self.clipped(gained, [heads, len], limit)?;
            queries
                .push(self.graph.map(growth.iter().cloned().fold(clipped, |query, growth| query * growth))?);
        }
        let mut convolved = vec![];
        for (input, part, [taps, own]) in
            [(keyed, Part::Key, CONVOLUTIONS[0]), (valued, Part::Value, CONVOLUTIONS[1])]
        {
            let projected = self.linear(input, part, false)?;
            let dynamic = relative.is_global.then(|| self.linear(input, own, false)).transpose()?;
            convolved.push(self.with_convolution(projected, taps, dynamic)?);
        }
        let key = self.clipped(convolved[0].clone(), [attention.kv_heads, head_dim], relative.head_limit)?;
        let (key, value) = (self.graph.map(key)?, self.graph.map(convolved[1].clone())?);
        let value =
            attention.value_norm.map_or(Ok(value), |norm| self.bare_norm(value, head_dim, norm.epsilon))?;
        let extras = AttentionExtras {
            sees_ahead: false,
            is_sharp: attention.is_sharp,
            gate: Some(self.linear(x, SEPARATE_GATE, false)?),
            sinks: Some(Sinks::Given(self.linear(x, SINKS, false)?)),
            bias: Some(RelativeBias { query: queries[1], table: self.weight(DISTANCES)? }),
            selection: None,
        };
        let mixed = self.attend([queries[0], key, value], extras, attention)?;
        self.linear(mixed, Part::AttentionOutput, false)
    }

    /// Each of so many heads of `len` values, shortened to `limit` if it is longer.
    fn clipped(&mut self, x: Expression, [heads, len]: [usize; 2], limit: f32) -> Result<Expression> {
        let squares = self.graph.sum(heads, len, x.clone() * x.clone())?;
        let length = Expression::Columns(squares, Columns::stretched(heads, len)).apply(Function::SignedRoot);
        Ok(x * ((length + LENGTH_EPSILON).apply(Function::Reciprocal) * limit).min(1.0))
    }

    /// The sum of `x` and its convolution, divided by the root of the number of their terms.
    pub(super) fn with_convolution(
        &mut self,
        x: Value,
        taps: Part,
        dynamic: Option<Value>,
    ) -> Result<Expression> {
        let count =
            self.place(taps).sides(self.spec).1.unwrap_or(0) * (1 + usize::from(dynamic.is_some())) + 1;
        let weights = self.weight(taps)?;
        let convolved = self.graph.convolution(x, weights, 1, dynamic)?;
        Ok((Expression::from(convolved) + x) * (count as f32).sqrt().recip())
    }
}
