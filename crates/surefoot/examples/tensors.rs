//! Tensors on the best device: a small network layer, saved to a file and read back.

use surefoot::{DType, Device, Tensor};

/// Prints the layer's output.
pub fn main() -> surefoot::Result<()> {
    let device = Device::open("auto")?;
    let x = Tensor::random(&[4, 8], 1, DType::F32, &device)?;
    let weight = Tensor::random(&[3, 8], 2, DType::F32, &device)?;
    let bias = Tensor::from_slice(&[0.1_f32, 0.2, 0.3], &[3], &device)?;
    let y = x.matmul(&weight.transpose(0, 1)?)?.add(&bias)?.gelu()?.softmax(1)?;

    let path = std::env::temp_dir().join(format!("surefoot-example-{}.safetensors", std::process::id()));
    surefoot::save_safetensors(&path, [("y", &y.cast(DType::BF16)?)])?;
    let saved = surefoot::load_safetensors(&path, &device)?;
    std::fs::remove_file(path).ok();
    println!("{:?} has rows that sum to {:.1?}", saved["y"], saved["y"].sum(1)?.to_vec::<f32>()?);
    Ok(())
}
