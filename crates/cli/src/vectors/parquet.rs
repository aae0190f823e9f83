//! Parquet with the input's columns, and the vectors as a list of float32.

use std::collections::HashMap;
use std::io::Write;
use std::sync::Arc;

use parquet::basic::{Compression, LogicalType, Repetition, Type as Physical};
use parquet::column::writer::ColumnCloseResult;
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, DataType, DoubleType, FloatType, Int64Type};
use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter, SerializedRowGroupWriter};
use parquet::schema::types::{ColumnPath, Type, TypePtr};
use serde_json::{Map, Value};
use surefoot::tools::tables::{SharedFile, members};
use surefoot::{Error, ErrorKind, Result};

use super::{Batch, Layout};
use crate::output_file::OutputFile;

/// A page of vectors ends after this many, so that a long row group is not held in memory.
const PAGE_ROWS: usize = 256;

/// An [`Error`], or else the Parquet writer's own.
type Failure = Box<dyn std::error::Error>;

pub fn write(
    file: &mut OutputFile,
    layout: &Layout,
    batches: impl Iterator<Item = Result<Batch>>,
) -> Result<()> {
    let written = match layout.table.parquet() {
        Some((metadata, input)) => extend(file.writer(), layout, metadata, input, batches),
        None => convert(file.writer(), layout, batches),
    };
    written.map_err(|failure| match failure.downcast::<Error>() {
        Ok(error) => *error,
        Err(other) => {
            let fix = "Check the disk's free space.";
            Error::new(ErrorKind::Io, "cannot write the Parquet file", other.to_string(), fix)
        }
    })
}

fn start<W: Write + Send>(
    out: W,
    layout: &Layout,
    mut fields: Vec<TypePtr>,
) -> Result<SerializedFileWriter<W>, Failure> {
    layout.check_free(fields.iter().any(|field| field.name() == layout.column))?;
    let group = |name, repetition, field: Type| {
        Type::group_type_builder(name).with_repetition(repetition).with_fields(vec![Arc::new(field)])
    };
    let element =
        Type::primitive_type_builder("element", Physical::FLOAT).with_repetition(Repetition::REQUIRED);
    let list = group("list", Repetition::REPEATED, element.build()?).build()?;
    let column = group(layout.column, Repetition::REQUIRED, list).with_logical_type(Some(LogicalType::List));
    fields.push(Arc::new(column.build()?));
    // Vectors neither repeat nor compress.
    let vectors = ColumnPath::new([layout.column, "list", "element"].map(str::to_owned).into());
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_data_page_row_count_limit(PAGE_ROWS)
        .set_column_compression(vectors.clone(), Compression::UNCOMPRESSED)
        .set_column_dictionary_enabled(vectors, false);
    let schema = Type::group_type_builder("schema").with_fields(fields).build()?;
    Ok(SerializedFileWriter::new(out, Arc::new(schema), Arc::new(properties.build()))?)
}

fn next_column<'a, W: Write + Send>(
    group: &'a mut SerializedRowGroupWriter<'_, W>,
) -> Result<SerializedColumnWriter<'a>, Failure> {
    Ok(group.next_column()?.ok_or_else(|| Error::internal("cannot write Parquet", "a column is missing"))?)
}

fn write_vectors(column: &mut SerializedColumnWriter, values: &[f32], width: usize) -> Result<(), Failure> {
    let defined = vec![1; PAGE_ROWS * width];
    let repeated: Vec<i16> = (0..defined.len()).map(|at| (at % width > 0).into()).collect();
    for page in values.chunks(defined.len()) {
        let (defined, repeated) = (&defined[..page.len()], &repeated[..page.len()]);
        column.typed::<FloatType>().write_batch(page, Some(defined), Some(repeated))?;
    }
    Ok(())
}

/// Copies the input's column chunks as they are, whatever their types, and adds one to each row group.
fn extend(
    out: impl Write + Send,
    layout: &Layout,
    metadata: &ParquetMetaData,
    input: &SharedFile,
    mut batches: impl Iterator<Item = Result<Batch>>,
) -> Result<(), Failure> {
    let mut writer = start(out, layout, metadata.file_metadata().schema().get_fields().to_vec())?;
    let mut values = vec![];
    for source in metadata.row_groups() {
        let (mut group, rows_written) = (writer.next_row_group()?, source.num_rows() as u64);
        for chunk in source.columns() {
            let close = ColumnCloseResult {
                bytes_written: chunk.compressed_size() as u64,
                rows_written,
                metadata: chunk.clone(),
                bloom_filter: None,
                column_index: None,
                offset_index: None,
            };
            group.append_column(input, close)?;
        }
        let (mut column, mut left) = (next_column(&mut group)?, rows_written as usize * layout.width);
        while left > 0 {
            if values.is_empty() {
                let ended =
                    || Error::internal("cannot write Parquet", "the input has fewer rows than it says");
                values = batches.next().ok_or_else(ended)??.values;
            }
            let count = left.min(values.len());
            write_vectors(&mut column, values.drain(..count).as_slice(), layout.width)?;
            left -= count;
        }
        column.close()?;
        group.close()?;
    }
    Ok(writer.close().map(drop)?)
}

