//! Parses the header of one GGUF file. Every length is checked against its limit and against the
//! file's size before anything is allocated for it.

use surefoot_core::Result;

use super::{DEFAULT_ALIGNMENT, MAGIC, Metadata, Value, ValueType, types};
use crate::StoredTensor;
use crate::message::{cannot_read, check_limit, damaged, quoted};
use crate::source::Source;

/// Bytes before the tensors' data. Vocabularies of 260,000 tokens take about a quarter of this.
const MOST_HEADER_BYTES: u64 = 64 << 20;
const MOST_KEYS: u64 = 4096;
pub(super) const MOST_TENSORS: u64 = 65_536;
/// Bytes in a key or in a tensor's name.
const MOST_NAME_BYTES: u64 = 256;
const MOST_ARRAY_ITEMS: u64 = 1 << 22;
/// Levels of arrays within arrays.
const MOST_NESTING: u64 = 4;
const MOST_DIMENSIONS: u64 = 4;
const READ_AHEAD: u64 = 64 << 10;

/// Reads a file from its start, a piece at a time.
struct Cursor<'a> {
    source: &'a Source,
    position: u64,
    buffer: Vec<u8>,
    /// How much of `buffer` lies before `position`.
    used: usize,
    /// Whether the header ran past the end of the file.
    starved: bool,
}

impl<'a> Cursor<'a> {
    fn new(source: &'a Source) -> Self {
        Self { source, position: 0, buffer: vec![], used: 0, starved: false }
    }

    fn within(&self, what: &str, found: u64, limit: u64) -> Result<u64> {
        check_limit(self.source.name(), what, found, limit)
    }

    /// Refuses a header that has no room for `len` more bytes.
    fn expect(&mut self, len: u64) -> Result<()> {
        let end =
            self.within("the header's size in bytes", self.position.saturating_add(len), MOST_HEADER_BYTES)?;
        self.starved = end > self.source.len();
        self.source.require_len(end)
    }

    /// Fills `bytes` with the next ones, which [`Self::expect`] has found to be there.
    fn fill(&mut self, mut bytes: &mut [u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.used == self.buffer.len() {
                self.buffer.resize(READ_AHEAD.min(self.source.len() - self.position) as usize, 0);
                self.source.read_at(self.position, &mut self.buffer)?;
                self.used = 0;
            }
            let len = bytes.len().min(self.buffer.len() - self.used);
            bytes[..len].copy_from_slice(&self.buffer[self.used..][..len]);
            bytes = &mut bytes[len..];
            (self.used, self.position) = (self.used + len, self.position + len as u64);
        }
        Ok(())
    }

    fn append(&mut self, len: u64, bytes: &mut Vec<u8>) -> Result<()> {
        self.expect(len)?;
        let start = bytes.len();
        bytes.resize(start + len as usize, 0);
        self.fill(&mut bytes[start..])
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.expect(N as u64)?;
        let mut bytes = [0; N];
        self.fill(&mut bytes).and(Ok(bytes))
    }

