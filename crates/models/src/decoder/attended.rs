//! Attention over residuals, and layers that run several times.
//!
//! The layers fall into blocks. The stream holds only the sum of the current block's results, and what a mixer or a
//! feed-forward block reads is a softmax-weighted mean of that and of the earlier blocks' sums. In a later pass over
//! the looped layers, each also gets a *message*: such a mean of the blocks of the pass before.

use surefoot_core::{Activation, Columns, Expression, Function, Result, Section, Value};

use super::Decoder;
use crate::parameter::{Kind, Part, Place, Sides, Tensor};
use crate::spec::{Attended, Layer};

/// That of the sums which are attended to, whatever the model's other norms have.
const EPSILON: f32 = 1e-6;

/// One, or where the layer has them apart, one each for its queries, keys and values.
const MIXER_QUERIES: Part =
    Part::Own(&Tensor::new(Kind::Vector, "attn_res_query.weight", "attention_input.query", |it| {
        Some((inputs(it.layer?), Some(it.hidden())))
    }));
const FEED_FORWARD_QUERY: Part =
    Part::Own(&Tensor::new(Kind::Vector, "ffn_res_query.weight", "mlp_input.query", |_| None));
const HEAD_QUERY: Part =
    Part::Own(&Tensor::new(Kind::Vector, "output_res_query.weight", "final_input.query", |_| None));
/// One for each of [`MESSAGE_GATES`].
pub(crate) const MESSAGE_QUERIES: Part =
    Part::Own(&Tensor::new(Kind::Vector, "loop_msg_query.weight", "message_input.query", |it| {
        Some((4, Some(it.hidden())))
    }));

const INPUT_NORMS: [Part; 3] = [
    Part::Own(&Tensor::gain("attn_q_inp_norm.weight", "q_input_layernorm.weight")),
    Part::Own(&Tensor::gain("attn_k_inp_norm.weight", "k_input_layernorm.weight")),
    Part::Own(&Tensor::gain("attn_v_inp_norm.weight", "v_input_layernorm.weight")),
];
const MIXER_TAPS: Part = Part::Own(&Tensor::new(
    Kind::Taps,
    "attn_post_conv.weight",
    "post_attention_convolution.conv1d.weight",
    stream_taps,
));
const FEED_FORWARD_TAPS: Part = Part::Own(&Tensor::new(
    Kind::Taps,
    "ffn_post_conv.weight",
    "post_mlp_convolution.conv1d.weight",
    stream_taps,
));

macro_rules! message_gate {
    ($gguf:literal, $module:literal) => {
        [
            Part::Own(&Tensor::linear(
                concat!("loop_", $gguf, "_ctrl_down.weight"),
                concat!($module, "_message_gate.down_proj.weight"),
                |it| Some((it.spec.attended()?.gate_rank, Some(2 * it.hidden()))),
            )),
            Part::Own(&Tensor::linear(
                concat!("loop_", $gguf, "_ctrl_forget.weight"),
                concat!($module, "_message_gate.forget_gate_proj.weight"),
                from_rank,
            )),
            Part::Own(&Tensor::linear(
                concat!("loop_", $gguf, "_ctrl_gain.weight"),
                concat!($module, "_message_gate.message_gate_proj.weight"),
                from_rank,
            )),
        ]
    };
}

/// Those of the inputs of the queries, the keys, the values and the feed-forward block.
const MESSAGE_GATES: [[Part; 3]; 4] =
    [message_gate!("q", "q"), message_gate!("k", "k"), message_gate!("v", "v"), message_gate!("ffn", "mlp")];

fn inputs(layer: &Layer) -> usize {
    if layer.attention().and_then(|it| it.relative).is_some_and(|it| it.is_global) { 3 } else { 1 }
}

fn stream_taps(place: Place) -> Option<Sides> {
    Some((place.hidden(), Some(place.attention()?.relative?.taps)))
}

fn from_rank(place: Place) -> Option<Sides> {
    Some((place.hidden(), Some(place.spec.attended()?.gate_rank)))
}

#[derive(Clone)]
struct Sums {
    /// Those of the earlier blocks, normed. The first is the embedding.
    blocks: Vec<Value>,
    current: Value,
}

