//! Reads CSV, JSON and Parquet as people save them. Internal to Surefoot: use the surefoot crate.
//!
//! A [`Table`] is one column of texts, for `embed` and `rerank`, and [`read_records`] gives whole rows, for
//! `finetune`. Both hold a row at a time.

#![forbid(unsafe_code)]

mod columns;
mod delimited;
mod dialect;
mod encoding;
mod fault;
mod format;
mod header;
mod json;
mod options;
#[cfg(feature = "parquet")]
mod parquet;
mod records;
mod rows;
mod shared;
mod source;
mod table;
mod text;

pub use encoding_rs::Encoding;

pub use crate::dialect::Quotes;
pub use crate::fault::Place;
pub use crate::format::{Format, extension, names_a_file};
pub use crate::json::members;
pub use crate::options::TableOptions;
pub use crate::records::read_records;
pub use crate::rows::Row;
pub use crate::shared::SharedFile;
pub use crate::table::Table;
