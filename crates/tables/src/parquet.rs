//! Parquet files, a few pages at a time.

use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde_json::Value;
use surefoot_files::message::on_command_line;

use crate::fault::{Fault, Place};
use crate::shared::SharedFile;

/// Groups in a schema, of which a list takes two. Rows are built by recursion.
const MOST_DEPTH: usize = 100;

/// Columns and groups in a schema. The crate parses it by recursion, with no limit, and each may be a level.
const MOST_NODES: u64 = 200_000;
const STACK_PER_NODE: usize = 2048;

pub struct Parquet {
    reader: SerializedFileReader<SharedFile>,
    pub file: SharedFile,
}

impl From<ParquetError> for Fault {
    fn from(error: ParquetError) -> Self {
        let fix = "Write it again, with Snappy, Zstandard, gzip, LZ4 or no compression.";
        Self::new(format!("it is damaged or unsupported Parquet ({error})"), fix)
    }
}

/// The crate panics on some damaged files, and on types that it has no row form for.
fn panicked<T>(_: T) -> Fault {
    let by_option =
        on_command_line("Or use --output with .npy or .parquet, which leave other columns unread.");
    Fault::new("it is damaged Parquet, or has a column of an unsupported type", "Write it again.")
        .or(by_option.into())
}

fn contained<T>(work: impl FnOnce() -> Result<T, ParquetError>) -> Result<T, Fault> {
    Ok(catch_unwind(AssertUnwindSafe(work)).map_err(panicked)??)
}

fn is_deeper(node: &Type, levels: usize) -> bool {
    node.is_group() && (levels == 0 || node.get_fields().iter().any(|field| is_deeper(field, levels - 1)))
}

/// Lists become arrays and structs objects. Bytes are a string if they are UTF-8, and otherwise Base64.
pub fn value(field: &Field) -> Value {
    match field {
        Field::Group(row) => {
            row.get_column_iter().map(|(name, field)| (name.clone(), value(field))).collect()
        }
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        Field::Bytes(bytes) => bytes.as_utf8().map_or_else(|_| field.to_json_value(), Value::from),
        _ => field.to_json_value(),
    }
}

/// The text in a cell, which is empty for a null.
pub fn text(field: Field) -> Option<String> {
    match field {
        Field::Str(text) => Some(text),
        Field::Bytes(bytes) => bytes.as_utf8().ok().map(str::to_owned),
        Field::Null => Some(String::new()),
        _ => None,
    }
}

/// How many nodes the schema has at most. A file that is too short has none, and the crate says so.
fn schema_nodes(file: &SharedFile) -> u64 {
    // The file ends with the footer, its length and a mark.
    let (mut length, mut start) = ([0; 4], [0; 8]);
    let _ = file.reader(file.size().saturating_sub(8)).read_exact(&mut length);
    let footer = file.size().min(u32::from_le_bytes(length).into());
    let _ = file.reader(file.size().saturating_sub(8 + footer)).read_exact(&mut start);
    // In Thrift's compact form a footer opens with the version and the list of nodes, of seven bytes or more each.
    let listed = match start {
        [0x15, ..0x80, 0x19, short @ ..0xf0, ..] => Some(u64::from(short >> 4)),
        [0x15, ..0x80, 0x19, _, ref digits @ ..] => digits
            .iter()
            .position(|&digit| digit < 0x80)
            .map(|last| digits[..=last].iter().rfold(0, |count, digit| count << 7 | u64::from(digit & 0x7f))),
        _ => None,
    };
    listed.unwrap_or(u64::MAX).min(footer / 7)
}

impl Parquet {
    pub fn open(file: SharedFile) -> Result<Self, Fault> {
        let nodes = schema_nodes(&file);
        if nodes > MOST_NODES {
            let why = format!("it is damaged, or has more columns than the limit of {MOST_NODES}");
            return Err(Fault::new(why, "Write it again with fewer."));
        }
        let stack = (1 << 20) + nodes as usize * STACK_PER_NODE;
        let parse = || {
            let reader = SerializedFileReader::new(file.clone())?;
            if is_deeper(reader.metadata().file_metadata().schema(), MOST_DEPTH) {
                let why = format!("its columns are nested deeper than the limit of {MOST_DEPTH} levels");
                return Err(Fault::new(why, "Flatten them, or leave them out."));
            }
            Ok(Self { reader, file })
        };
        thread::Builder::new().stack_size(stack).spawn(parse)?.join().map_err(panicked)?
    }

    pub fn metadata(&self) -> &ParquetMetaData {
        self.reader.metadata()
    }

    pub fn names(&self) -> Vec<String> {
        let fields = self.metadata().file_metadata().schema().get_fields();
        fields.iter().map(|field| field.name().to_owned()).collect()
    }

    /// Gives `each` every row, with all its columns or `only` that one.
    pub fn read(
        &self,
        only: Option<usize>,
        each: &mut dyn FnMut(Place, Row) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let schema = self.metadata().file_metadata().schema();
        let project = |column: usize| {
            Type::group_type_builder(schema.name())
                .with_fields(vec![schema.get_fields()[column].clone()])
                .build()
        };
        let mut rows = contained(|| self.reader.get_row_iter(only.map(project).transpose()?))?;
        for place in (1..).map(Place::Row) {
            match contained(|| rows.next().transpose()).map_err(|fault| fault.at(place))? {
                Some(row) => each(place, row)?,
                None => break,
            }
        }
        Ok(())
    }
}
