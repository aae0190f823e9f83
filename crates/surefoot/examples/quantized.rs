//! A matrix in eight bits and in four, multiplied as it is.

use surefoot::{DType, Device, Format, Scheme, Tensor};

/// Prints each scheme's size and error.
pub fn main() -> surefoot::Result<()> {
    let device = Device::open("auto")?;
    let weight = Tensor::random(&[64, 256], 1, DType::F32, &device)?.div(16.0)?;
    let x = Tensor::random(&[256], 2, DType::F32, &device)?;
    let exact = weight.matmul(&x)?;
    for scheme in
        [Scheme::Int8Symmetric, Scheme::Int8ZeroPoint, Scheme::Int4Packed, Scheme::Blocks(Format::Q4_K)]
    {
        let quantized = weight.quantize(scheme)?;
        let error = x.matmul_quantized(&quantized.to_matrix(&device)?)?.sub(&exact)?;
        let spread = error.mul(&error)?.mean(0)?.sqrt()?.to_vec::<f32>()?[0];
        println!("{scheme:?}: {} bytes, and products are off by {spread:.3}", quantized.as_bytes().len());
    }
    Ok(())
}
