//! CSV and JSON files, as people save them. `input` gives their text, `header`, `csv` and `json` cut it
//! into records, and `columns` reads the values, by the spellings in `values`.
//!
//! A fault that spoils one record travels with it, so that a load can set the record aside. A fault
//! after which the next record cannot be found is an error.

mod columns;
mod csv;
mod header;
mod input;
pub(super) mod json;
pub(super) mod values;

use super::Table;
use arrow::array::{ArrayRef, Int64Array, RecordBatch, RecordBatchOptions, StringViewArray};
use arrow::datatypes::Fields;
use columns::{Cell, Decoder, Syntax};
use dredge_common::schema::{Field, Role, find};
use dredge_common::storage::Location;
use dredge_common::{Error, Kind, Result, partition};
use dredge_proto::{Add, Dialect, ERROR_COLUMN, Format, LINE_COLUMN, RECORD_COLUMN};
use input::Input;
use std::sync::Arc;

pub use columns::extra_column;
pub(super) use input::Record;

const BATCH_ROWS: usize = 8192;
/// A sparse record is short, but takes a cell in every column.
const BATCH_CELLS: usize = 1 << 20;
const BATCH_BYTES: usize = 8 << 20;

pub fn malformed(file: &Location, cause: impl std::fmt::Display) -> Error {
    Error::new(Kind::Data, format!("the file {file} is malformed: {cause}"))
}

pub(super) enum Records {
    Csv(csv::Csv),
    Json(json::Json),
}

impl Records {
    /// `known` are the columns of the table that landing files go to, if it has any yet.
    pub fn open(file: &Location, size: u64, format: Format, dialect: &Dialect, known: &[Field]) -> Result<Self> {
        let input = Input::open(file, size, dialect)?;
        Ok(match format {
            Format::Csv { header, skips_empty_rows } => {
                Self::Csv(csv::Csv::open(input, header, skips_empty_rows, dialect, known)?)
            }
            _ => Self::Json(json::Json::new(input)),
        })
    }

    pub fn next(&mut self) -> Result<Option<Record>> {
        match self {
            Self::Csv(csv) => csv.next(),
            Self::Json(json) => json.next(),
        }
    }

    fn batch(&mut self, rows: usize) -> Result<Vec<Record>> {
        let (mut records, mut bytes) = (Vec::new(), 0);
        while records.len() < rows
            && bytes < BATCH_BYTES
            && let Some(record) = self.next()?
        {
            bytes += record.text.len();
            records.push(record);
        }
        Ok(records)
    }
}

/// A CSV field. `None` for null.
pub(super) fn field<'a>(record: &'a Record, position: usize, dialect: &Dialect) -> Option<std::borrow::Cow<'a, str>> {
    let text = record.fields.get(position).filter(|_| record.fault.is_none())?.of(&record.text);
    Some(text).filter(|text| !text.is_empty() && dialect.null_value.as_deref() != Some(text.as_ref()))
}

struct Reader {
    table: Arc<Table>,
    add: Arc<Add>,
    file: Location,
    records: Records,
    /// Positions in the table, of the columns that are asked for, and of those that are read from the text.
    wanted: Vec<usize>,
    decoded: Vec<usize>,
}

impl Reader {
    fn decode(&self, records: &[Record], decoder: &mut Decoder) -> Result<Vec<ArrayRef>> {
        let (columns, dialect) = (&self.table.shape.columns, &self.table.dialect);
        let fields: Fields = self.decoded.iter().map(|column| columns[*column].physical.clone()).collect();
        let Records::Csv(csv) = &self.records else {
            let objects = records.iter().map(|record| record.fault.is_none().then_some(record.text.as_str().into()));
            let objects: Vec<Cell> = objects.enumerate().map(|(record, text)| Cell { record, text }).collect();
            return Ok(decoder.fields(&objects, &fields, "")?.0);
        };
        let names: Vec<String> = csv.names.iter().map(|name| name.to_lowercase()).collect();
        let mut is_extra = vec![dialect.is_landing && !dialect.ignores_extra_columns; names.len()];
        let mut arrays = Vec::new();
        for column in &fields {
            let folded = column.name().to_lowercase();
            let position = names.iter().position(|name| *name == folded);
            position.into_iter().for_each(|position| is_extra[position] = false);
            let texts = records.iter().map(|record| field(record, position?, dialect));
            let cells: Vec<Cell> = texts.enumerate().map(|(record, text)| Cell { record, text }).collect();
            arrays.push(decoder.array(&cells, Syntax::Plain, column.data_type(), column.name())?);
        }
        for (position, name) in csv.names.iter().enumerate().filter(|(position, _)| is_extra[*position]) {
            for (number, record) in records.iter().enumerate() {
                if field(record, position, dialect).is_some_and(|text| !text.trim().is_empty()) {
                    decoder.blame(number, || extra_column(name));
                }
            }
        }
        Ok(arrays)
    }

