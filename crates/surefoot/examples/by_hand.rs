//! A transformer from tensors: run whole, run one layer, and saved for other programs.

use surefoot::{DType, Device, Form, Tensor, Transformer, TransformerConfig};

/// Saves it to the folder `tiny-classic`.
pub fn main() -> surefoot::Result<()> {
    let device = Device::open("auto")?;
    let mut config = TransformerConfig::tiny(Form::Classic);
    config.layers = 3;
    let mut weights = vec![];
    for (seed, (name, shape)) in (0..).zip(config.weights()?) {
        weights.push((name, Tensor::random(&shape, seed, DType::F32, &device)?.mul(0.2)?));
    }
    let model = Transformer::new(&config, weights, &device)?;
    let hidden = model.forward_layer(1, &Tensor::random(&[5, config.hidden], 7, DType::F32, &device)?)?;
    model.save("tiny-classic")?;
    let logits = Transformer::load("tiny-classic", &device)?.forward(&[[1, 2, 3]])?;
    println!("One layer gives {hidden:?}, and the whole {logits:?}");
    Ok(())
}
