//! What every kind of model knows of its place on a device.

use surefoot_core::{Footprint, Limits, Problem};
use surefoot_devices::Opened;

use crate::sizing::Layout;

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
            vocabulary: layout.graph.vocabulary(),
            width: layout.graph.shape(layout.graph.output()).width,
        }
    }
}
