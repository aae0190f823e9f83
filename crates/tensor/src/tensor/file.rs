//! Tensors in safetensors files.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::{fs, io};

use safetensors::tensor::{Dtype, SafeTensors, TensorView};

use super::Tensor;
use crate::{DType, Device, Error, ErrorKind, Result};

const TYPES: [(DType, Dtype); 4] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F64, Dtype::F64),
];

/// The error for a failure in `doing` something to a file.
pub fn io_error(doing: &str, path: &Path, error: &io::Error) -> Error {
    let fix = "Check the path, its permissions and the free space.";
    Error::new(ErrorKind::Io, format!("cannot {doing} {}", path.display()), error.to_string(), fix)
}

/// Every tensor of a safetensors file, by name and on `device`. The file is read whole first.
pub fn load_safetensors(path: impl AsRef<Path>, device: &Device) -> Result<BTreeMap<String, Tensor>> {
    let path = path.as_ref();
    let what = format!("cannot read {}", path.display());
    let bytes = fs::read(path).map_err(|error| io_error("read", path, &error))?;
    let file = SafeTensors::deserialize(&bytes).map_err(|error| {
        let why =
            format!("its {} bytes are not a whole safetensors file ({:?})", bytes.len(), error.to_string());
        Error::new(ErrorKind::Serialization, &what, why, "Download or save it again.")
    })?;
    let load = |(name, view): (&str, TensorView<'_>)| {
        let &(dtype, _) = TYPES.iter().find(|it| it.1 == view.dtype()).ok_or_else(|| {
            let (actual, fix) =
                (format!("{} in {name:?}", view.dtype()), "Convert that tensor, or leave it out.");
            Error::mismatch(ErrorKind::Serialization, &what, "F32, F16, BF16 or F64", actual, fix)
        })?;
        Ok((name.to_owned(), Tensor::from_bytes(view.data(), view.shape(), dtype, device)?))
    };
    file.iter().map(load).collect()
}

/// The bytes of a safetensors file.
pub fn serialize<'a>(tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>) -> Result<Vec<u8>> {
    let refuse =
        |why: String| Error::new(ErrorKind::Serialization, "cannot save tensors", why, "Rename one.");
    let mut contents = BTreeMap::new();
    for (name, tensor) in tensors {
        let name = name.as_ref();
        if name == "__metadata__" || contents.insert(name.to_owned(), (tensor, tensor.to_bytes()?)).is_some()
        {
            return Err(refuse(format!("the name {name:?} is taken")));
        }
    }
    let views = contents.iter().map(|(name, (tensor, bytes))| {
        let dtype = TYPES.iter().find(|it| it.0 == tensor.dtype()).map_or(Dtype::F32, |it| it.1);
        Ok((name, TensorView::new(dtype, tensor.shape().to_vec(), bytes)?))
    });
    // transformers looks for this note of the row-major order.
    let notes = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let saved =
        views.collect::<Result<Vec<_>, _>>().and_then(|views| safetensors::serialize(views, Some(notes)));
    saved.map_err(|error| refuse(error.to_string()))
}

/// Writes a draft beside `path`, which takes its place only when it is whole and on the disk.
#[cfg(not(target_family = "wasm"))]
pub fn replace_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let mut draft = surefoot_files::draft::Draft::create(path)?;
        io::Write::write_all(&mut draft, bytes)?;
        draft.commit()
    };
    write().map_err(|error| io_error("write", path, &error))
}

/// Writes named tensors of any devices to a safetensors file. An old file is replaced whole, or not at all.
#[cfg(not(target_family = "wasm"))]
pub fn save_safetensors<'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>,
) -> Result<()> {
    replace_file(path.as_ref(), &serialize(tensors)?)
}
