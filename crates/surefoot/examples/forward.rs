//! A pretrained model's logits, as a tensor on its device.

use surefoot::{DType, Model};

/// Prints the likeliest next token of two texts.
pub fn main() -> surefoot::Result<()> {
    let model =
        Model::builder("HuggingFaceTB/SmolLM2-135M-Instruct").device("auto").dtype(DType::F16).load()?;
    let sequences = [model.tokenize("The sky is")?, model.tokenize("One, two, three,")?];
    let logits = model.forward(&sequences)?;
    for (index, tokens) in sequences.iter().enumerate() {
        let last = logits.narrow(0, index, 1)?.narrow(1, tokens.len() - 1, 1)?;
        let next = surefoot::sample(&last, &surefoot::Strategy::greedy())?;
        println!("{logits:?} goes on with {:?}", model.detokenize(&next)?);
    }
    Ok(())
}
