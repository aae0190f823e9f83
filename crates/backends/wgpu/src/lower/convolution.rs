//! Launches for the convolution: one for each buffer of its state, in any kind of step.

use surefoot_core::batch::NO_STATE;
use surefoot_core::{Convolution, Result, Value};

use super::{Lowering, Resource, Span, table};
use crate::layout::{CHANNEL_RUN, state_parts};

impl Lowering<'_> {
    pub(super) fn convolution(&mut self, op: &Convolution, output: Value) -> Result<()> {
        let (info, threads) = (self.graph().state(op.state), self.target.tuning.threads);
        let (cols, slots) = (info.plain_channels, self.plan.limits().state_slots);
        for (part, runs) in state_parts(self.target, info, slots)?.iter().enumerate() {
            let channels = CHANNEL_RUN * runs.start..cols.min(CHANNEL_RUN * runs.end);
            let mut launch = self.launch("convolution", threads, Span::Tokens);
            launch
                .spread(channels.len(), threads)
                .bind("input", self.value(op.input, Span::Tokens))
                .bind("weights", table(op.weights))
                .bind("state", Resource::State { index: op.state.index(), part })
                .bind("output", self.value(output, Span::Tokens))
                .set("NO_STATE", NO_STATE as usize)
                .set("COLS", cols)
                .set("CHANNELS", channels.len())
                .set("FIRST_CHANNEL", channels.start)
                .set("RUN", CHANNEL_RUN)
                .set("TAPS", self.graph().weight(op.weights).rows)
                .set("DILATION", op.dilation)
                .set("REACH", info.taps - 1);
            if let Some(dynamic) = op.dynamic {
                launch
                    .set("DYNAMIC_COLS", self.width(dynamic))
                    .bind("added", self.value(dynamic, Span::Tokens));
            }
            self.push(launch);
        }
        Ok(())
    }
}
