//! Writes a safetensors file again, with some of its values changed.

use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use surefoot_core::{Error, Result};

use crate::safetensors::{float_format, header};
use crate::source::Source;

/// Values converted at a time.
const PIECE_VALUES: usize = 1 << 20;

/// Changes whole rows of a tensor, given the index of the first.
pub type Change<'a> = Box<dyn Fn(usize, &mut [f32]) + 'a>;

/// Hands `sink` a file with the tensors of `source`, in their own types or, if it `widens`, with every float in F32.
/// `change_of` is asked about each by its name. Gives the bytes of the tensors.
pub fn rewrite<'a>(
    (source, widens): (&Source, bool),
    change_of: impl Fn(&str) -> Option<Change<'a>>,
    mut sink: impl FnMut(&[u8]) -> Result<()>,
) -> Result<u64> {
    let (old, start) = header(source)?;
    let mut tensors = Vec::from_iter(old.tensors());
    tensors.sort_by_key(|(_, info)| info.data_offsets);
    let mut end = 0;
    let mut place = |info: &TensorInfo| {
        let is_widened = widens && matches!(info.dtype, Dtype::F16 | Dtype::BF16);
        let first = end;
        end += (info.data_offsets.1 - info.data_offsets.0) << u8::from(is_widened);
        let dtype = if is_widened { Dtype::F32 } else { info.dtype };
        TensorInfo { dtype, shape: info.shape.clone(), data_offsets: (first, end) }
    };
    let placed = Vec::from_iter(tensors.iter().map(|(name, info)| (name.clone(), place(info))));
    let unwritable = |why: String| Error::internal("cannot write a safetensors header", why);
    let new =
        Metadata::new(old.metadata().clone(), placed.clone()).map_err(|it| unwritable(it.to_string()))?;
    let mut text = serde_json::to_vec(&new).map_err(|it| unwritable(it.to_string()))?;
    text.resize(text.len().next_multiple_of(8), b' ');
    sink(&[&(text.len() as u64).to_le_bytes()[..], &text].concat())?;

    let (mut bytes, mut values) = (vec![], vec![]);
    for ((name, old), (_, new)) in tensors.iter().zip(&placed) {
        let (change, cols) = (change_of(name), old.shape.last().map_or(1, |&cols| cols.max(1)));
        let formats = float_format(old.dtype).zip(float_format(new.dtype));
        let formats = formats.filter(|(from, to)| from != to || change.is_some());
        let (rows, row_bytes) =
            (PIECE_VALUES.div_ceil(cols), formats.map_or(1, |(from, _)| from.block_bytes()) * cols);
        let (first, last) = old.data_offsets;
        for (at, row) in (first..last).step_by(rows * row_bytes).zip((0..).step_by(rows)) {
            bytes.resize((rows * row_bytes).min(last - at), 0);
            source.read_at(start + at as u64, &mut bytes)?;
            if let Some((from, to)) = formats {
                values.resize(bytes.len() / from.block_bytes(), 0.0);
                from.decode(&bytes, &mut values)?;
                change.iter().for_each(|change| change(row, &mut values));
                bytes.resize(values.len() * to.block_bytes(), 0);
                to.encode(&values, &mut bytes)?;
            }
            sink(&bytes)?;
        }
    }
    Ok(end as u64)
}