    fn batch(&mut self) -> Result<Option<RecordBatch>> {
        let columns = self.table.shape.schema.all_fields().len().max(1);
        let records = self.records.batch((BATCH_CELLS / columns).clamp(1, BATCH_ROWS))?;
        if records.is_empty() {
            return Ok(None);
        }
        let (shape, dialect) = (&self.table.shape, &self.table.dialect);
        let mut decoder = Decoder { dialect, faults: records.iter().map(|record| record.fault.clone()).collect() };
        let arrays = self.decode(&records, &mut decoder)?;
        let faults = || records.iter().zip(&decoder.faults).map(|(record, fault)| Some((record, fault.as_ref()?)));
        if let Some((record, fault)) = faults().flatten().next().filter(|_| !dialect.keeps_malformed) {
            return Err(malformed(&self.file, format!("line {}: {fault}", record.line)));
        }
        let array = |position: &usize| -> Result<ArrayRef> {
            let column = &shape.columns[*position];
            Ok(match self.decoded.iter().position(|decoded| decoded == position) {
                Some(index) => arrays[index].clone(),
                None if column.role == Role::Partition => {
                    partition::array(std::iter::repeat_n(&self.add.partition_values, records.len()), column)?
                }
                None if column.field.name == LINE_COLUMN => {
                    Arc::new(Int64Array::from_iter_values(records.iter().map(|record| record.line as i64)))
                }
                None if column.field.name == ERROR_COLUMN => {
                    Arc::new(faults().map(|bad| Some(bad?.1)).collect::<StringViewArray>())
                }
                None => Arc::new(faults().map(|bad| Some(&bad?.0.text)).collect::<StringViewArray>()),
            })
        };
        let arrays = self.wanted.iter().map(array).collect::<Result<_>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(records.len()));
        Ok(Some(RecordBatch::try_new_with_options(shape.physical_schema(&self.wanted), arrays, &options)?))
    }
}

/// Some columns of a text file.
pub fn read(
    table: &Arc<Table>,
    add: &Arc<Add>,
    format: Format,
    columns: &[usize],
) -> Result<impl Iterator<Item = Result<RecordBatch>> + Send + use<>> {
    let file = table.resources.stores.logged(&table.root, &add.path)?;
    let (shape, is_landing) = (&table.shape, table.dialect.is_landing);
    table.count_read(add.size);
    // Whether a landed record is malformed must not depend on which columns a query wants.
    let mut decoded = if is_landing { shape.every_column() } else { columns.to_vec() };
    let about_records =
        [LINE_COLUMN, ERROR_COLUMN, RECORD_COLUMN].map(|name| find(&shape.schema.0, name).filter(|_| is_landing));
    decoded.retain(|column| shape.columns[*column].role != Role::Partition && !about_records.contains(&Some(*column)));
    let known: Vec<Field> =
        decoded.iter().filter(|_| is_landing).map(|column| shape.columns[*column].field.clone()).collect();
    let records = Records::open(&file, add.size, format, &table.dialect, &known)?;
    let mut reader =
        Reader { table: table.clone(), add: add.clone(), file, records, wanted: columns.to_vec(), decoded };
    Ok(std::iter::from_fn(move || reader.batch().transpose()))
}
