//! GGUF's keys and values. A value stays as the file encodes it, so that a header takes no more
//! memory than it takes on disk and can be written back unchanged.

use std::collections::HashMap;

use surefoot_core::Result;

use crate::message::{damaged, quoted};

/// The type of a [`Value`]. Its number is the one in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are those of the types")]
pub enum ValueType {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F32,
    Bool,
    String,
    Array,
    U64,
    I64,
    F64,
}

impl ValueType {
    pub(super) fn from_code(code: u32) -> Option<Self> {
        use ValueType::*;
        [U8, I8, U16, I16, U32, I32, F32, Bool, String, Array, U64, I64, F64].get(code as usize).copied()
    }

    /// Bytes in one value, where that is fixed.
    pub(super) fn size(self) -> Option<usize> {
        match self {
            Self::U8 | Self::I8 | Self::Bool => Some(1),
            Self::U16 | Self::I16 => Some(2),
            Self::U32 | Self::I32 | Self::F32 => Some(4),
            Self::U64 | Self::I64 | Self::F64 => Some(8),
            Self::String | Self::Array => None,
        }
    }

    fn integer(self, bytes: &[u8]) -> Option<i64> {
        Some(match self {
            Self::U8 => u8::from_le_bytes(*bytes.first_chunk()?).into(),
            Self::I8 => i8::from_le_bytes(*bytes.first_chunk()?).into(),
            Self::U16 => u16::from_le_bytes(*bytes.first_chunk()?).into(),
            Self::I16 => i16::from_le_bytes(*bytes.first_chunk()?).into(),
            Self::U32 => u32::from_le_bytes(*bytes.first_chunk()?).into(),
            Self::I32 => i32::from_le_bytes(*bytes.first_chunk()?).into(),
            Self::U64 => u64::from_le_bytes(*bytes.first_chunk()?).try_into().ok()?,
            Self::I64 => i64::from_le_bytes(*bytes.first_chunk()?),
            _ => return None,
        })
    }

    fn float(self, bytes: &[u8]) -> Option<f32> {
        match self {
            Self::F32 => Some(f32::from_le_bytes(*bytes.first_chunk()?)),
            Self::F64 => Some(f64::from_le_bytes(*bytes.first_chunk()?) as f32),
            _ => self.integer(bytes).map(|integer| integer as f32),
        }
    }

    fn boolean(self, bytes: &[u8]) -> Option<bool> {
        (self == Self::Bool).then(|| bytes.first().map(|&byte| byte != 0))?
    }

    fn string(self, bytes: &[u8]) -> Option<&str> {
        (self == Self::String).then(|| str::from_utf8(bytes.get(8..)?).ok())?
    }
}

/// A number, a flag, a string or an array.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Value {
    pub(super) kind: ValueType,
    pub(super) bytes: Vec<u8>,
}

/// A Rust type that a [`Value`] can be made from.
pub trait Scalar {
    /// Its type in the file.
    const KIND: ValueType;

    /// Appends it as the file encodes it.
    fn encode(&self, bytes: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($rust:ty => $kind:ident),*) => {$(
        impl Scalar for $rust {
            const KIND: ValueType = ValueType::$kind;

            fn encode(&self, bytes: &mut Vec<u8>) {
                bytes.extend(self.to_le_bytes());
            }
        }
    )*};
}

numbers!(u8 => U8, u16 => U16, u32 => U32, i32 => I32, u64 => U64, f32 => F32);

impl Scalar for bool {
    const KIND: ValueType = ValueType::Bool;

    fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.push(u8::from(*self));
    }
}

impl Scalar for &str {
    const KIND: ValueType = ValueType::String;

    fn encode(&self, bytes: &mut Vec<u8>) {
        (self.len() as u64).encode(bytes);
        bytes.extend(self.as_bytes());
    }
}

impl<T: Scalar> From<T> for Value {
    fn from(scalar: T) -> Self {
        let mut bytes = vec![];
        scalar.encode(&mut bytes);
        Self { kind: T::KIND, bytes }
    }
}

impl Value {
    /// An array of `items`.
    pub fn array<T: Scalar>(items: impl IntoIterator<Item = T>) -> Self {
        let mut bytes = [(T::KIND as u32).to_le_bytes(), [0; 4], [0; 4]].concat();
        let count = items.into_iter().map(|item| item.encode(&mut bytes)).count();
        bytes[4..12].copy_from_slice(&(count as u64).to_le_bytes());
        Self { kind: ValueType::Array, bytes }
    }

