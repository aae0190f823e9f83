//! Streams an answer: `cargo run --release -p surefoot --example ask [MODEL]`.
fn main() -> surefoot::Result<()> {
    let name = std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let (model, options) = (surefoot::Model::load(name)?, surefoot::Options::new().max_tokens(200));
    for text in model.stream(&[surefoot::Message::user("Why is the sky blue?")], &options)? {
        print!("{}", text?);
    }
    Ok(())
}
