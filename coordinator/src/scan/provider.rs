//! A set of files, as a table that DataFusion can query. Its columns have lower-case names.

use super::{Selection, coverage};
use crate::log::Snapshot;
use crate::sql::Planner;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result as PlanResult;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType, lit};
use datafusion::physical_plan::ExecutionPlan;
use dredge_common::schema::Shape;
use dredge_proto::{Add, Filter, Format, Layout, Scan, ScanColumn, Slice, Split};
use dredge_worker::Resources;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

/// The index of a row's file in the provider's list.
pub const FILE_COLUMN: &str = "__dredge_file";
pub const POSITION_COLUMN: &str = "__dredge_position";

/// A scan is shared out only in parts of at least this size.
const SMALLEST_SHARE: u64 = 1 << 20;

#[derive(Debug, Clone)]
pub struct Provider {
    resources: Arc<Resources>,
    layout: Layout,
    format: Format,
    schema: SchemaRef,
    pub shape: Shape,
    pub files: Vec<Arc<Add>>,
    /// Row groups that fail it are left out, whatever the query's own filters.
    pub filter: Filter,
    /// The keys that the other sides of joins have. Files that fail it are left out too.
    keys: Vec<Filter>,
    pub slice: Slice,
    /// The most partitions that a scan has.
    pub partitions: usize,
    pub is_historic: bool,
}

impl Provider {
    pub fn new(planner: &Planner, layout: Layout, shape: Shape, format: Format, files: Vec<Arc<Add>>) -> Self {
        let fields = shape
            .schema
            .0
            .iter()
            .map(|field| Field::new(field.name.to_lowercase(), field.kind.to_arrow(planner.naming()), true));
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        Self {
            resources: planner.session.resources.clone(),
            layout,
            format,
            schema,
            shape,
            files,
            filter: Filter::EVERYTHING,
            keys: Vec::new(),
            slice: Slice::WHOLE,
            partitions: planner.engine.scan_partitions(Slice::WHOLE),
            is_historic: false,
        }
    }

    pub fn of_table(planner: &Planner, snapshot: &Snapshot) -> Self {
        let definition = &snapshot.definition;
        Self::new(planner, definition.layout.clone(), definition.shape.clone(), Format::Parquet, snapshot.files.clone())
    }

    /// Adds the two columns that say where each row is stored.
    pub fn with_addresses(mut self) -> Self {
        let addresses =
            [Field::new(FILE_COLUMN, DataType::UInt32, false), Field::new(POSITION_COLUMN, DataType::UInt64, false)];
        self.schema = Arc::new(Schema::new(
            self.schema.fields().iter().cloned().chain(addresses.map(Arc::new)).collect::<Vec<_>>(),
        ));
        self
    }

    pub fn with_keys(mut self, keys: Filter) -> Self {
        self.keys.push(keys);
        self
    }

    /// With all the files laid end to end: the part of each that lies within `bytes`.
    fn splits(&self, files: &[(u32, Arc<Add>)], bytes: Range<u64>) -> Vec<Split> {
        let mut end = 0;
        let part = |(number, file): &(u32, Arc<Add>)| {
            let start = end;
            end += file.size.max(1);
            let is_ours = if self.format == Format::Parquet {
                start < bytes.end && bytes.start < end
            } else {
                bytes.contains(&start)
            };
            let own = bytes.start.saturating_sub(start)..if end <= bytes.end {
                u64::MAX
            } else {
                bytes.end.saturating_sub(start)
            };
            (is_ours && !bytes.is_empty()).then(|| Split { number: *number, file: file.clone(), bytes: own })
        };
        files.iter().filter_map(part).collect()
    }
}

/// One of `count` nearly equal parts of a range.
pub(super) fn share(of: &Range<u64>, index: usize, count: usize) -> Range<u64> {
    let edge = |index: usize| of.start + (u128::from(of.end - of.start) * index as u128 / count as u128) as u64;
    edge(index)..edge(index + 1)
}

