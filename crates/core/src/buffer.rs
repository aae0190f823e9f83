//! Memory on a device, whose type only its back end knows.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use crate::{Error, Result};

/// A weight, a cache or an array on a device. Clones share it, and the last one to drop frees it.
#[derive(Clone)]
pub struct Buffer(Arc<dyn Any + Send + Sync>);

impl Buffer {
    /// Wraps a back end's own type.
    pub fn new(inner: impl Any + Send + Sync) -> Self {
        Self(Arc::new(inner))
    }

    /// The back end's own type again.
    pub fn get<T: Any + Send + Sync>(&self) -> Result<Arc<T>> {
        let why = "it belongs to another back end or has another role";
        Arc::clone(&self.0).downcast().map_err(|_| Error::internal("cannot use a buffer", why))
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Buffer")
    }
}
