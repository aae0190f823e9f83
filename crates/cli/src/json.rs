//! The `--json` document, and the objects that several commands put in theirs.

use serde_json::Value;
pub use surefoot::devices::json::{inventory, merged, placement, problem, provenance, timings};
use surefoot::{Device, Result, Share};

use crate::console;

/// Prints the command's one document.
pub fn print(document: &Value) -> Result<()> {
    console::println(inert(&document.to_string()))
}

/// Prints `document` with the devices that made it, and those that were passed over.
pub fn print_from(device: &Device, shares: &[Share], document: Value) -> Result<()> {
    print(&merged(document, provenance(device, shares)))
}

/// The same JSON with DEL and the C1 controls escaped. JSON lets them stand, but a terminal acts on them.
pub fn inert(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() && !c.is_ascii_whitespace() {
            escaped += &format!("\\u{:04x}", c as u32)
        } else {
            escaped.push(c)
        }
    }
    escaped
}
