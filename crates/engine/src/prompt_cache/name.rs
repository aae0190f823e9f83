//! The names of blocks.

use std::fmt;

use sha2::{Digest, Sha256};
use surefoot_core::PAGE_TOKENS;

use crate::scheduler::Scope;
use crate::scheduler::store::Part;

pub type Hash = [u8; 32];

/// The start of a model's fingerprint, by which its blocks can be listed.
pub type ModelTag = [u8; 8];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    /// The last page of the tokens, in this table.
    Page(u16),
    /// The recurrent state after them.
    State,
    /// The [tokens themselves](super::format::Listing).
    Tokens,
}

/// As text, it is the name of the block's file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name {
    pub model: ModelTag,
    /// Of the whole fingerprint, the scope, and the tokens up to the block's end.
    pub hash: Hash,
    pub kind: Kind,
}

impl Name {
    /// The inverse of writing it. `None` for any other text.
    pub fn parse(text: &str) -> Option<Self> {
        let (stem, kind) = text.split_once('.')?;
        let (model, hash) = stem.split_once('-')?;
        let kind = match kind {
            "state" => Kind::State,
            "tokens" => Kind::Tokens,
            _ => Kind::Page(kind.strip_prefix("page")?.parse().ok()?),
        };
        Some(Self { model: from_hex(model)?, hash: from_hex(hash)?, kind })
            .filter(|it| it.to_string() == text)
    }
}

fn from_hex<const N: usize>(text: &str) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    for (index, byte) in bytes.iter_mut().enumerate() {
        *byte = u8::from_str_radix(text.get(2 * index..2 * index + 2)?, 16).ok()?;
    }
    Some(bytes)
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-", u64::from_be_bytes(self.model))?;
        self.hash
            .as_chunks()
            .0
            .iter()
            .try_for_each(|&half| write!(f, "{:032x}", u128::from_be_bytes(half)))?;
        match self.kind {
            Kind::Page(table) => write!(f, ".page{table}"),
            Kind::State => f.write_str(".state"),
            Kind::Tokens => f.write_str(".tokens"),
        }
    }
}

/// The hashes of a sequence's whole pages. Each is that of the one before it and of the page's tokens.
pub struct Chain {
    model: ModelTag,
    /// The first is that of no tokens.
    hashes: Vec<Hash>,
}

pub fn tag(model: &Hash) -> ModelTag {
    std::array::from_fn(|index| model[index])
}

impl Chain {
    pub fn new(model: &Hash, scope: Scope, tokens: &[u32]) -> Self {
        // The fingerprint covers what each adapter holds and their order, so an index stands for its content.
        let adapter = scope.adapter.map_or(0, |index| u64::from(index) + 1).to_le_bytes();
        let mut hash: Hash = Sha256::digest([&model[..], &adapter, &scope.salt].concat()).into();
        let mut hashes = vec![hash];
        for page in tokens.as_chunks::<PAGE_TOKENS>().0 {
            let tokens = page.map(u32::to_le_bytes);
            hash = Sha256::new_with_prefix(hash).chain_update(tokens.as_flattened()).finalize().into();
            hashes.push(hash);
        }
        Self { model: tag(model), hashes }
    }

    pub fn pages(&self) -> usize {
        self.hashes.len() - 1
    }

    /// That of the block that ends after so many `pages`.
    pub fn name(&self, pages: usize, kind: Kind) -> Name {
        Name { model: self.model, hash: self.hashes[pages], kind }
    }

    /// That of a part of the prefix of so many `pages`.
    pub fn name_part(&self, pages: usize, part: Part) -> Name {
        match part {
            Part::Page { table, index } => self.name(index + 1, Kind::Page(table as u16)),
            Part::State => self.name(pages, Kind::State),
        }
    }
}