    /// Its type.
    pub fn kind(&self) -> ValueType {
        self.kind
    }

    /// What follows its type in the file.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Each item of an array of numbers, flags or strings, converted by `read`.
    fn items<'a, T>(&'a self, read: impl Fn(ValueType, &'a [u8]) -> Option<T>) -> Option<Vec<T>> {
        let (code, rest) = self.bytes.split_first_chunk().filter(|_| self.kind == ValueType::Array)?;
        let kind =
            ValueType::from_code(u32::from_le_bytes(*code)).filter(|&kind| kind != ValueType::Array)?;
        let (count, mut rest) = rest.split_first_chunk()?;
        let mut items = Vec::with_capacity(u64::from_le_bytes(*count) as usize);
        while !rest.is_empty() {
            let len = kind.size().or_else(|| Some(8 + u64::from_le_bytes(*rest.first_chunk()?) as usize))?;
            items.push(read(kind, rest.split_off(..len)?)?);
        }
        Some(items)
    }
}

/// Keys and values, in the file's order.
///
/// Each getter gives `None` for a key that is absent, and an error for one of another type.
#[derive(Clone, Debug, Default)]
pub struct Metadata {
    file: String,
    entries: Vec<(String, Value)>,
    places: HashMap<String, usize>,
}

impl Metadata {
    /// No keys. Errors name `file`.
    pub fn new(file: &str) -> Self {
        Self { file: file.to_owned(), ..Self::default() }
    }

    /// The name of its file, for messages.
    pub fn file(&self) -> &str {
        &self.file
    }

    /// Removes each key that `keeps` is false of.
    pub fn retain(&mut self, keeps: impl Fn(&str) -> bool) {
        self.entries.retain(|(key, _)| keeps(key));
        self.places = self.entries.iter().enumerate().map(|(place, (key, _))| (key.clone(), place)).collect();
    }

    /// Sets a key, and returns the value that it had.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<Value>) -> Option<Value> {
        let (key, value) = (key.into(), value.into());
        if let Some(&place) = self.places.get(&key) {
            return Some(std::mem::replace(&mut self.entries[place].1, value));
        }
        self.places.insert(key.clone(), self.entries.len());
        self.entries.push((key, value));
        None
    }

    /// Every key with its value.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.entries.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// A value of any type.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.places.get(key).map(|&place| &self.entries[place].1)
    }

    fn typed<'a, T>(
        &'a self,
        key: &str,
        wanted: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong = || damaged(&self.file, format!("its key {} is not {wanted}", quoted(key)));
        self.get(key).map(|value| read(value).ok_or_else(wrong)).transpose()
    }

    /// An integer of any width that fits in `T`.
    pub fn integer<T: TryFrom<i64>>(&self, key: &str) -> Result<Option<T>> {
        self.typed(key, "a whole number in range", |value| value.kind.integer(&value.bytes)?.try_into().ok())
    }

    /// A number of any type.
    pub fn float(&self, key: &str) -> Result<Option<f32>> {
        self.typed(key, "a number", |value| value.kind.float(&value.bytes))
    }

    /// A flag.
    pub fn boolean(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", |value| value.kind.boolean(&value.bytes))
    }

    /// A string.
    pub fn string(&self, key: &str) -> Result<Option<&str>> {
        self.typed(key, "UTF-8 text", |value| value.kind.string(&value.bytes))
    }

    /// An array of integers of any width that fit in `T`.
    pub fn integers<T: TryFrom<i64>>(&self, key: &str) -> Result<Option<Vec<T>>> {
        let read = |kind: ValueType, bytes| kind.integer(bytes)?.try_into().ok();
        self.typed(key, "a list of whole numbers in range", |value| value.items(read))
    }

    /// An array of numbers of any type.
    pub fn floats(&self, key: &str) -> Result<Option<Vec<f32>>> {
        self.typed(key, "a list of numbers", |value| value.items(ValueType::float))
    }

    /// An array of flags.
    pub fn booleans(&self, key: &str) -> Result<Option<Vec<bool>>> {
        self.typed(key, "a list of flags", |value| value.items(ValueType::boolean))
    }

    /// An array of strings.
    pub fn strings(&self, key: &str) -> Result<Option<Vec<&str>>> {
        self.typed(key, "a list of UTF-8 texts", |value| value.items(ValueType::string))
    }
}
