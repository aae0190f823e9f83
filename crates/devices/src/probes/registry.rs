//! Back ends that the program brings itself.

use std::sync::{Arc, PoisonError, RwLock};

use surefoot_core::Backend;

static BACKENDS: RwLock<Vec<(String, Arc<dyn Backend>)>> = RwLock::new(Vec::new());

pub(crate) fn backends() -> Vec<Arc<dyn Backend>> {
    let backends = BACKENDS.read().unwrap_or_else(PoisonError::into_inner);
    backends.iter().map(|(_, backend)| Arc::clone(backend)).collect()
}

pub(crate) fn ids() -> Vec<String> {
    BACKENDS.read().unwrap_or_else(PoisonError::into_inner).iter().map(|(id, _)| id.clone()).collect()
}

/// Adds a back end unless its id is taken, and says whether it did.
pub(crate) fn add(id: String, backend: Arc<dyn Backend>) -> bool {
    let mut backends = BACKENDS.write().unwrap_or_else(PoisonError::into_inner);
    let is_new = backends.iter().all(|(other, _)| *other != id);
    backends.extend(is_new.then_some((id, backend)));
    is_new
}
