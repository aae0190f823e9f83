//! What every kind of model knows of its place on a device.

use surefoot_core::{Bytes, Footprint, Limits, Problem};
use surefoot_devices::Opened;

use crate::sizing::{Layout, slot_bytes};

/// Where a model lies, and its sizes there.
pub struct Placement {
    /// The device, and those that were passed over.
    pub opened: Opened,
    /// All that loading warned of.
    pub warnings: Vec<Problem>,
    /// The memory that it takes on the device.
    pub footprint: Footprint,
    /// What a sequence and a step can hold.
    pub limits: Limits,
    /// The bytes in each of the limits' slots of recurrent state. The footprint counts them as cache.
    pub slot_bytes: u64,
    /// Token ids are below this.
    pub vocabulary: usize,
    /// Values in a row of the output.
    pub width: usize,
}

impl Placement {
    /// The devices that were passed over come first among the warnings.
    pub(crate) fn new(opened: Opened, layout: &Layout, warnings: Vec<Problem>) -> Self {
        let passed_over = opened.passed_over().iter().map(|passed| passed.problem().clone());
        Self {
            warnings: passed_over.chain(warnings).collect(),
            opened,
            footprint: layout.footprint,
            limits: layout.plan.limits().clone(),
            slot_bytes: slot_bytes(&layout.graph),
            vocabulary: layout.graph.vocabulary(),
            width: layout.graph.shape(layout.graph.output()).width,
        }
    }

    /// The bytes of all slots of recurrent state.
    pub fn state_bytes(&self) -> u64 {
        self.slot_bytes.saturating_mul(self.limits.state_slots as u64)
    }

    /// Its sizes, as a front announces them: `weights 2.7 GB, context 32768 (cache 1.1 GB, state 5 × 53 MB)`.
    pub fn sizes(&self) -> String {
        let pages = self.footprint.cache.saturating_sub(self.state_bytes());
        let parts = match self.limits.state_slots {
            0 if pages == 0 => String::new(),
            0 => format!(" (cache {})", Bytes(pages)),
            1 => format!(" (cache {}, state {})", Bytes(pages), Bytes(self.slot_bytes)),
            slots => format!(" (cache {}, state {slots} × {})", Bytes(pages), Bytes(self.slot_bytes)),
        };
        format!("weights {}, context {}{parts}", Bytes(self.footprint.weights), self.limits.context)
    }
}
