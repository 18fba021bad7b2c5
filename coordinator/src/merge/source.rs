//! The source of a MERGE, read once and held in memory.

use crate::sql::{Planner, TableFactor};
use arrow::array::RecordBatch;
use datafusion::common::{Column, DFSchemaRef, TableReference};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, lit};
use dredge_common::{Error, Result, fail};
use dredge_worker::node::DredgeExec;
use dredge_worker::rows;
use std::sync::Arc;

/// True in every source row, so that null means: no source row.
pub const PRESENT_COLUMN: &str = "__dredge_source";

pub struct Source {
    pub alias: String,
    query: LogicalPlan,
    pub batches: Vec<RecordBatch>,
    memory: MemoryReservation,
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
        })
    }

    pub fn schema(&self) -> &DFSchemaRef {
        self.query.schema()
    }

    pub fn read(&mut self, planner: &Planner) -> Result<()> {
        let plan = planner.engine.physical(&self.query)?;
        planner.session.resources.control.begin("reading the source", DredgeExec::coverage(&plan).bytes);
        for batch in planner.engine.batches(plan)? {
            let mut batch = batch?;
            let weight = rows::weight(&batch);
            if batch.get_array_memory_size() > 4 * weight {
                batch = rows::detached(&batch)?;
            }
            self.memory.try_grow(weight)?;
            self.batches.push(batch);
        }
        Ok(())
    }

    pub fn rows(&self) -> u64 {
        self.batches.iter().map(|batch| batch.num_rows() as u64).sum()
    }

    /// The rows that were read, as a relation.
    pub fn relation(&self) -> Result<LogicalPlanBuilder> {
        let fields = self.schema().fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
        let schema = Arc::new(arrow::datatypes::Schema::new(fields.collect::<Vec<_>>()));
        let conformed = |batch: &RecordBatch| {
            let columns = batch.columns().iter().zip(schema.fields());
            let columns = columns.map(|(array, field)| {
                dredge_common::schema::conform(array, field.data_type(), dredge_common::schema::Matching::Position)
            });
            Ok::<_, Error>(RecordBatch::try_new(schema.clone(), columns.collect::<Result<_>>()?)?)
        };
        let table =
            MemTable::try_new(schema.clone(), vec![self.batches.iter().map(conformed).collect::<Result<_>>()?])?;
        Ok(LogicalPlanBuilder::scan(
            TableReference::bare(self.alias.as_str()),
            provider_as_source(Arc::new(table)),
            None,
        )?)
    }
}
