//! Eager tensors on any device. Internal to Surefoot: use the `surefoot` crate, which shows what is not hidden here.

#![forbid(unsafe_code)]

mod device;
mod kernel;
mod quantized;
mod sampler;
mod tensor;

pub use device::Device;
pub use kernel::{Kernel, forward};
pub use quantized::{Quantized, QuantizedMatrix, Scheme};
pub use sampler::{Strategy, sample};
use surefoot_core::array::DType;
use surefoot_core::{DeviceKind, Error, ErrorKind, Result};
use surefoot_devices::PassedOver;
pub use tensor::{Conv2d, Element, Operand, Tensor, load_safetensors, serialize, split_mix};
#[cfg(not(target_family = "wasm"))]
pub use tensor::{io_error, replace_file, save_safetensors};
