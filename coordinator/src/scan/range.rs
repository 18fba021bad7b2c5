//! The table function `range`.

use super::provider::share;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result as PlanResult;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use dredge_proto::Slice;
use dredge_worker::Resources;
use std::sync::Arc;

/// Shorter ranges stay in one piece, and so in order.
const SMALLEST_SHARE: u64 = 4 << 20;

#[derive(Debug)]
pub struct Range {
    pub start: i64,
    pub step: i64,
    pub rows: u64,
    pub slice: Slice,
    /// The most partitions that a scan has.
    pub partitions: usize,
    pub resources: Arc<Resources>,
}

#[async_trait::async_trait]
impl TableProvider for Range {
    fn schema(&self) -> SchemaRef {
        Arc::new(Schema::new(vec![Field::new("id", DataType::Int64, false)]))
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> PlanResult<Arc<dyn ExecutionPlan>> {
        let rows = share(&(0..self.rows), self.slice.index, self.slice.count);
        let partitions = (((rows.end - rows.start) / SMALLEST_SHARE) as usize).clamp(1, self.partitions);
        let shares: Vec<_> = (0..partitions).map(|index| share(&rows, index, partitions)).collect();
        Ok(dredge_worker::node::range(
            &self.resources,
            self.start,
            self.step,
            projection.is_none_or(|columns| !columns.is_empty()),
            &shares,
        )?)
    }
}
