//! Shows a reply as it comes, and then how it went.

use surefoot::{Event, FinishReason, Reply, Result};

use crate::console::{self, Stream, Style};

/// Prints the text to its end, and ends its last line. A pipe or a file gets it exactly.
pub fn stream(mut reply: surefoot::Stream) -> Result<Reply> {
    let mut line_is_open = false;
    let mut print = |text: &str, shown: &str| {
        line_is_open = !text.ends_with('\n');
        console::print(shown)
    };
    // An error ends the pieces, and `finish` gives it again.
    if Stream::Out.has_colour() {
        let mut was_thinking = false;
        while let Some(Ok(event)) = reply.next_event() {
            match event {
                Event::Reasoning(text) => {
                    was_thinking = true;
                    print(&text, &Stream::Out.paint(Style::Dim, &text))?;
                }
                Event::Answer(text) => {
                    let gap = if std::mem::take(&mut was_thinking) { "\n\n" } else { "" };
                    print(&text, &format!("{gap}{}", console::inert(&text)))?;
                }
                _ => {}
            }
        }
    } else {
        // Here the model's own marks tell its thinking from its answer.
        while let Some(Ok(text)) = reply.next() {
            print(
                &text,
                &if Stream::Out.is_terminal() { console::inert(&text) } else { text.as_str().into() },
            )?;
        }
    }
    if line_is_open {
        console::print("\n")?;
    }
    reply.finish()
}

/// Tells the speed, and whether the reply was cut short.
pub fn report(reply: &Reply, context: usize) {
    let speed = |rate: Option<f64>| rate.map(|rate| format!(" at {rate:.1}/s")).unwrap_or_default();
    let cached = reply.cached_tokens();
    let cached = if cached > 0 { format!(" ({cached} cached)") } else { String::new() };
    let ending = match reply.finish_reason() {
        FinishReason::Length => ", cut at --max-tokens",
        FinishReason::Cancelled => ", stopped",
        _ => "",
    };
    let (accepted, drafted) = (reply.accepted(), reply.drafted());
    let drafts =
        if drafted > 0 { format!(" ({accepted} of {drafted} drafts accepted)") } else { String::new() };
    console::note(format!(
        "tokens: prompt {}{cached}{}, reply {}{}{drafts}{ending}",
        reply.prompt_tokens().len(),
        speed(reply.prefill_rate()),
        reply.tokens().len(),
        speed(reply.decode_rate()),
    ));
    if reply.finish_reason() == FinishReason::Context {
        tracing::warn!("the reply was cut short: the context of {context} tokens is full.");
    }
}
