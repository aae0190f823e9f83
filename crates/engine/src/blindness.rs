//! Why a model sees no images, for a caller that must know before it has a prompt.

use surefoot_core::{Problem, Result};
use surefoot_files::Location;
use surefoot_models::Checkpoint;

use crate::load_options::LoadOptions;
use crate::model::Model;
use crate::vision::no_tower;

impl LoadOptions {
    /// Why the model at `location` would see no images even if there were room for its tower. Only headers are read.
    pub fn blindness(&self, location: &Location) -> Result<Option<Problem>> {
        Ok(self.tower(location, &Checkpoint::open(location)?)?.err())
    }
}

impl Model {
    /// Why it sees no images, if it does not.
    pub fn blindness(&self) -> Option<Problem> {
        (!self.sees_images()).then(|| self.sight.as_ref().err().cloned().unwrap_or_else(no_tower))
    }
}
