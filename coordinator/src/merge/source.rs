//! The source of a MERGE, read once. A small one is held in memory. A large one is stored: on the
//! spill disk, or on a cluster by the workers, in the table's storage.

use super::prune::Key;
use crate::job::Stash;
use crate::join::largest_bytes;
use crate::sql::{Engine, Planner, TableFactor};
use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Column, DFSchemaRef, Result as PlanResult, TableReference};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableType, lit};
use datafusion::physical_expr::{PhysicalExpr, expressions};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::projection::ProjectionExec;
use dredge_common::units::show_size;
use dredge_common::{Result, fail};
use dredge_worker::node::{self, DredgeExec, Spool, Spooled};
use dredge_worker::{Resources, rows};
use std::sync::Arc;

/// True in every source row, so that null means: no source row.
pub const PRESENT_COLUMN: &str = "__dredge_source";

pub struct Source {
    pub alias: String,
    query: LogicalPlan,
    /// Empty if it is stored. Any columns beyond the query's are keys.
    pub batches: Vec<RecordBatch>,
    memory: MemoryReservation,
    pub stored: Option<Arc<Stored>>,
    /// Removes the stored rows when it is dropped.
    stash: Option<Stash>,
}

#[derive(Debug)]
pub struct Stored {
    pub spooled: Spooled,
    schema: SchemaRef,
    resources: Arc<Resources>,
    is_private: bool,
}

#[async_trait::async_trait]
impl TableProvider for Stored {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> PlanResult<Arc<dyn ExecutionPlan>> {
        let columns = projection.cloned().unwrap_or_else(|| (0..self.schema.fields().len()).collect());
        let (schema, partitions) = (self.schema.project(&columns)?, state.config().target_partitions());
        Ok(node::stored(&self.resources, &self.spooled, (&schema, columns), partitions, self.is_private)?)
    }
}

impl Source {
    pub fn plan(planner: &Planner, relation: &TableFactor, target_alias: &str) -> Result<Self> {
        let (query, alias) = planner.plan_relation(relation)?;
        let alias = alias.unwrap_or_else(|| PRESENT_COLUMN.into());
        if alias == target_alias {
            fail!(Request, "the source and the target are both called `{alias}`; give one an alias");
        }
        let columns = query.schema().iter().map(|column| Expr::Column(Column::from(column))).collect::<Vec<_>>();
        let query =
            LogicalPlanBuilder::from(query).project(columns.into_iter().chain([lit(true).alias(PRESENT_COLUMN)]))?;
        // Types are final only once DataFusion has reconciled them.
        let state = &planner.engine.state;
        let query = state.analyzer().execute_and_check(
            query.alias(TableReference::bare(alias.as_str()))?.build()?,
            state.config_options(),
            |_, _| {},
        )?;
        Ok(Self {
            alias,
            query,
            batches: Vec::new(),
            memory: MemoryConsumer::new("the source of the MERGE").register(&state.runtime_env().memory_pool),
            stored: None,
            stash: None,
        })
    }

    pub fn schema(&self) -> &DFSchemaRef {
        self.query.schema()
    }

    /// An outer join makes any column null.
    fn nullable_schema(&self) -> SchemaRef {
        let fields = self.schema().fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }

    /// The query, with the source's side of each key as a further column.
    fn with_keys(&self, engine: &Engine, keys: &[Key]) -> Result<Arc<dyn ExecutionPlan>> {
        let (plan, mut columns) = (engine.physical(&self.query)?, Vec::<(Arc<dyn PhysicalExpr>, String)>::new());
        for (index, field) in plan.schema().fields().iter().enumerate() {
            columns.push((Arc::new(expressions::Column::new(field.name(), index)), field.name().clone()));
        }
        for (index, key) in keys.iter().enumerate() {
            let value = engine.state.create_physical_expr(key.source.clone(), self.schema())?;
            columns.push((value, format!("__dredge_key_{index}")));
        }
        Ok(Arc::new(ProjectionExec::try_new(columns, plan)?))
    }

    pub fn read(&mut self, planner: &Planner, stash: &Stash, keys: &[Key]) -> Result<()> {
        let (engine, resources) = (planner.engine, &planner.session.resources);
        let (plan, mut stash) = (self.with_keys(engine, keys)?, stash.aside(engine.seat.is_some())?);
        resources.control.begin("reading the source", DredgeExec::coverage(&plan).bytes);
        // On a cluster, rows in memory travel with every task.
        let limit = (resources.memory / 8).min(engine.seat.as_ref().map_or(u64::MAX, |_| engine.joins.broadcast_bytes));
        let shelf = (largest_bytes(&plan) > limit).then(|| stash.shelf()).flatten();
        let spooled = if let Some(shelf) = shelf {
            let mut spooled = Spooled::default();
            for batch in engine.batches(node::spool(resources, shelf, keys.len(), plan)?)? {
                node::json_items(&batch?)?.into_iter().for_each(|report| spooled.absorb(report));
            }
            if spooled.bytes() <= limit {
                return rows::load(resources, &spooled.parts).try_for_each(|batch| self.hold(batch?));
            }
            engine.joins.notes.add(format!("the source, of {}, was stored by its tasks", show_size(spooled.bytes())));
            spooled
        } else {
            let mut batches = engine.batches(plan)?;
            while self.memory.size() as u64 <= limit {
                let Some(batch) = batches.next() else { return Ok(()) };
                self.hold(batch?)?;
            }
            let mut spool = Spool::new(resources, keys.len());
            self.memory.free();
            self.batches.drain(..).map(Ok).chain(batches).try_for_each(|batch| spool.take(&batch?, &mut stash))?;
            let spooled = spool.finish(&mut stash)?;
            engine.joins.notes.add(format!("the source, of {}, was spilled", show_size(spooled.bytes())));
            spooled
        };
        let (schema, resources, is_private) = (self.nullable_schema(), resources.clone(), stash.is_private());
        (self.stored, self.stash) = (Some(Arc::new(Stored { spooled, schema, resources, is_private })), Some(stash));
        Ok(())
    }

    fn hold(&mut self, mut batch: RecordBatch) -> Result<()> {
        let weight = rows::weight(&batch);
        if batch.get_array_memory_size() > 4 * weight {
            batch = rows::detached(&batch)?;
        }
        self.memory.grow(weight);
        self.batches.push(batch);
        Ok(())
    }

    pub fn rows(&self) -> u64 {
        let held = self.batches.iter().map(|batch| batch.num_rows() as u64).sum();
        self.stored.as_ref().map_or(held, |stored| stored.spooled.rows)
    }

    /// The rows that were read, as a relation.
    pub fn relation(&self) -> Result<LogicalPlanBuilder> {
        let table: Arc<dyn TableProvider> = match &self.stored {
            Some(stored) => stored.clone(),
            None => {
                let schema = self.nullable_schema();
                let batches =
                    self.batches.iter().map(|batch| node::conformed(batch, &schema)).collect::<Result<_>>()?;
                Arc::new(MemTable::try_new(schema, vec![batches])?)
            }
        };
        Ok(LogicalPlanBuilder::scan(TableReference::bare(self.alias.as_str()), provider_as_source(table), None)?)
    }
}
