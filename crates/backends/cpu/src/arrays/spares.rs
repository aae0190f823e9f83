//! Memory that arrays have given up. Using it again costs no page faults, which take longer than most ops.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use surefoot_core::Result;

use crate::memory::out_of_memory;

/// The system's allocator serves fewer words than this from memory that it keeps.
const LEAST_WORDS: usize = 4 << 10;
/// So many words may be kept beside any array, however small.
const SLACK: usize = 8 << 20;
const MOST_SPARES: usize = 1024;

/// The sizes are in words.
struct Spares {
    /// The oldest is first.
    kept: VecDeque<Vec<u64>>,
    kept_size: usize,
    in_use: usize,
    peak: usize,
}

impl Spares {
    /// Keeps no more than was once in use, and no more than a few times what is now: at last, nothing.
    fn trim(&mut self) {
        self.peak = if self.in_use == 0 { 0 } else { self.peak.max(self.in_use) };
        let most = (self.peak - self.in_use).min(self.in_use.saturating_mul(4)) + SLACK.min(self.peak);
        while self.kept.len() > MOST_SPARES || self.kept_size > most {
            self.kept_size -= self.kept.pop_front().map_or(self.kept_size, |spare| spare.len());
        }
    }
}

fn spares() -> MutexGuard<'static, Spares> {
    static SPARES: Mutex<Spares> =
        Mutex::new(Spares { kept: VecDeque::new(), kept_size: 0, in_use: 0, peak: 0 });
    SPARES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whole words, so that any type is aligned.
pub struct Words(Vec<u64>);

impl Words {
    /// At least `bytes`, which may hold anything.
    pub fn new(bytes: u64) -> Result<Self> {
        let refused = || out_of_memory("a tensor", bytes);
        let len = usize::try_from(bytes.div_ceil(8)).map_err(|_| refused())?;
        let mut spares = spares();
        let spare = spares.kept.iter().rposition(|spare| (len..=len + len / 4).contains(&spare.len()));
        let spare = spare.and_then(|at| spares.kept.remove(at));
        spares.kept_size -= spare.as_ref().map_or(0, Vec::len);
        let words = spare.map_or_else(|| bytemuck::try_zeroed_vec(len), Ok).map_err(|()| refused())?;
        spares.in_use += words.len();
        spares.trim();
        Ok(Self(words))
    }
}

impl Drop for Words {
    fn drop(&mut self) {
        let mut spares = spares();
        spares.in_use -= self.0.len();
        if self.0.len() >= LEAST_WORDS {
            spares.kept_size += self.0.len();
            spares.kept.push_back(std::mem::take(&mut self.0));
        }
        spares.trim();
    }
}

impl Deref for Words {
    type Target = [u64];

    fn deref(&self) -> &[u64] {
        &self.0
    }
}

impl DerefMut for Words {
    fn deref_mut(&mut self) -> &mut [u64] {
        &mut self.0
    }
}
