//! Parquet files, a few pages at a time.

use std::panic::{AssertUnwindSafe, catch_unwind};

use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::Type;
use surefoot_core::Result;

use super::{Fault, SharedFile, Sink, find_column};

pub struct Parquet {
    reader: SerializedFileReader<SharedFile>,
    column: usize,
}

impl From<ParquetError> for Fault {
    fn from(error: ParquetError) -> Self {
        let fix = "Write it again, with Snappy, Zstandard, gzip, LZ4 or no compression.";
        Self::new(format!("it is damaged or unsupported Parquet ({error})"), fix)
    }
}

/// The crate panics on some damaged files, and on types that it has no row form for.
fn contained<T>(work: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        let fix = "Write it again, or use --output with .npy or .parquet, which leave other columns unread.";
        Err(Fault::new("it is damaged Parquet, or has a column of an unsupported type", fix))
    })
}

impl Parquet {
    pub fn open(file: SharedFile, column: Option<&str>) -> Result<Self, Fault> {
        let mut parquet = Self { reader: contained(|| Ok(SerializedFileReader::new(file)?))?, column: 0 };
        parquet.column = find_column(&parquet.names(), column)?;
        Ok(parquet)
    }

    pub fn metadata(&self) -> &ParquetMetaData {
        self.reader.metadata()
    }

    pub fn names(&self) -> Vec<String> {
        let fields = self.metadata().file_metadata().schema().get_fields();
        fields.iter().map(|field| field.name().to_owned()).collect()
    }

    pub fn describe(&self) -> String {
        format!("column {:?}", self.names()[self.column])
    }

    /// Reads the other columns only if the sink keeps records.
    pub fn read(&self, sink: &mut Sink) -> Result<(), Fault> {
        let schema = self.metadata().file_metadata().schema();
        let (column, projection) = match sink.keeps_records {
            true => (self.column, None),
            false => {
                let fields = vec![schema.get_fields()[self.column].clone()];
                (0, Some(Type::group_type_builder(schema.name()).with_fields(fields).build()?))
            }
        };
        contained(|| {
            for (number, row) in (1..).zip(self.reader.get_row_iter(projection)?) {
                let row = row?;
                let text = match row.get_column_iter().nth(column).map(|(_, field)| field) {
                    Some(Field::Str(text)) => Some(text.as_str()),
                    Some(Field::Bytes(bytes)) => bytes.as_utf8().ok(),
                    Some(Field::Null) => Some(""),
                    _ => None,
                };
                let text = text.ok_or_else(|| {
                    let why = format!("row {number} of {} is not a text", self.describe());
                    Fault::new(why, "Name a column of texts with --column.")
                })?;
                sink.row(number, text.to_owned(), || row.to_json_value().to_string())?;
            }
            Ok(())
        })
    }
}
