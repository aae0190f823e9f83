//! The `--json` document, and the objects that several commands put in theirs.

use serde_json::{Value, json};
use surefoot_core::{DeviceInfo, Problem, Result};

use crate::console;

/// Prints the command's one document.
pub fn print(document: &Value) -> Result<()> {
    console::println(inert(&document.to_string()))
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

pub fn device(device: &DeviceInfo) -> Value {
    json!({ "id": device.id, "name": device.name, "kind": device.kind.name(), "kernels": device.kernels })
}

pub fn problem(problem: &Problem) -> Value {
    json!({ "what": problem.what(), "why": problem.why(), "fix": problem.fix() })
}
