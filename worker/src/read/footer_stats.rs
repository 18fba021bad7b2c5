//! The log's statistics for a file that another writer made, from its footer alone.

use super::DataFile;
use super::file::leaf_types;
use arrow::datatypes::{DataType, TimeUnit};
use dredge_common::schema::{Naming, Type};
use dredge_common::stats::{self, Summary};
use dredge_common::value;
use dredge_proto::{ColumnPath, Value};

impl DataFile {
    /// A column is left out, or gets no bounds, where the footer cannot be relied on.
    pub fn footer_stats(&self, columns: &[ColumnPath]) -> String {
        let known: Vec<_> = columns.iter().filter_map(|path| Some((path, self.summary(path)?))).collect();
        let known: Vec<_> = known.iter().map(|(path, (kind, summary))| (*path, *kind, summary)).collect();
        stats::render(self.rows(), &known, false)
    }

    fn summary(&self, path: &ColumnPath) -> Option<(&Type, Summary)> {
        let (column, kind) = self.table.shape.follow(path)?;
        let types = leaf_types(self.metadata.schema().field(self.roots[column]?).data_type());
        let leaves = self.metadata.parquet_schema().columns();
        let (leaf, stored_as) =
            self.leaves(column).zip(types).find(|(leaf, _)| leaves[*leaf].path().parts() == path)?;
        // How many of the column's units a stored one is.
        let scale = match stored_as {
            _ if leaves[leaf].max_rep_level() > 0 => return None,
            DataType::Date32 | DataType::Timestamp(..) if self.legacy_calendar => None,
            DataType::Timestamp(TimeUnit::Millisecond, _) => Some(1000),
            _ => (*stored_as == kind.to_arrow(Naming::Physical { mapped: false })).then_some(1),
        };
        let mut all = Summary::default();
        for group in (0..self.group_count()).map(|group| self.group_metadata(group)) {
            let footer = group.column(leaf).statistics()?;
            let nulls = footer.null_count_opt()?;
            let range = scale.zip(value::footer_range(footer, kind)).map(|(scale, range)| match range {
                (Value::Int(min), Value::Int(max)) => (Value::Int(min * scale), Value::Int(max * scale)),
                other => other,
            });
            let is_unbounded = range.is_none() && nulls < group.num_rows() as u64;
            // NaN is the largest number, and a footer does not say whether there is one.
            let open_above = is_unbounded || matches!(kind, Type::Float | Type::Double);
            all.merge(Summary { nulls, range, open_above, open_below: is_unbounded });
        }
        Some((kind, all))
    }
}
