//! The files of the format "prompt cache 1", each of which holds one block. docs/prompt-cache.md lists their fields.

use std::io::{self, Read, Write};
use std::ops::RangeInclusive;

use surefoot_core::PAGE_TOKENS;
use twox_hash::XxHash64;

use crate::scheduler::{CacheSalt, Scope};

const MAGIC: &[u8; 24] = b"surefoot prompt cache 1\n";

/// The magic, the length of the content and its checksum.
pub(super) const HEADER_BYTES: u64 = MAGIC.len() as u64 + 16;

/// The name is part of it, so a file is of no use under another.
fn checksum(name: &str, content: &[u8]) -> [u8; 8] {
    XxHash64::oneshot(XxHash64::oneshot(0, name.as_bytes()), content).to_le_bytes()
}

/// Writes the file of this name.
pub fn write(mut file: impl Write, name: &str, content: &[u8]) -> io::Result<()> {
    file.write_all(&[&MAGIC[..], &(content.len() as u64).to_le_bytes(), &checksum(name, content)].concat())?;
    file.write_all(content)
}

/// The content of the file of this name, which must have one of these `lengths`.
///
/// A file that is damaged or of another version gives [`io::ErrorKind::InvalidData`].
pub fn read(mut file: impl Read, name: &str, lengths: RangeInclusive<usize>) -> io::Result<Vec<u8>> {
    let damaged = || io::Error::from(io::ErrorKind::InvalidData);
    let mut header = vec![];
    file.by_ref().take(HEADER_BYTES).read_to_end(&mut header)?;
    let (len, sum) = header.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk).ok_or_else(damaged)?;
    let len = usize::try_from(u64::from_le_bytes(*len)).ok();
    let len = len.filter(|len| lengths.contains(len)).ok_or_else(damaged)?;
    let mut content = vec![];
    content.try_reserve_exact(len)?;
    file.by_ref().take(len as u64).read_to_end(&mut content)?;
    let is_whole = content.len() == len && file.read(&mut [0])? == 0;
    if is_whole && sum == checksum(name, &content) { Ok(content) } else { Err(damaged()) }
}

/// The tokens of a stored prefix, by which it is restored before anybody has sent them.
#[derive(Debug, PartialEq, Eq)]
pub struct Listing {
    pub(super) scope: Scope,
    /// Whole pages.
    pub(super) tokens: Vec<u32>,
}

/// Stands for no adapter.
const NO_ADAPTER: u32 = u32::MAX;

impl Listing {
    /// The lengths that its bytes may have. No context is longer.
    pub const LENGTHS: RangeInclusive<usize> = 0..=64 << 20;

    /// The content of its file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let numbers = self.scope.adapter.iter().chain(&[NO_ADAPTER]).take(1).chain(&self.tokens);
        self.scope.salt.into_iter().chain(numbers.flat_map(|number| number.to_le_bytes())).collect()
    }

    /// The inverse of [`Listing::to_bytes`].
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&salt, rest): (&CacheSalt, _) = bytes.split_first_chunk()?;
        let ([adapter, tokens @ ..], []) = rest.as_chunks() else { return None };
        let adapter = Some(u32::from_le_bytes(*adapter)).filter(|&index| index != NO_ADAPTER);
        let tokens: Vec<_> = tokens.iter().copied().map(u32::from_le_bytes).collect();
        let is_whole = !tokens.is_empty() && tokens.len().is_multiple_of(PAGE_TOKENS);
        is_whole.then_some(Self { scope: Scope { adapter, salt }, tokens })
    }
}
