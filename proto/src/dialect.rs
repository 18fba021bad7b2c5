//! How CSV and JSON files are written, where that cannot be seen from them.

use serde::{Deserialize, Serialize};

/// In a scan of landing files, the line at which a row's record starts.
pub const LINE_COLUMN: &str = "__dredge_line";
/// What is wrong with a malformed record. Null for the others.
pub const ERROR_COLUMN: &str = "__dredge_error";
/// The text of a malformed record.
pub const RECORD_COLUMN: &str = "__dredge_record";

/// The default is how a query reads files.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Dialect {
    /// The columns are a table's, not the file's own, and every value must arrive in one unchanged.
    pub is_landing: bool,
    /// A malformed record gives a row with an [`ERROR_COLUMN`], and does not stop the scan.
    pub keeps_malformed: bool,
    pub ignores_extra_columns: bool,
    /// For a file without a byte order mark. `None` is UTF-8.
    pub encoding: Option<String>,
    pub delimiter: Option<u8>,
    /// The lines above a CSV file's header.
    pub skip_rows: Option<usize>,
    pub null_value: Option<String>,
    /// Of a date such as 01/02/2030.
    pub is_day_first: Option<bool>,
    pub has_decimal_comma: bool,
    /// Of a time that names none. `None` is UTC.
    pub time_zone: Option<String>,
}
