//! The layer below tensors: upload, run one kernel, download.

use surefoot::{Device, Kernel};

/// Prints a row after RMSNorm.
pub fn main() -> surefoot::Result<()> {
    let device = Device::open("auto")?;
    let input = device.upload(&[1.0, -7.0, 5.0, 5.0], &[1, 4])?;
    let output = device.run(Kernel::RmsNorm { epsilon: 1e-6 }, &input)?;
    device.synchronize()?;
    println!("{device} gives {:.2?}, and is available: {}", device.download(&output)?, device.is_available());
    Ok(())
}
