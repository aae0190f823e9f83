//! The description of a tensor that only a few families have.

use std::fmt;
use std::hash::{Hash, Hasher};

use super::{Part, Sides};
use crate::spec::{Attention, Layer, Spec};

/// How a graph uses a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// As the matrix of a linear module, which an adapter may update.
    Linear,
    /// As a norm's gain, which some families store less one.
    Gain,
    /// As one row of F32, whatever its shape.
    Vector,
    /// As rows of F32.
    Table,
    /// As the weights of a convolution. Files have a row for each channel, whose last tap is the newest.
    Taps,
    /// As a table that stays in its file.
    InFile,
}

/// Where in a model a tensor is.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub spec: &'a Spec,
    pub layer: Option<&'a Layer>,
}

impl<'a> Place<'a> {
    pub fn new(spec: &'a Spec, layer: Option<usize>) -> Self {
        Self { spec, layer: layer.map(|layer| &spec.layers[layer]) }
    }

    pub fn hidden(self) -> usize {
        self.spec.hidden
    }

    pub fn attention(self) -> Option<&'a Attention> {
        self.layer?.attention()
    }
}

/// Its names are whole, but for the prefix and the layer. They tell it from all others.
pub(crate) struct Tensor {
    pub kind: Kind,
    pub gguf: &'static str,
    pub transformers: &'static str,
    /// `None` where it has no block. A tensor that is there all the same is a vector as wide as the residual stream.
    pub sides: fn(Place) -> Option<Sides>,
    /// The parts whose rows it holds one after the other, if it is no more than that.
    pub joins: &'static [Part],
}

impl Tensor {
    pub const fn new(
        kind: Kind,
        gguf: &'static str,
        transformers: &'static str,
        sides: fn(Place) -> Option<Sides>,
    ) -> Self {
        Self { kind, gguf, transformers, sides, joins: &[] }
    }

    pub const fn linear(
        gguf: &'static str,
        transformers: &'static str,
        sides: fn(Place) -> Option<Sides>,
    ) -> Self {
        Self::new(Kind::Linear, gguf, transformers, sides)
    }

    /// One that is as wide as the residual stream.
    pub const fn gain(gguf: &'static str, transformers: &'static str) -> Self {
        Self::new(Kind::Gain, gguf, transformers, |_| None)
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        (self.gguf, self.transformers) == (other.gguf, other.transformers)
    }
}

impl Eq for Tensor {}

impl Hash for Tensor {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.gguf.hash(state);
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.gguf)
    }
}
