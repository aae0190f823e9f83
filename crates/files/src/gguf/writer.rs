//! Writes the header of a GGUF file. The tensors' data follows it, in order, each padded with zeros.

use surefoot_core::Format;

use super::{DEFAULT_ALIGNMENT, MAGIC, Scalar, Value};

const VERSION: u32 = 3;

/// A tensor that is yet to be written.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Such as `blk.3.attn_q.weight`.
    pub name: String,
    /// Outermost side first. The last is a whole number of blocks.
    pub shape: Vec<usize>,
    /// How it will be stored.
    pub format: Format,
}

impl Entry {
    /// The size of its data, without padding.
    pub fn bytes(&self) -> u64 {
        let values: u64 = self.shape.iter().map(|&side| side as u64).product();
        values / self.format.block_len() as u64 * self.format.block_bytes() as u64
    }

    /// The zeros that follow its data.
    pub fn padding(&self) -> u64 {
        self.bytes().next_multiple_of(DEFAULT_ALIGNMENT) - self.bytes()
    }
}

/// Everything before the first tensor's data. `keys` must not set `general.alignment`.
pub fn header(keys: &[(&str, &Value)], tensors: &[Entry]) -> Vec<u8> {
    let mut bytes = MAGIC.to_vec();
    VERSION.encode(&mut bytes);
    (tensors.len() as u64).encode(&mut bytes);
    (keys.len() as u64).encode(&mut bytes);
    for (key, value) in keys {
        key.encode(&mut bytes);
        (value.kind() as u32).encode(&mut bytes);
        bytes.extend(value.bytes());
    }
    let mut offset = 0;
    for tensor in tensors {
        tensor.name.as_str().encode(&mut bytes);
        (tensor.shape.len() as u32).encode(&mut bytes);
        tensor.shape.iter().rev().for_each(|&side| (side as u64).encode(&mut bytes));
        tensor.format.ggml_type().encode(&mut bytes);
        offset.encode(&mut bytes);
        offset += tensor.bytes() + tensor.padding();
    }
    bytes.resize(bytes.len().next_multiple_of(DEFAULT_ALIGNMENT as usize), 0);
    bytes
}
