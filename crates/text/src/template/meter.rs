//! Charges each operation of a template, before it runs, for about the bytes that it will read or make.
//!
//! Nothing is ever given back, so one budget bounds both memory and time. It grows with the conversation.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, Value};

use super::python::{self, refusal};

/// The names of the meter's own filters.
pub(super) const CHARGE: &str = "_charge";
pub(super) const UNCHANGED: &str = "_unchanged";
/// The operations that make text of their operands, and that assign to a namespace.
pub(super) const TEXT: &str = "~";
pub(super) const STORE: &str = "=";

/// What any template may spend, and what each byte of the conversation adds. Appending every message to one
/// string costs half the conversation's size for each message.
const BASE_BYTES: u64 = 16_000_000;
const BYTES_PER_INPUT_BYTE: u64 = 256;
/// The same for instructions, and for each value in the conversation.
const BASE_STEPS: u64 = 2_000_000;
const STEPS_PER_INPUT_VALUE: u64 = 5_000;

/// The charge for a value, besides its text.
const VALUE_BYTES: u64 = 8;
/// Scanning text takes no memory and little time, so this many bytes are charged as one.
const SCANNED_BYTES: u64 = 16;
const MOST_NESTING: u64 = 64;
/// In MiniJinja's units, of which a macro takes about five.
const MOST_RECURSION: usize = 200;

fn exhausted() -> Error {
    refusal("it goes past the limit on a template's memory and work")
}

/// All that is in a value, with whatever it holds twice counted twice.
#[derive(Clone, Copy, Default)]
struct Size {
    values: u64,
    text: u64,
    depth: u64,
    /// It holds something that can change or that refers to more than shows: a namespace, loop or macro.
    live: bool,
}

impl Size {
    fn of(value: &Value, most_values: u64) -> Result<Self, Error> {
        let mut size = Self::default();
        size.add(value, 0, most_values).map(|()| size)
    }

    fn add(&mut self, value: &Value, depth: u64, most_values: u64) -> Result<(), Error> {
        self.values += 1;
        self.text += length(value);
        self.depth = self.depth.max(depth);
        if depth > MOST_NESTING {
            return Err(refusal(format!("a value is nested past the limit of {MOST_NESTING} levels")));
        }
        if self.values > most_values {
            return Err(exhausted());
        }
        let Some(object) = value.as_object() else { return Ok(()) };
        self.live |=
            ["::Namespace", "::Loop", "::Macro"].iter().any(|name| object.type_name().ends_with(name));
        if value.kind() == ValueKind::Map {
            let mut parts = object.try_iter_pairs().into_iter().flatten().flat_map(|(key, item)| [key, item]);
            parts.try_for_each(|part| self.add(&part, depth + 1, most_values))
        } else {
            object
                .try_iter()
                .into_iter()
                .flatten()
                .try_for_each(|item| self.add(&item, depth + 1, most_values))
        }
    }

    fn bytes(self) -> u64 {
        self.values * VALUE_BYTES + self.text
    }
}

fn length(value: &Value) -> u64 {
    value.as_str().map_or(0, |text| text.len() as u64)
}

pub(super) struct Meter {
    left: AtomicU64,
}

impl Meter {
    /// Sets the limits for one rendering of `context`.
    pub(super) fn install(environment: &mut Environment, context: &Value) -> Result<(), Error> {
        let input = Size::of(context, u64::MAX)?;
        environment.set_fuel(Some((BASE_STEPS + STEPS_PER_INPUT_VALUE * input.values).min(i32::MAX as u64)));
        environment.set_recursion_limit(MOST_RECURSION);
        let meter = Self { left: AtomicU64::new(BASE_BYTES + BYTES_PER_INPUT_BYTE * input.bytes()) };
        environment.add_filter(CHARGE, move |operands: Vec<Value>, operation: &str| {
            meter.charge(operands, operation)
        });
        environment.add_filter(UNCHANGED, |value: Value| value);
        Ok(())
    }

    fn spend(&self, bytes: u64) -> Result<(), Error> {
        self.left.store(self.left.load(Relaxed).checked_sub(bytes).ok_or_else(exhausted)?, Relaxed);
        Ok(())
    }

    /// Measures a value, and charges for the measuring.
    fn size(&self, value: &Value) -> Result<Size, Error> {
        let size = Size::of(value, self.left.load(Relaxed) / VALUE_BYTES)?;
        self.spend(size.values * VALUE_BYTES).map(|()| size)
    }

    fn charge(&self, mut operands: Vec<Value>, operation: &str) -> Result<Value, Error> {
        for operand in &mut operands {
            // A lazy sequence becomes a list, as in Python, or a chain of them would be deep without showing it.
            if operand.kind() == ValueKind::Iterable {
                let items = operand.try_iter()?.map(|item| self.spend(VALUE_BYTES).map(|()| item));
                *operand = Value::from(items.collect::<Result<Vec<_>, _>>()?);
            }
        }
        self.spend(self.cost(operation, &operands)?)?;
        if operation == TEXT {
            operands = operands.iter().map(python::text).collect();
        }
        Ok(operands.into())
    }

