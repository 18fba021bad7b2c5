//! Plans the queries and expressions of one statement, against one version of each table.

use super::factors::Factors;
use super::relations::Relations;
use super::{Engine, Expr as SqlExpr, Query, Source, coerce, columns, functions, rewrite, spelling};
use crate::log::Snapshot;
use crate::{Outcome, Session};
use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, StringArray};
use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use datafusion::common::config::ConfigOptions;
use datafusion::common::{DFSchema, DataFusionError, Result as PlanResult, ScalarValue, SchemaError, TableReference};
use datafusion::logical_expr::planner::{ContextProvider, ExprPlanner, RelationPlanner, TypePlanner};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{AggregateUDF, Expr, HigherOrderUDF, LogicalPlan, ScalarUDF, TableSource, WindowUDF};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::sql::planner::{NullOrdering, ParserOptions, PlannerContext, SqlToRel};
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::parser::Parser;
use dredge_common::schema::Naming;
use dredge_common::settings::suggestion;
use dredge_common::{Error, Kind, Result, fail};
use dredge_proto::{Inputs, Slice};
use std::cell::RefCell;
use std::sync::Arc;

pub struct Planner<'a> {
    pub session: &'a Session,
    pub engine: &'a Engine,
    pub source: &'a Source,
    pub(super) relations: RefCell<Relations>,
    expr_planners: Vec<Arc<dyn ExprPlanner>>,
    relation_planners: [Arc<dyn RelationPlanner>; 1],
}

impl<'a> Planner<'a> {
    /// Sources that `inputs` names are read as it says. Scans and ranges give only `slice` of their rows.
    pub fn new(session: &'a Session, source: &'a Source, inputs: Inputs, slice: Slice) -> Result<Self> {
        let (engine, relations) = (session.engine()?, RefCell::new(Relations::new(inputs, slice)));
        let mut expr_planners = engine.state.expr_planners().to_vec();
        let sources = session.views.values().map(|(_, view)| &**view).chain([source]);
        let paths = sources.flat_map(Source::names_in_paths).map(|(_, spelled)| spelled.to_string()).collect();
        expr_planners.insert(0, Arc::new(functions::Operators { zone: session.settings.time_zone().into(), paths }));
        Ok(Self { session, engine, source, relations, expr_planners, relation_planners: [Arc::new(Factors)] })
    }

    /// Makes queries that name this table read this very snapshot.
    pub fn share(&self, snapshot: Option<&Arc<Snapshot>>) {
        self.relations.borrow_mut().shared = snapshot.cloned();
    }

    /// Whether a query has read the current version of this table.
    pub fn has_read(&self, snapshot: &Snapshot) -> bool {
        let is_same = |source: &dredge_proto::Source| matches!(source, dredge_proto::Source::Table { id, .. } if *id == snapshot.definition.metadata.id);
        self.relations.borrow().inputs.sources.values().any(is_same)
    }

    pub fn into_inputs(self) -> Inputs {
        self.relations.into_inner().inputs
    }

