//! Several residual streams, which lie side by side in one value. A block reads a gated mean of them, and each stream
//! takes its own share of the block's result. Some layers first add the embeddings of the token's n-grams.

use std::sync::Arc;

use surefoot_core::{
    Activation, Expression, Function, Result, Section, StreamReader, Streams as Sizes, Value,
};

use super::Decoder;
use crate::parameter::{Kind, Part, Place, Sides, Tensor};
use crate::spec::{NGrams, Streams};

/// The tensors with which a block, or the head, reads the streams.
#[derive(Clone, Copy)]
pub(super) struct Reader {
    gain: Part,
    down: Part,
    up: Part,
}

macro_rules! reader {
    ($gguf:literal, $module:literal) => {
        Reader {
            gain: Part::Own(&Tensor::new(
                Kind::Gain,
                concat!($gguf, "_norm.weight"),
                concat!($module, ".hc_norm.weight"),
                all,
            )),
            down: Part::Own(&Tensor::linear(
                concat!($gguf, "_down.weight"),
                concat!($module, ".input_mix_weight_down.weight"),
                |it| from_streams(it, |streams| streams.rank),
            )),
            up: Part::Own(&Tensor::linear(
                concat!($gguf, "_up.weight"),
                concat!($module, ".input_mix_weight_up.weight"),
                |it| Some((all(it)?.0, Some(it.spec.streams()?.rank))),
            )),
        }
    };
}

const MIXER: Reader = reader!("hc_attn", "attn_hyper_connection");
const FEED_FORWARD: Reader = reader!("hc_ffn", "mlp_hyper_connection");
const HEAD: Reader = reader!("output_hc", "hyper_connection_mixer");
#[cfg(not(target_family = "wasm"))]
pub(super) const PREDICTION_HEAD: Reader = reader!("nextn.hc_head", "mtp.hyper_connection_mixer");

// These give each stream's share of a block's result. Some GGUF files join them to the readers' first matrices.
const MIXER_INJECT: Part = Part::Own(&Tensor::linear(
    "hc_attn_inject.weight",
    "attn_hyper_connection.block_inject_weight.weight",
    shares,
));
const FEED_FORWARD_INJECT: Part = Part::Own(&Tensor::linear(
    "hc_ffn_inject.weight",
    "mlp_hyper_connection.block_inject_weight.weight",
    shares,
));
pub(crate) const MIXER_DOWN_INJECT: Part = Part::Own(&Tensor {
    joins: &[MIXER.down, MIXER_INJECT],
    ..Tensor::linear("hc_attn_down_inject.weight", "", joined)
});
pub(crate) const FEED_FORWARD_DOWN_INJECT: Part = Part::Own(&Tensor {
    joins: &[FEED_FORWARD.down, FEED_FORWARD_INJECT],
    ..Tensor::linear("hc_ffn_down_inject.weight", "", joined)
});

pub(crate) const N_GRAM_TABLE: Part = Part::Own(&Tensor::new(
    Kind::InFile,
    "per_layer_token_embd.weight",
    "ple.ple_embedding.ngram_embedding.weight",
    |it| n_grams(it).map(|own| (own.rows, Some(own.row_width))),
));
const N_GRAM_KEY: Part = Part::Own(&Tensor::linear("ple_key.weight", "ple.key_proj.weight", |it| {
    Some((all(it)?.0, Some(n_grams(it)?.width())))
}));
const N_GRAM_VALUE: Part = Part::Own(&Tensor::linear("ple_value.weight", "ple.value_proj.weight", |it| {
    Some((it.hidden(), Some(n_grams(it)?.width())))
}));
const N_GRAM_TAPS: Part =
    Part::Own(&Tensor::new(Kind::Taps, "ple_conv1d.weight", "ple.conv1d.weight", |it| {
        Some((all(it)?.0, Some(n_grams(it)?.taps)))
    }));
const KEY_GAIN: Part = Part::Own(&Tensor::new(Kind::Gain, "ple_norm_key.weight", "ple.norm_key.weight", all));
const QUERY_GAIN: Part =
    Part::Own(&Tensor::new(Kind::Gain, "ple_norm_query.weight", "ple.norm_query.weight", all));
const TAPS_GAIN: Part =
    Part::Own(&Tensor::new(Kind::Gain, "ple_norm_conv.weight", "ple.norm_conv.weight", all));

/// A value for each column of each stream.
pub(super) fn all(place: Place) -> Option<Sides> {
    Some((place.spec.streams()?.count * place.hidden(), None))
}

