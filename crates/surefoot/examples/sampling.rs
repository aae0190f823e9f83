//! Tokens from logits, by three strategies.

use surefoot::{Device, Strategy, Tensor, sample};

/// Prints eight draws of each.
pub fn main() -> surefoot::Result<()> {
    let logits = Tensor::from_slice(&[0.0, 2.0, 1.5, f32::NEG_INFINITY], &[4], &Device::open("auto")?)?;
    for strategy in [Strategy::greedy(), Strategy::random(1.0, 7), Strategy::random(2.0, 7).top_k(2)] {
        println!("{:?}", sample(&logits.broadcast(&[8, 4])?, &strategy)?);
    }
    Ok(())
}
