//! Gated DeltaNet.

use surefoot_core::{DeltaTables, Result, Value};

use super::Decoder;
use crate::parameter::Part;
use crate::spec::DeltaNet;

impl Decoder<'_> {
    /// As far as its output projection.
    pub(super) fn delta_net(&mut self, x: Value, net: &DeltaNet) -> Result<Value> {
        let mut inputs = [x; 4];
        for (input, part) in
            inputs.iter_mut().zip([Part::DeltaInput, Part::DeltaGate, Part::Decay, Part::Strength])
        {
            *input = self.linear(x, part, false)?;
        }
        let tables = DeltaTables::new(
            self.weight(Part::Convolution)?,
            self.weight(Part::DecayBias)?,
            self.weight(Part::DecayScale)?,
            self.norm_weights(net.norm, Part::DeltaNorm)?,
        );
        self.graph.delta_net_with(inputs, net.state, tables, net.order, net.gate)
    }
}