    pub fn naming(&self) -> Naming<'a> {
        Naming::Logical(self.session.settings.time_zone())
    }

    fn sql(&self) -> SqlToRel<'_, Self> {
        let options = ParserOptions {
            parse_float_as_decimal: true,
            default_null_ordering: NullOrdering::NullsMin,
            ..ParserOptions::new()
        };
        SqlToRel::new_with_options(self, options)
    }

    /// The result's columns have lower-case names; [`Self::names`] spells them.
    pub fn plan(&self, query: &Query) -> Result<LogicalPlan> {
        self.plan_from(self.source, query)
    }

    pub fn plan_from(&self, source: &Source, query: &Query) -> Result<LogicalPlan> {
        let mut query = query.clone();
        rewrite::apply(self, source, &mut query)?;
        self.plan_rewritten(source, query)
    }

    pub(super) fn plan_rewritten(&self, source: &Source, query: Query) -> Result<LogicalPlan> {
        self.sql()
            .sql_statement_to_plan(ast::Statement::Query(query.into()))
            .and_then(coerce::plan)
            .map_err(|error| self.explained(source, error))
    }

    /// `SELECT * FROM relation`, and the name that the relation goes by.
    pub fn plan_relation(&self, relation: &ast::TableFactor) -> Result<(LogicalPlan, Option<String>)> {
        let mut query = Source::single("SELECT * FROM t")?.parser().parse_query().map_err(Error::internal)?;
        if let ast::SetExpr::Select(select) = &mut *query.body {
            select.from[0].relation = relation.clone();
        }
        Ok((self.plan(&query)?, rewrite::name_of(relation)))
    }

    pub fn expr(&self, expr: &SqlExpr, schema: &DFSchema) -> Result<Expr> {
        self.expr_from(self.source, expr, schema)
    }

    fn expr_from(&self, source: &Source, expr: &SqlExpr, schema: &DFSchema) -> Result<Expr> {
        let mut expr = expr.clone();
        rewrite::rows_in_condition(&mut expr)?;
        rewrite::apply(self, source, &mut expr)?;
        self.sql()
            .sql_to_expr(expr, schema, &mut PlannerContext::new())
            .and_then(|expr| coerce::expr(expr, schema))
            .map_err(|error| self.explained(source, error))
    }

    /// An expression that a table stores as text.
    pub fn stored_expr(&self, text: &str, schema: &DFSchema) -> Result<Expr> {
        let source = Source::single(text)?;
        self.expr_from(
            &source,
            &super::parse::Reader::whole(&source, |reader| reader.read(Parser::parse_expr))?,
            schema,
        )
    }

    /// With its types reconciled and its constants folded.
    pub fn simplified(&self, expr: Expr, schema: &DFSchema) -> Result<Expr> {
        let context = SimplifyContext::builder()
            .with_schema(Arc::new(schema.clone()))
            .with_config_options(self.engine.state.config_options().clone());
        let simplifier = ExprSimplifier::new(context.build());
        Ok(simplifier.simplify(simplifier.coerce(expr, schema)?)?)
    }

    /// The value of an expression that reads no column, as a `kind`.
    pub fn constant(&self, expr: Expr, kind: &DataType) -> Result<ScalarValue> {
        let expr = self.engine.state.create_physical_expr(functions::cast(expr, kind)?, &DFSchema::empty())?;
        let row = RecordBatch::try_new_with_options(
            Arc::new(Schema::empty()),
            vec![],
            &RecordBatchOptions::new().with_row_count(Some(1)),
        )?;
        Ok(ScalarValue::try_from_array(&expr.evaluate(&row)?.into_array(1)?, 0)?)
    }

    /// The names of a planned query's columns, as the user or their tables spell them.
    pub fn names(&self, query: &Query, plan: &LogicalPlan) -> Vec<String> {
        let mut spellings = self.relations.borrow().spellings.clone();
        spellings.extend(spelling::of_result(self.source, query));
        let spelled = |field: &FieldRef| {
            let name = field.name().split(rewrite::REPEAT_MARK).next().unwrap_or_default();
            spellings.get(name).map_or(name, String::as_str).to_string()
        };
        plan.schema().fields().iter().map(spelled).collect()
    }

    pub fn rows(&self, query: &Query) -> Result<Outcome> {
        let logical = self.plan(query)?;
        let physical = self.engine.physical(&logical)?;
        let fields = physical
            .schema()
            .fields()
            .iter()
            .zip(self.names(query, &logical))
            .map(|(field, name)| Field::new(name, field.data_type().clone(), true))
            .collect::<Vec<_>>();
        let schema = Arc::new(Schema::new(fields));
        let named = schema.clone();
        let renamed = move |batch: Result<RecordBatch>| {
            let (_, columns, rows) = batch?.into_parts();
            Ok(RecordBatch::try_new_with_options(
                named.clone(),
                columns,
                &RecordBatchOptions::new().with_row_count(Some(rows)),
            )?)
        };
        Ok(Outcome::Rows(schema, Box::new(self.engine.batches(physical)?.map(renamed))))
    }

    pub fn explain(&self, query: &Query) -> Result<RecordBatch> {
        let text = datafusion::physical_plan::displayable(&*self.engine.physical(&self.plan(query)?)?)
            .indent(false)
            .to_string();
        Ok(RecordBatch::try_from_iter([(
            "plan",
            Arc::new(text.lines().map(Some).collect::<StringArray>()) as ArrayRef,
        )])?)
    }

    /// Words a planning error for the user, and shows its place.
    fn explained(&self, source: &Source, error: DataFusionError) -> Error {
        let mut cause = &error;
        while let DataFusionError::Collection(errors) = cause.find_root() {
            let Some(first) = errors.first() else { break };
            cause = first;
        }
        let spellings = &self.relations.borrow().spellings;
        match cause.find_root() {
            DataFusionError::SchemaError(cause, _) => match &**cause {
                SchemaError::FieldNotFound { field, valid_fields } => {
                    let mut known: Vec<&str> = Vec::new();
                    for name in
                        valid_fields.iter().map(|column| spellings.get(&column.name).unwrap_or(&column.name).as_str())
                    {
                        if !name.starts_with("__dredge") && !known.contains(&name) {
                            known.push(name);
                        }
                    }
                    let hint =
                        suggestion(&field.name, known.iter().copied().filter(|name| name.to_lowercase() != field.name));
                    source.error_about(
                        &field.name,
                        format!(
                            "there is no column `{}` here.{hint} The columns are: {}",
                            field.flat_name(),
                            known.join(", ")
                        ),
                    )
                }
                SchemaError::AmbiguousReference { field } => source.error_about(
                    &field.name,
                    format!("the column `{}` is ambiguous; put its table's name before it", field.name),
                ),
                other => Error::new(Kind::Request, other),
            },
            DataFusionError::Plan(message)
                if let Some(name) =
                    message.strip_prefix("Invalid function '").and_then(|rest| rest.split('\'').next()) =>
            {
                let mut known = [self.udf_names(), self.udaf_names(), self.udwf_names()].concat();
                known.extend(rewrite::function_names().map(String::from));
                let message = match rewrite::function_names().any(|known| known == name) {
                    true => format!("the function `{name}` does not take these arguments"),
                    false => {
                        format!("there is no function `{name}`.{}", suggestion(name, known.iter().map(String::as_str)))
                    }
                };
                source.error_about(name, message)
            }
            DataFusionError::Execution(message) | DataFusionError::Internal(message) => {
                Error::new(Kind::Request, message)
            }
            _ => error.into(),
        }
    }
}

