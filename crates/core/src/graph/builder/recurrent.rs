//! Adds the ops that have state: Gated DeltaNet and the convolution.

use super::{GraphBuilder, LONGEST_SIDE, require};
use crate::{
    Convolution, DeltaGate, DeltaNet, DeltaTables, HeadOrder, Op, Result, Role, StateId, StateInfo, Value,
    WeightId,
};

impl GraphBuilder {
    /// See [`DeltaNet`]. Declares the state that it uses.
    pub fn delta_net(
        &mut self,
        values: [Value; 4],
        info: StateInfo,
        tables: DeltaTables,
        order: HeadOrder,
    ) -> Result<Value> {
        self.delta_net_with(values, info, tables, order, DeltaGate::Silu)
    }

    /// The same with any function of its gate.
    pub fn delta_net_with(
        &mut self,
        values @ [input, gate, decay, strength]: [Value; 4],
        info: StateInfo,
        tables: DeltaTables,
        order: HeadOrder,
        gate_function: DeltaGate,
    ) -> Result<Value> {
        let StateInfo { key_heads, key_dim, value_heads, value_dim, taps, .. } = info;
        let is_sized = [key_heads, key_dim, value_heads, value_dim, taps]
            .iter()
            .all(|size| (1..=LONGEST_SIDE).contains(size));
        require(is_sized && value_heads.is_multiple_of(key_heads), "delta net", || {
            format!(
                "{value_heads} value heads of {value_dim} cannot share {key_heads} key heads of {key_dim}"
            )
        })?;
        let widths = [info.channels(), value_heads * value_dim, value_heads, value_heads];
        for (value, wanted) in values.into_iter().zip(widths) {
            let width = self.per_token(value, "delta net")?;
            require(width == wanted, "delta net", || format!("an input is {width} wide, not {wanted}"))?;
        }
        self.check_table(tables.convolution, taps, info.channels())?;
        self.check_vector(tables.decay_bias, value_heads)?;
        self.check_vector(tables.decay_scale, value_heads)?;
        self.check_vector(tables.norm.gain, value_dim)?;
        require(tables.norm.is_plain_rms(), "delta net", || {
            "its norm is not an RMS norm without bias".to_owned()
        })?;
        self.states.push(info);
        let state = StateId(self.states.len() - 1);
        let op = DeltaNet { input, gate, decay, strength, state, tables, order, gate_function };
        Ok(self.push(Op::DeltaNet(op), self.shape(gate)))
    }

    /// See [`Convolution`]. Declares the state that it uses.
    pub fn convolution(
        &mut self,
        input: Value,
        weights: WeightId,
        dilation: usize,
        dynamic: Option<Value>,
    ) -> Result<Value> {
        let (channels, taps) =
            (self.per_token(input, "the convolution")?, self.weight(weights, Role::Table)?.rows);
        self.check_table(weights, taps, channels)?;
        let reach = (taps - 1).saturating_mul(dilation);
        require((1..=Convolution::LONGEST_REACH).contains(&reach), "the convolution", || {
            format!(
                "it would reach back {reach} positions, where 1 to {} are possible",
                Convolution::LONGEST_REACH
            )
        })?;
        if let Some(dynamic) = dynamic {
            let width = self.per_token(dynamic, "the convolution")?;
            require(
                width.is_multiple_of(taps) && channels.is_multiple_of(width / taps),
                "the convolution",
                || format!("{width} weights are not {taps} taps for equal runs of {channels} channels"),
            )?;
        }
        self.states.push(StateInfo::history(channels, reach));
        let op = Convolution { input, weights, dilation, dynamic, state: StateId(self.states.len() - 1) };
        Ok(self.push(Op::Convolution(op), self.shape(input)))
    }
}
