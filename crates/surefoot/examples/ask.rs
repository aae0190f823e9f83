//! Streams an answer from a model on Hugging Face, on the best device in the machine.
use surefoot::{Message, Model, Options};
pub(crate) fn main() -> surefoot::Result<()> {
    let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    for text in model.stream(&[Message::user("Why is the sky blue?")], &Options::new())? {
        print!("{}", text?);
    }
    Ok(())
}
