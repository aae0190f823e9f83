//! Times square matrix products for bench/matmul.py: `time_matmul DEVICE f32|f16|bf16 SIDE PRODUCTS`.

use std::time::Instant;

use surefoot::{DType, Device, Tensor};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, device, dtype, side, products] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give a device, a type, a side and a count".into());
    };
    let (device, side, products) = (Device::open(device)?, side.parse()?, products.parse()?);
    let dtype = [DType::F32, DType::F16, DType::BF16]
        .into_iter()
        .find(|it| it.name() == dtype)
        .ok_or("no such type")?;
    let [a, b] = [1, 2].map(|seed| Tensor::random(&[side, side], seed, dtype, &device));
    let (a, b) = (a?, b?);
    // It times one round for each line of input, so that a peer can take turns with it.
    for _ in std::io::stdin().lines() {
        let start = Instant::now();
        (0..products).try_for_each(|_: usize| a.matmul(&b).map(drop))?;
        device.synchronize()?;
        println!("{}", start.elapsed().as_secs_f64());
    }
    Ok(())
}