/// Types mean what they mean in a table: TIMESTAMP is an instant, in microseconds.
#[derive(Debug)]
struct Types {
    zone: String,
}

impl TypePlanner for Types {
    fn plan_type_field(&self, sql: &ast::DataType) -> PlanResult<Option<FieldRef>> {
        let text = match sql {
            ast::DataType::Custom(name, parts) if name.to_string() == rewrite::SPELLED_TYPE => parts.concat(),
            ast::DataType::Interval { .. } => return Ok(None),
            _ => sql.to_string(),
        };
        let Ok(kind) = columns::parse_type(&text) else { fail!(Request, "there is no type {text}") };
        Ok(Some(Arc::new(Field::new("", kind.to_arrow(Naming::Logical(&self.zone)), true))))
    }
}

impl ContextProvider for Planner<'_> {
    fn get_table_source(&self, name: TableReference) -> PlanResult<Arc<dyn TableSource>> {
        Ok(self.relation(name.table())?)
    }

    fn get_table_function_source(&self, name: &str, arguments: Vec<Expr>) -> PlanResult<Arc<dyn TableSource>> {
        match name {
            "range" => Ok(self.range(arguments)?),
            "table_changes" | "table_changes_by_path" => Ok(self.changes(arguments, name != "table_changes")?),
            _ => fail!(Request, "there is no table function `{name}`; there are range and table_changes"),
        }
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &self.expr_planners
    }

    fn get_relation_planners(&self) -> &[Arc<dyn RelationPlanner>] {
        &self.relation_planners
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(Types { zone: self.session.settings.time_zone().into() }))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        self.engine.state.scalar_functions().get(name).cloned()
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        self.engine.state.higher_order_functions().get(name).cloned()
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        self.engine.state.aggregate_functions().get(name).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        self.engine.state.window_functions().get(name).cloned()
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        self.engine.state.config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        self.engine.state.scalar_functions().keys().cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        self.engine.state.higher_order_functions().keys().cloned().collect()
    }

    fn udaf_names(&self) -> Vec<String> {
        self.engine.state.aggregate_functions().keys().cloned().collect()
    }

    fn udwf_names(&self) -> Vec<String> {
        self.engine.state.window_functions().keys().cloned().collect()
    }
}
