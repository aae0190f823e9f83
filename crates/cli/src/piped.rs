//! Text on standard input.

use std::io::{self, Read};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use surefoot::tools::{Bytes, decode_text};
use surefoot::{Error, ErrorKind, Result};

use crate::console;

/// Far more than any context holds.
pub const LIMIT: u64 = 8_000_000;

/// How long the input may stay open before the user is told what the command waits for.
const PATIENCE: Duration = Duration::from_secs(3);

fn refusal(why: String, fix: &str) -> Error {
    Error::new(ErrorKind::Input, "cannot read the piped text", why, fix)
}

/// All of standard input. `advice` is for a user who has been waiting for a while.
fn read(advice: &'static str) -> Result<Vec<u8>> {
    let (reading, ended) = mpsc::channel::<()>();
    let hint = move || {
        if ended.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            console::note(format!("waiting for standard input to end; {advice}"));
        }
    };
    // The hint is a courtesy, so it does not matter if its thread cannot start.
    let _ = std::thread::Builder::new().spawn(hint);
    let mut bytes = vec![];
    let read = io::stdin().take(LIMIT + 1).read_to_end(&mut bytes);
    drop(reading);
    if read.map_err(|error| refusal(error.to_string(), "Check what is piped in."))? as u64 > LIMIT {
        return Err(refusal(format!("it is larger than the limit of {}", Bytes(LIMIT)), "Shorten it."));
    }
    Ok(bytes)
}

/// Standard input as a prompt: in any of the usual encodings, and without the line end that closes it.
pub fn prompt() -> Result<String> {
    let bytes = read("if it has no text for the prompt, add < /dev/null")?;
    let text = decode_text(bytes).map_err(|why| refusal(why, "Pipe in UTF-8 text."))?;
    Ok(text.strip_suffix('\n').unwrap_or(&text).into())
}

/// Standard input, with any byte-order mark and its line ends as they are.
pub fn exact() -> Result<String> {
    String::from_utf8(read("end it with Ctrl-D, or give the text after MODEL")?).map_err(|error| {
        let why = format!("it is not UTF-8 from byte {} on", error.utf8_error().valid_up_to());
        refusal(why, "Pipe in UTF-8 text.")
    })
}
