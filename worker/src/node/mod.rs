//! Scans and tasks as DataFusion plan nodes, which run the same in one process and on Ballista.
//!
//! Ballista hands each of its tasks one partition of a memory source, but would run a leaf of our
//! own in full every time. So they are one node, with one child: the work lives in a memory source
//! below it, as rows of JSON, and the node holds only what all partitions share.

mod changes;
mod codec;
mod group;
pub mod join;
mod runs;
mod scan;
mod shares;
mod shelf;
mod spool;
mod task;

pub use changes::{Ambiguity, ChangeRules, Collected, Collector};
pub use codec::Codec;
pub use group::group_in_runs;
pub use scan::conformed;
pub use shelf::{Shelf, Store, put_rows};
pub use spool::{KeyRanges, Spool, Spooled};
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
use dredge_proto::{Coverage, Output, Scan, Split, StoredRows, Task};
use futures::{StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

type Plan = Arc<dyn ExecutionPlan>;

/// The error with which a worker asks for the whole plan to be run again.
pub const RESTART: &str = "a worker was lost in the middle of a shuffle";

#[derive(Debug, Clone, Serialize, Deserialize)]
enum Work {
    /// The child holds splits. The sizes are estimates, for choosing join orders.
    Scan { scan: Arc<Scan>, schema: Vec<u8>, rows: usize, bytes: usize },
    /// The child holds ranges of row numbers. Without its column, a batch is just a count.
    Range { start: i64, step: i64, rows: usize, has_column: bool },
    /// The child holds a list of numbered tasks, and each gives one report.
    Tasks(Arc<Output>),
    /// The child is the query of task `number`, and each of its partitions gives one report.
    Write { output: Arc<Output>, number: usize, change_feed: bool },
    /// The child holds stored rows, of which these columns are wanted. Only this process reaches private ones.
    Stored { schema: Vec<u8>, columns: Vec<usize>, rows: usize, bytes: usize, is_private: bool },
    /// The child is a MERGE's source with its keys, and each of its partitions gives one [`Spooled`].
    Spool { shelf: Shelf, keys: usize },
    /// The child gives a merge's changes, and each of its partitions gives one [`Collected`].
    Collect { shelf: Shelf, rules: ChangeRules },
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
    let schema = encoded(schema)?;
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

/// Runs numbered tasks one after another, and gives all their reports in one batch.
pub fn tasks(resources: &Arc<Resources>, output: &Output, tasks: &[(usize, &Task)]) -> Result<Plan> {
    DredgeExec::plan(Work::Tasks(Arc::new(output.clone())), json_source(&[vec![tasks]])?, resources)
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

/// Reads some columns of stored rows into batches of `schema`, in up to `partitions` partitions.
pub fn stored(
    resources: &Arc<Resources>,
    spooled: &Spooled,
    (schema, columns): (&Schema, Vec<usize>),
    partitions: usize,
    is_private: bool,
) -> Result<Plan> {
    let shares = spooled.parts.chunks(spooled.parts.len().div_ceil(partitions).max(1));
    let mut shares: Vec<Vec<&StoredRows>> = shares.map(|parts| parts.iter().collect()).collect();
    shares.resize_with(shares.len().max(1), Vec::new);
    let (rows, bytes) = (spooled.rows as usize, spooled.bytes() as usize);
    let work = Work::Stored { schema: encoded(schema)?, columns, rows, bytes, is_private };
    DredgeExec::plan(work, json_source(&shares)?, resources)
}

/// Runs a [`Spool`] on each partition of a MERGE's source.
pub fn spool(resources: &Arc<Resources>, shelf: Shelf, keys: usize, source: Plan) -> Result<Plan> {
    DredgeExec::plan(Work::Spool { shelf, keys }, source, resources)
}

/// Runs a [`Collector`] on each partition of a merge's changes.
pub fn collect(resources: &Arc<Resources>, shelf: Shelf, rules: ChangeRules, changes: Plan) -> Result<Plan> {
    DredgeExec::plan(Work::Collect { shelf, rules }, changes, resources)
}

fn encoded(schema: &Schema) -> Result<Vec<u8>> {
    Ok(arrow::ipc::writer::StreamWriter::try_new(Vec::new(), schema)?.into_inner()?)
}

fn json_schema() -> SchemaRef {
    Arc::new(Schema::new(vec![Field::new("json", DataType::LargeUtf8, false)]))
}

fn json_batch<T: Serialize>(items: &[T]) -> Result<RecordBatch> {
    let texts = items.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
    Ok(RecordBatch::try_new(json_schema(), vec![Arc::new(LargeStringArray::from(texts))])?)
}

/// Reads the output of a node that reports.
pub fn json_items<T: DeserializeOwned>(batch: &RecordBatch) -> Result<Vec<T>> {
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
            Work::Scan { schema, .. } | Work::Stored { schema, .. } => {
                arrow::ipc::reader::StreamReader::try_new(schema.as_slice(), None)?.schema()
            }
            Work::Range { has_column, .. } => {
                Arc::new(Schema::new(Vec::from_iter(has_column.then(|| Field::new("id", DataType::Int64, false)))))
            }
            Work::Tasks(_) | Work::Write { .. } | Work::Spool { .. } | Work::Collect { .. } => json_schema(),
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

    /// Whether it reads files that workers cannot reach.
    pub fn is_private(&self) -> bool {
        matches!(self.work, Work::Stored { is_private: true, .. })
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
            Work::Stored { rows, .. } => write!(f, "DredgeExec: {rows} stored rows"),
            Work::Spool { shelf, .. } => write!(f, "DredgeExec: store a source in {}", shelf.folder),
            Work::Collect { shelf, .. } => write!(f, "DredgeExec: store changes in {}", shelf.folder),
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
            Work::Scan { rows, bytes, .. } | Work::Stored { rows, bytes, .. } => (rows, bytes),
            Work::Range { rows, .. } => (rows, rows.saturating_mul(8)),
            _ => return Ok(Arc::new(statistics)),
        };
        let parts = args.partition().map_or(1, |_| self.properties.partitioning.partition_count().max(1));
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
                json_stream(input).and_then(move |tasks| task::run(resources.clone(), output.clone(), tasks)).boxed()
            }
            Work::Stored { columns, .. } => scan::stored(resources, self.schema(), columns, input).boxed(),
            Work::Write { output, number, change_feed } => {
                return Ok(task::report(task::write(resources, output, number, change_feed, input)));
            }
            Work::Spool { shelf, keys } => return Ok(task::report(task::spool(resources, shelf, keys, input))),
            Work::Collect { shelf, rules } => return Ok(task::report(task::collect(resources, shelf, rules, input))),
        };
        let stream = RecordBatchStreamAdapter::new(self.schema(), batches.map_err(Into::into));
        Ok(datafusion::physical_plan::coop::make_cooperative(Box::pin(stream)))
    }
}