fn from_streams(place: Place, outputs: fn(Streams) -> usize) -> Option<Sides> {
    Some((outputs(place.spec.streams()?), Some(all(place)?.0)))
}

fn shares(place: Place) -> Option<Sides> {
    from_streams(place, |streams| streams.count)
}

fn joined(place: Place) -> Option<Sides> {
    from_streams(place, |streams| streams.rank + streams.count)
}

fn n_grams(place: Place<'_>) -> Option<&NGrams> {
    place.layer?.n_grams.as_deref()
}

impl Decoder<'_> {
    /// From the embedding to what the head reads.
    pub(super) fn streams(&mut self, x: Value, Streams { count, .. }: Streams) -> Result<Value> {
        let streams = Sizes { count, width: self.spec.hidden };
        let x = self.stream_layers(x, streams)?;
        self.hidden = Some(x);
        Ok(self.read(x, HEAD, streams, self.spec.output_norm.epsilon)?[0])
    }

    /// From one row for all streams, or a row of each, to the streams. Leaves the head's section begun.
    pub(super) fn stream_layers(&mut self, mut x: Value, streams: Sizes) -> Result<Value> {
        let (spec, count) = (self.spec, streams.count);
        self.last_layer = Some(spec.layers.len() - 1);
        for index in 0..spec.layers.len() {
            let layer = self.enter(index);
            self.graph.begin(Section::Mixer(index));
            if index == 0 && self.graph.shape(x).width == spec.hidden {
                x = self.graph.map_to(count * spec.hidden, streams.to_each(x))?;
            }
            if let Some(n_grams) = &layer.n_grams {
                x = self.add_n_grams(x, n_grams, streams)?;
            }
            let [input, normed] = self.read(x, MIXER, streams, layer.mixer_norms.before.epsilon)?;
            let mut shares = self.linear(normed, MIXER_INJECT, false)?;
            let update = self.mixer(input, layer, &mut [&mut x, &mut shares])?;
            x = self.graph.map(streams.updated(x, update, shares))?;

            self.graph.begin(Section::FeedForward(index));
            let [input, normed] =
                self.read(x, FEED_FORWARD, streams, layer.feed_forward_norms.before.epsilon)?;
            let shares = self.linear(normed, FEED_FORWARD_INJECT, false)?;
            let update = self.feed_forward(input, input, layer)?;
            x = self.graph.map(streams.updated(x, update, shares))?;
        }
        self.leave_layers();
        Ok(x)
    }

    pub(super) fn stream_norms(
        &mut self,
        x: Value,
        gain: Part,
        streams: Sizes,
        epsilon: f32,
    ) -> Result<Value> {
        let gain = self.weight(gain)?;
        streams.norm(&mut self.graph, x, gain, epsilon)
    }

    /// A block's input, and the normed streams.
    pub(super) fn read(
        &mut self,
        x: Value,
        reader: Reader,
        streams: Sizes,
        epsilon: f32,
    ) -> Result<[Value; 2]> {
        let (gain, down, up) =
            (self.weight(reader.gain)?, self.weight(reader.down)?, self.weight(reader.up)?);
        streams.read(&mut self.graph, x, StreamReader { gain, epsilon, down, up })
    }

    /// Each stream takes as much of the n-grams' value as it agrees with their key, and a convolution of that.
    fn add_n_grams(&mut self, x: Value, n_grams: &Arc<NGrams>, streams: Sizes) -> Result<Value> {
        let (Sizes { count, width }, epsilon) = (streams, n_grams.epsilon);
        let table = self.weights.file_table(self.place(N_GRAM_TABLE), Some(n_grams))?;
        let rows = self.graph.look_up(table)?;
        let (key, value) = (self.linear(rows, N_GRAM_KEY, false)?, self.linear(rows, N_GRAM_VALUE, false)?);
        let key = self.stream_norms(key, KEY_GAIN, streams, epsilon)?;
        let query = self.stream_norms(x, QUERY_GAIN, streams, epsilon)?;
        let scores = self.graph.sum(count, width, Expression::from(key) * query)?;
        let score = (streams.of_each(scores) * (width as f32).sqrt().recip()).apply(Function::SignedRoot);
        let gated =
            self.graph.map_to(count * width, score.apply(Function::Sigmoid) * streams.to_each(value))?;
        let (normed, taps) =
            (self.stream_norms(gated, TAPS_GAIN, streams, epsilon)?, self.weight(N_GRAM_TAPS)?);
        let convolved = self.graph.convolution(normed, taps, n_grams.span(), None)?;
        self.graph.map(Expression::from(convolved).through(Activation::Silu) + gated + x)
    }
}
