//! Surefoot's side of bench/embed.py.
//!
//! `time_embed MODEL DEVICE [QUANT [BATCH_TOKENS]]` reads a JSON list of texts from each line of standard
//! input. It answers with the seconds that embedding them took, as a float64, then a count of values as a
//! uint64, and then the vectors.

use std::io::{BufRead, Write};
use std::time::Instant;

use surefoot::{EmbedOptions, Embedder};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let mut builder = Embedder::builder(arguments.next().ok_or("give a model")?);
    builder = builder.device(arguments.next().ok_or("give a device")?);
    if let Some(quant) = arguments.next().filter(|quant| !quant.is_empty()) {
        builder = builder.quant(quant);
    }
    if let Some(tokens) = arguments.next() {
        builder = builder.batch_tokens(tokens.parse()?);
    }
    let (model, options) = (builder.load()?, EmbedOptions::new().truncate(true));
    for line in std::io::stdin().lock().lines() {
        let texts: Vec<String> = serde_json::from_str(&line?)?;
        let started = Instant::now();
        let vectors = model.embed(&texts, &options)?;
        let mut answer = started.elapsed().as_secs_f64().to_le_bytes().to_vec();
        answer.extend((vectors.as_flat().len() as u64).to_le_bytes());
        answer.extend(vectors.as_flat().iter().flat_map(|value| value.to_le_bytes()));
        std::io::stdout().write_all(&answer).and_then(|()| std::io::stdout().flush())?;
    }
    Ok(())
}
