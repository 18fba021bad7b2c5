//! The one writer, from the outside in: rows are split by partition (`partitioned`), cut into files
//! and row groups (`rolling`), and encoded or copied column by column (`column`) into a `file`.

mod column;
mod copy;
mod encoding;
mod file;
mod flat;
mod nulls;
mod partitioned;
mod rolling;
mod target;

pub use column::{Chunks, ColumnEncoder};
pub use copy::{COPY_MARK, copy};
pub use file::FileWriter;
pub use nulls::check_not_null;
pub use partitioned::PartitionedWriter;
pub use rolling::{GROUP_ROWS, RollingWriter};
pub use target::{ChangeKind, Target};

use arrow::array::{RecordBatch, new_null_array};
use dredge_common::Result;
use dredge_common::schema::{Matching, conform};

/// Writes new rows, which have the table's visible columns in order.
pub fn insert(target: &Target, batches: impl Iterator<Item = Result<RecordBatch>>, change_feed: bool) -> Result<()> {
    let shape = &target.table.shape;
    let schema = shape.physical_schema(&shape.every_column());
    let feed = change_feed.then(|| target.change_feed()).transpose()?;
    let (mut rows, mut changes) =
        (PartitionedWriter::new(target)?, feed.as_ref().map(PartitionedWriter::new).transpose()?);
    for batch in batches {
        let batch = batch?;
        let column = |(position, column): (usize, &dredge_common::schema::Column)| {
            let array = match batch.columns().get(position) {
                Some(array) => conform(array, column.physical.data_type(), Matching::Position)?,
                None => new_null_array(column.physical.data_type(), batch.num_rows()),
            };
            check_not_null(column, &array).map(|()| array)
        };
        let batch =
            RecordBatch::try_new(schema.clone(), shape.columns.iter().enumerate().map(column).collect::<Result<_>>()?)?;
        if let Some((changes, feed)) = changes.as_mut().zip(feed.as_ref()) {
            changes.write(feed.changes(&batch, ChangeKind::Insert)?)?;
        }
        rows.write(batch)?;
    }
    rows.finish()?;
    changes.map(PartitionedWriter::finish).transpose()?;
    target.adopt_changes(feed);
    Ok(())
}
