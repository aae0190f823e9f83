//! Experts with biases, or with another gating than an activation's.

use surefoot_core::{Activation, ExpertBiases, ExpertStack, Gating};
use surefoot_gpu::activation_name;

use super::linear::Product;
use super::{IS_NATIVE, Launch, Resource, table};
use crate::target::Target;

/// The most buffers in a product with biases that go by its own choices, in a format without a lattice.
const BIASED_BUFFERS: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Biases {
    pub tables: ExpertBiases,
    /// The choices that number the tables' rows, if they are not those that number the stack's experts.
    pub numbers: Option<Resource>,
}

impl Biases {
    /// What `down_bias.wgsl` needs.
    pub fn add_to_results(self, launch: &mut Launch) {
        self.number(launch.set("DOWN_BIAS", true).bind("down_bias", table(self.tables.down)));
    }

    fn number(self, launch: &mut Launch) {
        if let Some(numbers) = self.numbers {
            launch.set("NUMBERS", true).bind("numbers", numbers);
        }
    }
}

/// How gate and up become an expert's inner values.
#[derive(Clone, Copy)]
pub(super) struct Join {
    gating: Gating,
    activation: Activation,
    biases: Option<Biases>,
    chosen: usize,
    inner: usize,
}

impl Join {
    /// `None` if it is plain, as every gated product's is.
    pub fn of(stack: &ExpertStack, biases: Option<Biases>, chosen: usize, inner: usize) -> Option<Self> {
        let &ExpertStack { gating, activation, .. } = stack;
        let is_extended = IS_NATIVE && (gating != Gating::Plain || biases.is_some());
        is_extended.then_some(Self { gating, activation, biases, chosen, inner })
    }

    /// The function that its kernels call `activate`.
    pub fn activation(self) -> Activation {
        if let Gating::SoftCapped { .. } = self.gating { Activation::Tanh } else { self.activation }
    }

    /// Whether every launch of the `stack`'s products can bind the biases.
    pub fn fits(self, target: &Target, stack: &[Product; 2]) -> bool {
        let Some(biases) = self.biases else { return true };
        let has_lattice = stack.iter().any(|product| product.segments[0].layout.format.lattice().is_some());
        // The matrix units' product also reads its input's factors.
        let more = [biases.numbers.is_some(), has_lattice, target.matrix_side.is_some()];
        BIASED_BUFFERS + more.map(usize::from).iter().sum::<usize>() <= target.buffers
    }

    /// What `gating.wgsl` needs.
    pub fn define(self, launch: &mut Launch) {
        launch.set("GATING", true).set("CHOSEN", self.chosen).set("INNER", self.inner);
        launch.set(activation_name(self.activation()), true);
        match self.gating {
            Gating::Plain => &mut *launch,
            // WGSL cannot name infinity.
            Gating::Clamped { limit, alpha } => {
                launch.set("CLAMPED", true).set("LIMIT", limit.min(f32::MAX)).set("ALPHA", alpha)
            }
            Gating::SoftCapped { gate, up } => {
                launch.set("CAPPED", true).set("GATE_CAP", gate).set("UP_CAP", up)
            }
        };
        if let Some(biases) = self.biases {
            launch.bind("gate_bias", table(biases.tables.gate)).bind("up_bias", table(biases.tables.up));
            biases.number(launch.set("BIASED", true));
        }
    }
}