impl Decoder<'_> {
    /// From the embedding to what the last norm reads.
    pub(super) fn attended(
        &mut self,
        x: Value,
        Attended { block, looped: [start, end], passes, .. }: Attended,
    ) -> Result<Value> {
        let mut sums = Sums { blocks: vec![], current: x };
        (0..start).try_for_each(|index| self.attended_layer(&mut sums, index, block, None))?;
        let (before, mut earlier) = (sums.clone(), None);
        for pass in 1..=passes {
            sums = before.clone();
            (start..end)
                .try_for_each(|index| self.attended_layer(&mut sums, index, block, earlier.as_deref()))?;
            if pass < passes {
                earlier = Some(self.with_current(&sums)?.split_off(before.blocks.len() + 1));
            }
        }
        (end..self.spec.layers.len())
            .try_for_each(|index| self.attended_layer(&mut sums, index, block, None))?;
        // Each block's result is convolved, so every row is needed up to here.
        self.leave_layers();
        for value in sums.blocks.iter_mut().chain([&mut sums.current]) {
            *value = self.graph.select(*value)?;
        }
        let states = self.with_current(&sums)?;
        Ok(self.attend_to(&states, HEAD_QUERY, 1)?[0])
    }

    fn attended_layer(
        &mut self,
        sums: &mut Sums,
        index: usize,
        block: usize,
        earlier: Option<&[Value]>,
    ) -> Result<()> {
        let layer = self.enter(index);
        self.graph.begin(Section::Mixer(index));
        let (states, count) = (self.with_current(sums)?, inputs(layer));
        let read =
            if index == 0 { vec![sums.current] } else { self.attend_to(&states, MIXER_QUERIES, count)? };
        let messages = earlier.map(|states| self.attend_to(states, MESSAGE_QUERIES, 4)).transpose()?;
        let mut normed = vec![];
        for at in 0..if messages.is_some() { 3 } else { count } {
            let input = self.take_message(read[at % read.len()], messages.as_deref(), at)?;
            let part = if count == 1 { Part::AttentionNorm } else { INPUT_NORMS[at] };
            normed.push(self.norm(input, layer.mixer_norms.before, part)?);
        }
        let update = self.relative_attention([0, 1, 2].map(|at| normed[at % normed.len()]), layer)?;
        let update = self.with_convolution(update, MIXER_TAPS, None)?;
        if index.is_multiple_of(block) {
            *sums = Sums { blocks: states, current: self.graph.map(update)? };
        } else {
            sums.current = self.graph.map(update + sums.current)?;
        }

        self.graph.begin(Section::FeedForward(index));
        let states = self.with_current(sums)?;
        let input = self.attend_to(&states, FEED_FORWARD_QUERY, 1)?[0];
        let input = self.take_message(input, messages.as_deref(), 3)?;
        let input = self.norm(input, layer.feed_forward_norms.before, Part::FeedForwardNorm)?;
        let update = self.feed_forward(input, input, layer)?;
        let update = self.with_convolution(update, FEED_FORWARD_TAPS, None)?;
        self.graph.map(update + sums.current).map(|sum| sums.current = sum)
    }

    /// All that can be attended to.
    fn with_current(&mut self, sums: &Sums) -> Result<Vec<Value>> {
        let current = self.bare_norm(sums.current, self.spec.hidden, EPSILON)?;
        Ok([&sums.blocks[..], &[current]].concat())
    }

    /// The mean of `states` for each of so many queries. It takes in one state after another, beside the logarithm of
    /// the softmax's sum so far, so that nothing overflows and no op has many operands.
    fn attend_to(&mut self, states: &[Value], queries: Part, count: usize) -> Result<Vec<Value>> {
        let hidden = self.spec.hidden;
        let queries = Expression::Table(self.weight(queries)?, Columns::tiled(0, count * hidden));
        let tiled = |state| Expression::Columns(state, Columns::tiled(0, hidden));
        let stretched = |scores| Expression::Columns(scores, Columns::stretched(count, hidden));
        let terms = |state| tiled(state) * queries.clone() * (hidden as f32).sqrt().recip();
        let (mut mean, mut total) = (tiled(states[0]), self.graph.sum(count, hidden, terms(states[0]))?);
        let mut result = None;
        for (at, &state) in states.iter().enumerate().skip(1) {
            let score = self.graph.sum(count, hidden, terms(state))?;
            let weight = (stretched(score) - stretched(total)).apply(Function::Sigmoid);
            mean = (*result
                .insert(self.graph.map_to(count * hidden, weight * (tiled(state) - mean.clone()) + mean)?))
            .into();
            if at + 1 < states.len() {
                let gap = (Expression::from(score) - total).min(Expression::from(total) - score);
                let excess = (gap.apply(Function::Exp) + 1.0).apply(Function::Log);
                total = self.graph.map(excess + Expression::from(score).max(total))?;
            }
        }
        let own = |at: usize| match result {
            Some(all) if count > 1 => {
                self.graph.map_to(hidden, Expression::Columns(all, Columns::tiled(at * hidden, hidden)))
            }
            _ => Ok(result.unwrap_or(states[0])),
        };
        (0..count).map(own).collect()
    }

    /// `x` with less of itself and some of message number `at`, as both decide.
    fn take_message(&mut self, x: Value, messages: Option<&[Value]>, at: usize) -> Result<Value> {
        let Some(message) = messages.map(|all| all[at]) else { return Ok(x) };
        let (hidden, [down, forget, take]) = (self.spec.hidden, MESSAGE_GATES[at]);
        let mut halves = vec![];
        for (value, mask) in [(x, [1.0, 0.0]), (message, [0.0, 1.0])] {
            let normed = self.bare_norm(value, hidden, self.spec.output_norm.epsilon)?;
            let mask = Expression::Table(self.constant(mask.to_vec(), 2)?, Columns::stretched(2, hidden));
            halves.push(Expression::Columns(normed, Columns::tiled(0, hidden)) * mask);
        }
        let both = self.graph.map_to(2 * hidden, halves[0].clone() + halves[1].clone())?;
        let narrow = self.linear(both, down, false)?;
        let [forget, take] = [forget, take].map(|part| self.linear(narrow, part, false));
        let [forget, take] = [forget?, take?].map(|gate| Expression::from(gate).through(Activation::Tanh));
        self.graph.map(Expression::from(x) - forget * x + take * message)
    }
}