    /// The cost of the operations that need not look at all that their first operand holds.
    fn cost(&self, operation: &str, operands: &[Value]) -> Result<u64, Error> {
        let [subject, arguments @ ..] = operands else { return Ok(0) };
        let sizes =
            |values: &[Value]| values.iter().map(|value| self.size(value)).collect::<Result<Vec<_>, _>>();
        Ok(match (operation, arguments.first().and_then(Value::as_str)) {
            (
                "defined" | "undefined" | "none" | "mapping" | "iterable" | "sequence" | "default"
                | UNCHANGED,
                _,
            ) => 0,
            ("[]" | "get" | "length", _) => (length(subject) + text(&sizes(arguments)?)) / SCANNED_BYTES,
            ("[:]", _) => length(subject) + subject.len().unwrap_or(0) as u64,
            (STORE, _) if self.size(subject)?.live => {
                return Err(refusal("a namespace can hold only plain data"));
            }
            (STORE, _) => 0,
            ("map", Some(filter)) => {
                for item in subject.try_iter()? {
                    self.spend(VALUE_BYTES)?;
                    self.spend(self.cost(filter, &[&[item], &arguments[1..]].concat())?)?;
                }
                0
            }
            _ => cost_by_size(operation, operands, &sizes(operands)?),
        })
    }
}

fn text(sizes: &[Size]) -> u64 {
    sizes.iter().map(|size| size.text).sum()
}

/// Most operations cost the text that they are given. Some can make far more than that.
fn cost_by_size(operation: &str, operands: &[Value], sizes: &[Size]) -> u64 {
    let (subject, arguments, whole) = (&operands[0], &operands[1..], sizes[0]);
    let others: u64 = sizes[1..].iter().map(|size| size.bytes()).sum();
    let matches = |pattern: Option<&str>| match (subject.as_str(), pattern) {
        (Some(text), Some(pattern)) => text.matches(pattern).count() as u64,
        _ => whole.bytes(),
    };
    let first_argument = arguments.first().and_then(Value::as_str);
    // An iteration takes a string a character at a time.
    let items = whole.values + length(subject);
    let growth = match operation {
        // Lists share what they hold, and calls share their arguments.
        "()" => return 0,
        "+" if subject.as_str().is_none() => return 0,
        "{}" | "==" | "startswith" | "endswith" | "find" | "rfind" | "first" | "last" => {
            return text(sizes) / SCANNED_BYTES;
        }
        TEXT | "+" | "string" | "trim" | "strip" | "lstrip" | "rstrip" | "lower" | "upper" | "safe" => 0,
        "(*)" => operands.iter().map(length).sum::<u64>() * VALUE_BYTES,
        "*" => {
            let repeated = operands.iter().zip(sizes).filter(|(operand, _)| !operand.is_number());
            let once = repeated.map(|(operand, size)| operand.as_str().map_or(size.bytes(), |_| size.text));
            once.sum::<u64>().saturating_mul(largest_number(operands))
        }
        "replace" => matches(first_argument).saturating_mul(others),
        "split" | "rsplit" => matches(first_argument) * VALUE_BYTES,
        // The method is called on the separator, and the filter on the items.
        "join" => match (subject.as_str(), arguments) {
            (Some(_), [list]) if list.as_str().is_none() => whole.text.saturating_mul(sizes[1].values),
            _ => items.saturating_mul(others + VALUE_BYTES),
        },
        "indent" => {
            (1 + matches(Some("\n"))).saturating_mul(largest_number(arguments).saturating_add(others + 4))
        }
        "tojson" => (whole.values * (1 + whole.depth))
            .saturating_mul(largest_number(arguments).saturating_add(others / 4)),
        "batch" | "slice" => items.saturating_add(largest_number(arguments)).saturating_mul(4 * VALUE_BYTES),
        "format" => {
            let format = subject.as_str().unwrap_or_default();
            let runs =
                format.split(|character: char| !character.is_ascii_digit()).filter(|run| !run.is_empty());
            let widths = runs.map(|run| run.parse().unwrap_or(u64::MAX)).fold(0, u64::saturating_add);
            (format.matches(['%', '{']).count() as u64).saturating_mul(others).saturating_add(widths)
        }
        // Any other may make a list of a string's characters, and scan its arguments for each item.
        _ => (length(subject) * VALUE_BYTES).saturating_add(items.saturating_mul(others / SCANNED_BYTES)),
    };
    growth.saturating_add(text(sizes))
}

/// Among positional and keyword arguments.
fn largest_number(arguments: &[Value]) -> u64 {
    let number = |value: &Value| value.as_usize().map_or(0, |number| number as u64);
    let within = |argument: &Value| {
        let keywords =
            argument.as_object().filter(|_| argument.is_kwargs()).and_then(|all| all.try_iter_pairs());
        keywords.into_iter().flatten().map(|(_, value)| number(&value)).fold(number(argument), u64::max)
    };
    arguments.iter().map(within).max().unwrap_or(0)
}
