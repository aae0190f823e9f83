//! JSON Lines: an object on each line.

use serde_json::{Map, Value, json};
use surefoot_core::Result;

use super::text::TextFile;
use super::{DEFAULT_COLUMN, Fault, Sink, find_column};

pub fn read(file: &TextFile, column: Option<&str>, sink: &mut Sink) -> Result<(), Fault> {
    let (mut lines, mut column) = (file.lines(), column.map(str::to_owned));
    while let Some(record) = lines.next()? {
        let (line, record) = (lines.number, record.trim());
        if record.is_empty() {
            sink.blank(line, None);
            continue;
        }
        let on_line = |fault: Fault| fault.on_line(line);
        match serde_json::from_str(record) {
            Ok(Value::Object(object)) => {
                let text = text(object, &mut column).map_err(on_line)?;
                // The line itself is kept, since parsing may round its numbers.
                sink.row(line, text, || record.to_owned())?;
            }
            Ok(Value::String(text)) => {
                sink.row(line, text.clone(), || json!({ DEFAULT_COLUMN: text }).to_string())?
            }
            other => {
                let detail =
                    other.err().map(|error| format!(" (it breaks off at column {})", error.column()));
                let fix = match record.starts_with('[') {
                    true => "Put one object on each line, as `jq -c '.[]'` does with a list.",
                    false => "Mend it, with one whole object on each line.",
                };
                return Err(Fault::new(
                    format!("line {line} is not a JSON object{}", detail.unwrap_or_default()),
                    fix,
                ));
            }
        }
    }
    Ok(())
}

/// The first row settles `column`, if none was named.
fn text(mut object: Map<String, Value>, column: &mut Option<String>) -> Result<String, Fault> {
    let keys: Vec<_> = object.keys().cloned().collect();
    // A lone key that holds no string is more likely a row that lacks its text than a column of texts.
    let lacks_string = !object.values().any(Value::is_string);
    let key = &keys[find_column(&keys, column.as_deref().or(lacks_string.then_some(DEFAULT_COLUMN)))?];
    column.get_or_insert_with(|| key.clone());
    match object.remove(key).unwrap_or_default() {
        Value::String(text) => Ok(text),
        Value::Null => Ok(String::new()),
        Value::Number(number) => Ok(number.to_string()),
        _ => Err(Fault::new(format!("{key:?} is not a text"), "Name a column of texts with --column.")),
    }
}
