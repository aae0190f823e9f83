//! Adds Gated DeltaNet.

use super::{GraphBuilder, LONGEST_SIDE, require};
use crate::{DeltaNet, DeltaTables, HeadOrder, NormKind, Op, Result, Role, StateId, StateInfo, Value};

impl GraphBuilder {
    /// See [`DeltaNet`]. Declares the state that it uses.
    pub fn delta_net(
        &mut self,
        values @ [input, gate, decay, strength]: [Value; 4],
        info: StateInfo,
        tables: DeltaTables,
        order: HeadOrder,
    ) -> Result<Value> {
        let StateInfo { key_heads, key_dim, value_heads, value_dim, taps } = info;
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
        let convolution = self.weight(tables.convolution, Role::Table)?;
        require((convolution.rows, convolution.cols) == (taps, info.channels()), &convolution.name, || {
            format!(
                "it is {}×{}, where {taps}×{} is expected",
                convolution.rows,
                convolution.cols,
                info.channels()
            )
        })?;
        self.check_vector(tables.decay_bias, value_heads)?;
        self.check_vector(tables.decay_scale, value_heads)?;
        self.check_vector(tables.norm.gain, value_dim)?;
        require(tables.norm.kind == NormKind::Rms && tables.norm.bias.is_none(), "delta net", || {
            "its norm is not an RMS norm without bias".to_owned()
        })?;
        self.states.push(info);
        let state = StateId(self.states.len() - 1);
        let op = DeltaNet { input, gate, decay, strength, state, tables, order };
        Ok(self.push(Op::DeltaNet(op), self.shape(gate)))
    }
}
