//! Tables that stay in their files, of which the host reads a few rows for each token.

use std::fmt::Debug;
use std::sync::Arc;

use crate::Result;

/// Stands for the tokens before a sequence's first.
pub const NO_TOKEN: u32 = u32::MAX;

/// Gives a row of values for a token and those just before it.
pub trait Lookup: Debug + Send + Sync {
    /// What it is, in words.
    fn name(&self) -> &str;

    /// Its size in the file.
    fn bytes(&self) -> u64;

    /// Values in a row.
    fn width(&self) -> usize;

    /// How many tokens decide a row, its own included.
    fn span(&self) -> usize;

    /// Fills `rows`, for each of which `tokens` has a [span](Self::span), oldest first.
    fn read(&self, tokens: &[u32], rows: &mut [f32]) -> Result<()>;
}

/// The table of an [`Op::Lookup`](super::Op::Lookup). Two are equal if they are the same one.
#[derive(Clone, Debug)]
pub struct FileTable(pub Arc<dyn Lookup>);

impl PartialEq for FileTable {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
