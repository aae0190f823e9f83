//! The rows that the program of an image's steps is given. It reads them as it would a table in a file.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use surefoot_core::{Error, FileTable, GivenRows, Graph, Lookup, Result};
use surefoot_models::Tower;

/// Has the rows of the next step, whatever its tokens are.
#[derive(Debug)]
pub struct Slot {
    width: usize,
    rows: Mutex<Vec<f32>>,
}

impl Slot {
    fn new(width: usize) -> Arc<Self> {
        Arc::new(Self { width, rows: Mutex::default() })
    }

    pub fn rows(&self) -> MutexGuard<'_, Vec<f32>> {
        self.rows.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Lookup for Slot {
    fn name(&self) -> &str {
        "an image's rows"
    }

    fn bytes(&self) -> u64 {
        0
    }

    fn width(&self) -> usize {
        self.width
    }

    fn span(&self) -> usize {
        1
    }

    fn read(&self, _: &[u32], rows: &mut [f32]) -> Result<()> {
        let own = self.rows();
        let wrong = || Error::internal("cannot run an image's step", "it was given other rows");
        (own.len() == rows.len()).then(|| rows.copy_from_slice(&own)).ok_or_else(wrong)
    }
}

/// As [`GivenRows`] has them.
#[derive(Clone)]
pub struct Given {
    pub is_text: Arc<Slot>,
    pub embeddings: Arc<Slot>,
    pub angles: Option<Arc<Slot>>,
}

impl Given {
    pub fn new(tower: &Tower) -> Self {
        Self {
            is_text: Slot::new(1),
            embeddings: Slot::new(tower.width()),
            angles: tower.rotary_dim().map(Slot::new),
        }
    }

    /// The model's `graph`, reading these.
    pub fn join(&self, graph: &Graph, tower: &Tower) -> Graph {
        let table = |slot: &Arc<Slot>| FileTable(Arc::clone(slot) as _);
        graph.with_given_rows(&GivenRows {
            is_text: table(&self.is_text),
            embeddings: table(&self.embeddings),
            angles: self.angles.as_ref().map(table),
            sees_ahead: tower.sees_ahead(),
        })
    }
}