    fn u32(&mut self) -> Result<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.take().map(u64::from_le_bytes)
    }

    fn count(&mut self, what: &str, limit: u64) -> Result<u64> {
        let count = self.u64()?;
        self.within(what, count, limit)
    }

    fn name(&mut self) -> Result<String> {
        let (len, mut bytes) = (self.count("the length of a name", MOST_NAME_BYTES)?, vec![]);
        self.append(len, &mut bytes)?;
        String::from_utf8(bytes).map_err(|_| damaged(self.source.name(), "a name in it is not UTF-8"))
    }

    fn kind(&mut self) -> Result<ValueType> {
        let code = self.u32()?;
        ValueType::from_code(code)
            .ok_or_else(|| damaged(self.source.name(), format!("a value in it has the unknown type {code}")))
    }

    /// Appends `count` values of one type as they are encoded.
    fn values(&mut self, kind: ValueType, count: u64, depth: u64, bytes: &mut Vec<u8>) -> Result<()> {
        if let Some(size) = kind.size() {
            return self.append(count * size as u64, bytes);
        }
        self.expect(count * 8)?;
        for _ in 0..count {
            if kind == ValueType::String {
                let len = self.u64()?;
                bytes.extend(len.to_le_bytes());
                self.append(len, bytes)?;
            } else {
                self.within("the depth of its arrays", depth + 1, MOST_NESTING)?;
                let (kind, count) = (self.kind()?, self.count("the length of an array", MOST_ARRAY_ITEMS)?);
                bytes.extend((kind as u32).to_le_bytes());
                bytes.extend(count.to_le_bytes());
                self.values(kind, count, depth + 1, bytes)?;
            }
        }
        Ok(())
    }

    fn check_version(&mut self) -> Result<()> {
        let refuse = |why: &str, fix| Err(cannot_read(self.source.name(), why, fix));
        let convert = "Convert the model again with a current llama.cpp, or use its safetensors.";
        if self.take()? != MAGIC {
            return refuse("it does not start with \"GGUF\"", "Check that it is the file that you meant.");
        }
        match self.u32()? {
            2 | 3 => Ok(()),
            version if matches!(version.swap_bytes(), 1..=3) => {
                refuse("it is big-endian, and only little-endian GGUF is supported", convert)
            }
            version => refuse(&format!("it is GGUF version {version}; 2 and 3 are supported"), convert),
        }
    }

    fn metadata(&mut self, keys: u64) -> Result<Metadata> {
        let mut metadata = Metadata::new(self.source.name());
        for _ in 0..keys {
            let (key, kind, mut bytes) = (self.name()?, self.kind()?, vec![]);
            self.values(kind, 1, 0, &mut bytes)?;
            if metadata.insert(key.as_str(), Value { kind, bytes }).is_some() {
                return Err(damaged(self.source.name(), format!("it has the key {} twice", quoted(&key))));
            }
        }
        Ok(metadata)
    }

    /// A tensor's name, shape, type and offset within the data.
    fn tensor(&mut self) -> Result<(String, Vec<usize>, u32, u64)> {
        let (name, dimensions) = (self.name()?, self.u32()?);
        let mut shape = vec![];
        for _ in 0..self.within("the number of a tensor's dimensions", dimensions.into(), MOST_DIMENSIONS)? {
            shape.insert(0, self.count("a side of a tensor", u32::MAX.into())? as usize);
        }
        Ok((name, shape, self.u32()?, self.u64()?))
    }
}

/// The keys and the tensors of one file. Does not check that the tensors' data is there.
pub(super) fn parse(source: &Source) -> Result<(Metadata, Vec<StoredTensor>)> {
    read(&mut Cursor::new(source))
}

/// Whether `source` holds all of a header, or else only the start of one.
pub(super) fn is_whole(source: &Source) -> Result<bool> {
    let mut cursor = Cursor::new(source);
    read(&mut cursor).map(|_| true).or_else(|error| if cursor.starved { Ok(false) } else { Err(error) })
}

fn read(cursor: &mut Cursor) -> Result<(Metadata, Vec<StoredTensor>)> {
    let source = cursor.source;
    cursor.check_version()?;
    let tensors = cursor.count("the number of its tensors", MOST_TENSORS)?;
    let keys = cursor.count("the number of its keys", MOST_KEYS)?;
    let metadata = cursor.metadata(keys)?;
    let entries = (0..tensors).map(|_| cursor.tensor()).collect::<Result<Vec<_>>>()?;

    let alignment = metadata.integer::<u32>("general.alignment")?.map_or(DEFAULT_ALIGNMENT, u64::from);
    if !alignment.is_power_of_two() {
        return Err(damaged(source.name(), format!("its alignment of {alignment} is not a power of two")));
    }
    let data = cursor.position.next_multiple_of(alignment);
    let tensors = entries.into_iter().map(|(name, shape, code, offset)| {
        let start = data.checked_add(offset).filter(|start| start.is_multiple_of(alignment));
        let start =
            start.ok_or_else(|| damaged(source.name(), format!("{} has a bad offset", quoted(&name))))?;
        StoredTensor::new(name, shape, types::format(code), source.clone(), start)
    });
    Ok((metadata, tensors.collect::<Result<_>>()?))
}
