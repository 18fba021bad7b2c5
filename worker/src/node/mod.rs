//! Scans and tasks as DataFusion plan nodes, which run the same in one process and on Ballista.
//!
//! Ballista hands each of its tasks one partition of a memory source, but would run a leaf of our
//! own in full every time. So there is one node, with one child: the work lives in a memory source
//! below it, as rows of JSON, and the node holds only what all partitions share.

mod codec;
mod scan;
mod task;

pub use codec::Codec;
pub use task::{Report, reports};

use crate::Resources;
use arrow::array::{AsArray, LargeStringArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result as PlanResult, Statistics};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties, StatisticsArgs,
};
use dredge_common::{Error, Result};
use dredge_proto::{Coverage, Output, Scan, Split, Task};
use futures::{StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

type Plan = Arc<dyn ExecutionPlan>;

#[derive(Debug, Clone, Serialize, Deserialize)]
enum Work {
    /// The child holds splits. The sizes are estimates, for choosing join orders.
    Scan { scan: Arc<Scan>, schema: Vec<u8>, rows: usize, bytes: usize },
    /// The child holds ranges of row numbers. Without its column, a batch is just a count.
    Range { start: i64, step: i64, rows: usize, has_column: bool },
    /// The child holds numbered tasks, and each gives one report.
    Tasks(Arc<Output>),
    /// The child is the query of task `number`, and each of its partitions gives one report.
    Write { output: Arc<Output>, number: usize, change_feed: bool },
}

#[derive(Debug)]
pub struct DredgeExec {
    work: Work,
    child: Plan,
    resources: Arc<Resources>,
    properties: Arc<PlanProperties>,
}

/// Reads splits into batches of `schema`, whose columns are the scan's in their logical types.
pub fn scan(
    resources: &Arc<Resources>,
    scan: Scan,
    schema: &Schema,
    splits: &[Vec<Split>],
    rows: usize,
    bytes: usize,
) -> Result<Plan> {
    let schema = arrow::ipc::writer::StreamWriter::try_new(Vec::new(), schema)?.into_inner()?;
    DredgeExec::plan(Work::Scan { scan: Arc::new(scan), schema, rows, bytes }, json_source(splits)?, resources)
}

/// Gives `start + step * n`, as the column `id`, for each `n` in each partition's range.
pub fn range(
    resources: &Arc<Resources>,
    start: i64,
    step: i64,
    has_column: bool,
    partitions: &[std::ops::Range<u64>],
) -> Result<Plan> {
    let rows = partitions.iter().map(|rows| (rows.end - rows.start) as usize).sum();
    DredgeExec::plan(
        Work::Range { start, step, rows, has_column },
        json_source(&partitions.iter().map(|rows| vec![rows]).collect::<Vec<_>>())?,
        resources,
    )
}

/// Runs each of some numbered tasks as a partition.
pub fn tasks(resources: &Arc<Resources>, output: &Output, tasks: &[(usize, &Task)]) -> Result<Plan> {
    let partitions: Vec<Vec<_>> = tasks.iter().map(|task| vec![task]).collect();
    DredgeExec::plan(Work::Tasks(Arc::new(output.clone())), json_source(&partitions)?, resources)
}

/// Writes the rows of a query, as task `number`.
pub fn write(
    resources: &Arc<Resources>,
    output: &Output,
    number: usize,
    change_feed: bool,
    query: Plan,
) -> Result<Plan> {
    DredgeExec::plan(Work::Write { output: Arc::new(output.clone()), number, change_feed }, query, resources)
}

fn json_schema() -> SchemaRef {
    Arc::new(Schema::new(vec![Field::new("json", DataType::LargeUtf8, false)]))
}

fn json_batch<T: Serialize>(items: &[T]) -> Result<RecordBatch> {
    let texts = items.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
    Ok(RecordBatch::try_new(json_schema(), vec![Arc::new(LargeStringArray::from(texts))])?)
}

fn json_items<T: DeserializeOwned>(batch: &RecordBatch) -> Result<Vec<T>> {
    Ok(batch.column(0).as_string::<i64>().iter().flatten().map(serde_json::from_str).collect::<Result<_, _>>()?)
}

fn json_source<T: Serialize>(partitions: &[Vec<T>]) -> Result<Plan> {
    let batches = partitions.iter().map(|items| Ok(vec![json_batch(items)?])).collect::<Result<Vec<_>>>()?;
    Ok(MemorySourceConfig::try_new_exec(&batches, json_schema(), None)?)
}

fn json_stream<T: DeserializeOwned + Send>(
    input: SendableRecordBatchStream,
) -> impl futures::Stream<Item = Result<T>> + Send {
    let items = input.map(|batch| Ok::<_, Error>(futures::stream::iter(json_items(&batch?)?).map(Ok)));
    items.try_flatten()
}

/// Runs work that waits for storage or for rayon, off the async threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::internal)?
}

