//! Lets a model call a function of this program's, and then answer with the result.
use surefoot::{Message, Model, Options, Tool, json};
pub(crate) fn main() -> surefoot::Result<()> {
    let model = Model::load("Qwen/Qwen3-0.6B")?;
    let city = json!({ "properties": { "city": { "type": "string" } }, "required": ["city"] });
    let weather = Tool::new("weather", "Gives the weather in a city now.", city)?.strict(true);
    let options = Options::new().tools([weather]).think(false).temperature(0.0).max_tokens(200);

    let mut messages = vec![Message::user("Do I need a coat in Oslo today?")];
    let reply = model.chat(&messages, &options)?;
    messages.push(Message::from(&reply));
    for call in reply.tool_calls() {
        println!("The model calls {} with {}", call.name, call.arguments);
        messages.push(Message::tool(&call.id, "3 °C, with sleet"));
    }
    println!("{}", model.chat(&messages, &options)?.answer());
    Ok(())
}