/// The narrowest type that holds every value of a column.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Unknown,
    Boolean,
    Integer,
    /// An integer that a double would round.
    Long,
    Double,
    /// Anything that is not a string is written as JSON.
    Text,
}

impl Kind {
    fn with(self, value: &Value) -> Self {
        let own = match (value, value.as_i64()) {
            (Value::Null, _) => return self,
            (Value::Bool(_), _) => Self::Boolean,
            (_, Some(integer)) if integer.unsigned_abs() <= 1 << f64::MANTISSA_DIGITS => Self::Integer,
            (_, Some(_)) => Self::Long,
            _ if value.is_f64() => Self::Double,
            _ => Self::Text,
        };
        match (self, own) {
            (Self::Unknown, kind) => kind,
            (Self::Integer, kind @ (Self::Long | Self::Double))
            | (kind @ (Self::Long | Self::Double), Self::Integer) => kind,
            _ if self == own => own,
            _ => Self::Text,
        }
    }

    fn field(self, name: &str) -> Result<TypePtr, ParquetError> {
        let (physical, logical) = match self {
            Self::Boolean => (Physical::BOOLEAN, None),
            Self::Integer | Self::Long => (Physical::INT64, None),
            Self::Double => (Physical::DOUBLE, None),
            Self::Unknown | Self::Text => (Physical::BYTE_ARRAY, Some(LogicalType::String)),
        };
        Type::primitive_type_builder(name, physical).with_logical_type(logical).build().map(Arc::new)
    }

    fn write(self, column: &mut SerializedColumnWriter, cells: Vec<Value>) -> Result<(), ParquetError> {
        fn typed<T: DataType>(
            column: &mut SerializedColumnWriter,
            cells: Vec<Value>,
            read: fn(Value) -> Option<T::T>,
        ) -> Result<(), ParquetError> {
            let defined: Vec<i16> = cells.iter().map(|cell| (!cell.is_null()).into()).collect();
            let values: Vec<_> = cells.into_iter().filter(|cell| !cell.is_null()).filter_map(read).collect();
            column.typed::<T>().write_batch(&values, Some(&defined), None).map(drop)
        }
        match self {
            Self::Boolean => typed::<BoolType>(column, cells, |cell| cell.as_bool()),
            Self::Integer | Self::Long => typed::<Int64Type>(column, cells, |cell| cell.as_i64()),
            Self::Double => typed::<DoubleType>(column, cells, |cell| cell.as_f64()),
            Self::Unknown | Self::Text => typed::<ByteArrayType>(column, cells, |cell| {
                let text = if let Value::String(text) = cell { text } else { cell.to_string() };
                Some(ByteArray::from(text.into_bytes()))
            }),
        }
    }
}

/// A list, an object, or whatever else no column can hold, becomes its JSON as the input spells it.
fn cells(record: String) -> Map<String, Value> {
    let cell = |spelled: &str| {
        let scalar = Some(spelled).filter(|it| !it.starts_with(['[', '{']));
        let is_rounded =
            |value: &Value| value.is_f64() && !spelled.contains(['.', 'e', 'E']) && spelled != "-0";
        let scalar = scalar.and_then(|it| serde_json::from_str(it).ok()).filter(|value| !is_rounded(value));
        scalar.unwrap_or_else(|| spelled.into())
    };
    members(&record).map(|(name, spelled)| (name, cell(spelled))).collect()
}

/// The columns of all the rows, in the order in which they first appear.
fn columns(layout: &Layout) -> Result<Vec<(String, Kind)>> {
    let (mut columns, mut places) = (vec![], HashMap::new());
    layout.table.each_batch(true, |rows| {
        for (name, value) in rows.into_iter().map(|row| row.record).flat_map(cells) {
            let at = *places.entry(name).or_insert_with_key(|name| {
                columns.push((name.clone(), Kind::Unknown));
                columns.len() - 1
            });
            columns[at].1 = columns[at].1.with(&value);
        }
        Ok(())
    })?;
    Ok(columns)
}

/// Writes a row group for each batch.
fn convert(
    out: impl Write + Send,
    layout: &Layout,
    batches: impl Iterator<Item = Result<Batch>>,
) -> Result<(), Failure> {
    let columns = columns(layout)?;
    let fields = columns.iter().map(|(name, kind)| kind.field(name));
    let mut writer = start(out, layout, fields.collect::<Result<_, _>>()?)?;
    for batch in batches {
        let batch = batch?;
        let mut rows: Vec<_> = batch.records.into_iter().map(cells).collect();
        let mut group = writer.next_row_group()?;
        for (name, kind) in &columns {
            let cells =
                rows.iter_mut().map(|row| row.get_mut(name).map(Value::take).unwrap_or_default()).collect();
            let mut column = next_column(&mut group)?;
            kind.write(&mut column, cells)?;
            column.close()?;
        }
        let mut column = next_column(&mut group)?;
        write_vectors(&mut column, &batch.values, layout.width)?;
        column.close()?;
        group.close()?;
    }
    Ok(writer.close().map(drop)?)
}
