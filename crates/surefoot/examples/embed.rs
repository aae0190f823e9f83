//! An app that only embeds: `embed MODEL TEXT TEXT` prints how alike the two texts are.

use surefoot::{EmbedOptions, Embedder};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, first, second] = arguments.as_slice() else {
        return Err("give a model and two texts".into());
    };
    let vectors = Embedder::load(model)?.embed(&[first, second], &EmbedOptions::new().normalize(true))?;
    println!("{:.4}", vectors[0].iter().zip(&vectors[1]).map(|(a, b)| a * b).sum::<f32>());
    Ok(())
}