impl DredgeExec {
    fn plan(work: Work, child: Plan, resources: &Arc<Resources>) -> Result<Plan> {
        let schema = match &work {
            Work::Scan { schema, .. } => arrow::ipc::reader::StreamReader::try_new(schema.as_slice(), None)?.schema(),
            Work::Range { has_column, .. } => {
                Arc::new(Schema::new(Vec::from_iter(has_column.then(|| Field::new("id", DataType::Int64, false)))))
            }
            Work::Tasks(_) | Work::Write { .. } => json_schema(),
        };
        let partitioning = Partitioning::UnknownPartitioning(child.output_partitioning().partition_count());
        let properties = PlanProperties::new(
            EquivalenceProperties::new(schema),
            partitioning,
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Ok(Arc::new(Self { work, child, resources: resources.clone(), properties: Arc::new(properties) }))
    }

    /// What all the scans in a plan read and skip.
    pub fn coverage(plan: &Plan) -> Coverage {
        let own = match plan.downcast_ref::<Self>().map(|node| &node.work) {
            Some(Work::Scan { scan, .. }) => scan.coverage,
            _ => Coverage::default(),
        };
        plan.children().into_iter().map(Self::coverage).fold(own, |sum, more| sum + more)
    }
}

impl DisplayAs for DredgeExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.work {
            Work::Scan { scan, .. } => {
                write!(f, "DredgeExec: scan {} files of {}", scan.coverage.files, scan.layout.root)
            }
            Work::Range { rows, .. } => write!(f, "DredgeExec: range of {rows} rows"),
            Work::Tasks(output) => write!(f, "DredgeExec: tasks on {}", output.layout.root),
            Work::Write { output, .. } => write!(f, "DredgeExec: write to {}", output.layout.root),
        }
    }
}

impl ExecutionPlan for DredgeExec {
    fn name(&self) -> &str {
        "DredgeExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.child]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> PlanResult<TreeNodeRecursion>,
    ) -> PlanResult<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> PlanResult<Plan> {
        Ok(Self::plan(self.work.clone(), children.swap_remove(0), &self.resources)?)
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], args: &StatisticsArgs) -> PlanResult<Arc<Statistics>> {
        let mut statistics = Statistics::new_unknown(&self.schema());
        let (rows, bytes) = match self.work {
            Work::Scan { rows, bytes, .. } => (rows, bytes),
            Work::Range { rows, .. } => (rows, rows.saturating_mul(8)),
            Work::Tasks(_) | Work::Write { .. } => return Ok(Arc::new(statistics)),
        };
        let parts = args.partition().map_or(1, |_| self.properties.partitioning.partition_count());
        (statistics.num_rows, statistics.total_byte_size) =
            (Precision::Inexact(rows / parts), Precision::Inexact(bytes / parts));
        Ok(Arc::new(statistics))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> PlanResult<SendableRecordBatchStream> {
        let batch_rows = context.session_config().batch_size();
        let (input, resources) = (self.child.execute(partition, context)?, self.resources.clone());
        let batches = match self.work.clone() {
            Work::Scan { scan, .. } => scan::stream(&resources, scan, self.schema(), batch_rows, input)?.boxed(),
            Work::Range { start, step, .. } => {
                let schema = self.schema();
                let batches = move |rows| {
                    futures::stream::iter(scan::count(
                        resources.clone(),
                        schema.clone(),
                        (start, step),
                        rows,
                        batch_rows,
                    ))
                };
                json_stream(input).map_ok(batches).try_flatten().boxed()
            }
            Work::Tasks(output) => {
                json_stream(input).and_then(move |task| task::run(resources.clone(), output.clone(), task)).boxed()
            }
            Work::Write { output, number, change_feed } => {
                let report = futures::stream::once(task::write(resources, output, number, change_feed, input));
                return Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), report)));
            }
        };
        let stream = RecordBatchStreamAdapter::new(self.schema(), batches.map_err(Into::into));
        Ok(datafusion::physical_plan::coop::make_cooperative(Box::pin(stream)))
    }
}