/// Where each of `count` shares of `bytes` starts, and where the last ends. A row group goes to the share that
/// has its first byte, so an edge just inside a file would give all of a small one to the wrong side.
fn edges(files: &[(u32, Arc<Add>)], bytes: &Range<u64>, count: usize) -> Vec<u64> {
    let starts = files.iter().scan(0, |end, (_, add)| Some(std::mem::replace(end, *end + add.size.max(1))));
    let starts: Vec<u64> = starts.collect();
    let edge = |index: usize| {
        let Range { start: edge, end } = share(bytes, index, count);
        let file = starts.partition_point(|start| *start <= edge).saturating_sub(1);
        let is_near = |start: &u64| edge - start < ((end - edge) / 4).min(files[file].1.size / 2);
        starts.get(file).copied().filter(|start| index > 0 && is_near(start)).unwrap_or(edge)
    };
    (0..count).map(edge).chain([bytes.end]).collect()
}

#[async_trait::async_trait]
impl TableProvider for Provider {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> PlanResult<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> PlanResult<Arc<dyn ExecutionPlan>> {
        let selection =
            Selection::new(state, &self.shape, &self.files, &conjunction(filters.to_vec()).unwrap_or(lit(true)))?;
        let selection = self.keys.iter().fold(selection, |selection, keys| selection.passing(keys, &self.shape));
        let numbers: HashMap<*const Add, u32> = self.files.iter().map(Arc::as_ptr).zip(0..).collect();
        // Statistics have done their work, and only the row count travels on.
        let light = |add: &Arc<Add>| Add {
            stats: add.stored_rows().map(|rows| format!("{{\"numRecords\":{rows}}}")),
            tags: None,
            ..Add::clone(add)
        };
        let files: Vec<(u32, Arc<Add>)> =
            selection.files.iter().map(|add| (numbers[&Arc::as_ptr(add)], Arc::new(light(add)))).collect();

        let bytes = share(&(0..files.iter().map(|(_, add)| add.size.max(1)).sum()), self.slice.index, self.slice.count);
        let worth = ((bytes.end - bytes.start) / SMALLEST_SHARE).max(files.len() as u64 / 8) as usize;
        let partitions = worth.clamp(1, self.partitions);
        let splits: Vec<Vec<Split>> =
            edges(&files, &bytes, partitions).windows(2).map(|edges| self.splits(&files, edges[0]..edges[1])).collect();

        let projection = projection.cloned().unwrap_or_else(|| (0..self.schema.fields().len()).collect());
        let visible = self.shape.schema.0.len();
        let column = |&position: &usize| {
            [ScanColumn::Table(position), ScanColumn::File, ScanColumn::Position]
                [(position + 1).saturating_sub(visible)]
        };
        let scan = Scan {
            layout: self.layout.clone(),
            format: self.format,
            columns: projection.iter().map(column).collect(),
            filter: Filter::All([selection.filter, self.filter.clone()].into_iter().chain(self.keys.clone()).collect()),
            historic: self.is_historic,
            coverage: coverage(&selection.files, &self.files),
        };
        let schema = self.schema.project(&projection)?;
        let rows = files.iter().map(|(_, add)| add.live_rows()).sum::<Option<u64>>().unwrap_or(scan.coverage.bytes / 16)
            as usize;
        let row_bytes: usize =
            schema.fields().iter().map(|field| field.data_type().primitive_width().unwrap_or(24)).sum();
        Ok(dredge_worker::node::scan(&self.resources, scan, &schema, &splits, rows, rows * row_bytes)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edge_just_inside_a_file_moves_to_its_start() {
        let files =
            |sizes: &[u64]| Vec::from_iter(sizes.iter().map(|&size| (0, Arc::new(Add { size, ..Add::default() }))));
        assert_eq!(edges(&files(&[100, 98, 102, 100]), &(0..400), 2), [0, 198, 400]);
        assert_eq!(edges(&files(&[100, 300]), &(0..400), 2), [0, 200, 400]);
        // The ends of a slice stay, since the slices beside it may have run already.
        assert_eq!(edges(&files(&[100, 300]), &(101..399), 1), [101, 399]);
        assert_eq!(edges(&[], &(0..0), 1), [0, 0]);
    }
}
