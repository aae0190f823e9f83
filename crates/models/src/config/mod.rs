//! config.json, as transformers 4 and 5 write it: typed access to one of its objects, and in the modules
//! below, the readers from which a family's is built.

pub(crate) mod decoder;
mod rope;

use serde_json::{Map, Value};
use surefoot_core::{Error, Result};
use surefoot_files::message::{cannot_read, printable};

use crate::checks::unsupported_setting;

/// Each getter gives `None` for a key that is absent or null, and an error for one of another type.
#[derive(Clone, Debug)]
pub(crate) struct Config<'a> {
    pub(crate) file: &'a str,
    pub(crate) values: Map<String, Value>,
}

impl<'a> Config<'a> {
    pub(crate) fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    /// Gives each key of the object `defaults` its value there, if it is absent. A null stays.
    pub(crate) fn assume(&mut self, defaults: Value) {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.values.entry(key).or_insert(value.clone());
        }
    }

    /// Gives the first key of each pair the value of the second, if it has none.
    pub(crate) fn assume_from(&mut self, pairs: &[(&str, &str)]) {
        for &(key, other) in pairs {
            if let Some(value) = self.get(key).or(self.get(other)).cloned() {
                self.values.insert(key.to_owned(), value);
            }
        }
    }

    pub(crate) fn wrong(&self, why: String) -> Error {
        cannot_read(self.file, why, "Correct it, or download it again.")
    }

    fn typed<'s, T>(
        &'s self,
        key: &str,
        wanted: &str,
        read: impl Fn(&'s Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong =
            |value: &Value| self.wrong(format!("{key} is {}, not {wanted}", printable(&value.to_string())));
        self.get(key).map(|value| read(value).ok_or_else(|| wrong(value))).transpose()
    }

    /// The value that `getter` finds, which must be there.
    pub(crate) fn required<'s, T>(
        &'s self,
        key: &str,
        getter: impl Fn(&'s Self, &str) -> Result<Option<T>>,
    ) -> Result<T> {
        getter(self, key)?.ok_or_else(|| self.wrong(format!("it gives no {key}")))
    }

    /// A whole number, which may be written as `4096.0`.
    pub(crate) fn size(&self, key: &str) -> Result<Option<usize>> {
        self.typed(key, "a whole number of 0 or more", as_size)
    }

    pub(crate) fn sizes(&self, key: &str) -> Result<Option<Vec<usize>>> {
        self.typed(key, "a list of whole numbers", |value| value.as_array()?.iter().map(as_size).collect())
    }

    pub(crate) fn number(&self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a number", Value::as_f64)
    }

    pub(crate) fn float(&self, key: &str) -> Result<Option<f32>> {
        Ok(self.number(key)?.map(|number| number as f32))
    }

    pub(crate) fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    /// A flag that is false unless it is set.
    pub(crate) fn is_true(&self, key: &str) -> Result<bool> {
        Ok(self.flag(key)? == Some(true))
    }

    pub(crate) fn text(&self, key: &str) -> Result<Option<&str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub(crate) fn texts(&self, key: &str) -> Result<Option<Vec<&str>>> {
        self.typed(key, "a list of strings", |value| value.as_array()?.iter().map(Value::as_str).collect())
    }

    pub(crate) fn floats(&self, key: &str) -> Result<Option<Vec<f32>>> {
        let float = |item: &Value| Some(item.as_f64()? as f32);
        self.typed(key, "a list of numbers", |value| value.as_array()?.iter().map(float).collect())
    }

    /// Refuses each of these flags if it is set.
    pub(crate) fn refuse_flags(&self, keys: &[&str]) -> Result<()> {
        keys.iter().try_for_each(|key| if self.is_true(key)? { Err(self.refuse(key)) } else { Ok(()) })
    }

    /// Refuses a string that is given and is not one of the `known` ones.
    pub(crate) fn refuse_other_than(&self, key: &str, known: &[&str]) -> Result<()> {
        if self.text(key)?.is_none_or(|text| known.contains(&text)) { Ok(()) } else { Err(self.refuse(key)) }
    }

    pub(crate) fn refuse(&self, key: &str) -> Error {
        unsupported_setting(self.file, key)
    }

    /// An object within it; an empty one if there is none.
    pub(crate) fn object(&self, key: &str) -> Result<Self> {
        let values = self.typed(key, "an object", Value::as_object)?.cloned().unwrap_or_default();
        Ok(Self { file: self.file, values })
    }
}

fn as_size(value: &Value) -> Option<usize> {
    Some(value.as_f64().filter(|number| number.fract() == 0.0 && *number >= 0.0)? as usize)
}
