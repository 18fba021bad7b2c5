//! A sequence of statements that share settings, views and a job id.

use crate::job::{self, Job, JobResult, identity};
use crate::sql::{self, Engine, Planner, Source, Statement, TableName};
use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::SchemaRef;
use dredge_common::schema::Schema;
use dredge_common::settings::{self, Setting, Settings};
use dredge_common::storage::Location;
use dredge_common::{Result, fail};
use dredge_proto::{Inputs, Slice};
use dredge_worker::Resources;
use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;

#[derive(Debug, Clone, Default)]
pub struct Options {
    pub warehouse: String,
    /// Addresses, by lower-case name.
    pub tables: BTreeMap<String, String>,
    pub job_id: Option<String>,
    pub dry_run: bool,
    /// If another coordinator may have to resume the jobs, which are then journalled even under generated ids.
    pub lineage: Option<job::lineage::Lineage>,
    /// Runs one task at a time, journals each at once and never sleeps, so that the order of
    /// storage calls depends on nothing but their answers.
    pub is_simulated: bool,
}

pub type Batches = Box<dyn Iterator<Item = Result<RecordBatch>>>;

/// What a statement gives back.
#[allow(clippy::large_enum_variant, reason = "a statement has only one")]
pub enum Outcome {
    Nothing,
    Job(JobResult),
    /// The query runs as the batches are taken.
    Rows(SchemaRef, Batches),
}

impl From<RecordBatch> for Outcome {
    fn from(batch: RecordBatch) -> Self {
        Self::Rows(batch.schema(), Box::new(std::iter::once(Ok(batch))))
    }
}

pub struct Session {
    pub options: Options,
    pub settings: Settings,
    pub resources: Arc<Resources>,
    pub(crate) views: HashMap<String, (sql::Query, Rc<Source>)>,
    /// Columns of CSV and JSON files that have one of these names get its type, not an inferred one.
    pub(crate) text_types: Schema,
    /// If its plans run on a cluster.
    pub(crate) seat: Option<Arc<crate::cluster::Seat>>,
    pub(crate) memo: RefCell<sql::Memo>,
    engine: OnceCell<Engine>,
    warn: Box<dyn Fn(String)>,
    pub(crate) jobs_run: usize,
}

impl Session {
    pub fn new(
        options: Options,
        settings: Settings,
        resources: Resources,
        warn: impl Fn(String) + 'static,
    ) -> Result<Self> {
        options.job_id.as_deref().map(identity::check_id).transpose()?;
        let (resources, warn) = (Arc::new(resources), Box::new(warn));
        Ok(Self {
            options,
            settings,
            resources,
            views: HashMap::new(),
            text_types: Schema::default(),
            seat: None,
            memo: RefCell::default(),
            engine: OnceCell::new(),
            warn,
            jobs_run: 0,
        })
    }

    pub fn warn(&self, message: String) {
        (self.warn)(message);
    }

    pub(crate) fn engine(&self) -> Result<&Engine> {
        match self.engine.get() {
            Some(engine) => Ok(engine),
            None => Engine::new(&self.resources, &self.settings, self.seat.clone())
                .map(|engine| self.engine.get_or_init(|| engine)),
        }
    }

    /// Runs the statements of a script until one fails. `take` is told whether it has the last outcome.
    pub fn run(&mut self, script: &str, mut take: impl FnMut(Outcome, bool) -> Result<()>) -> Result<()> {
        let sources = sql::split(script)?;
        let count = sources.len();
        for (index, source) in sources.into_iter().map(Rc::new).enumerate() {
            self.resources.control.check()?;
            self.memo.take();
            take(self.execute(&source)?, index + 1 == count)?;
            self.explain_joins();
        }
        Ok(())
    }

    fn explain_joins(&self) {
        self.engine.get().iter().flat_map(|engine| engine.joins.notes.take()).for_each(|note| self.warn(note));
    }

    /// Starts one query of dredge's own making.
    pub(crate) fn query(&mut self, text: &str) -> Result<(SchemaRef, Batches)> {
        self.memo.take();
        match self.execute(&Rc::new(Source::single(text)?))? {
            Outcome::Rows(schema, batches) => Ok((schema, batches)),
            _ => Err(dredge_common::Error::internal(format!("{text} is not a query"))),
        }
    }

    fn execute(&mut self, source: &Rc<Source>) -> Result<Outcome> {
        let planner = || {
            Planner::new(
                self,
                source,
                Inputs { clock: chrono::Utc::now().timestamp_micros(), ..Inputs::default() },
                Slice::WHOLE,
            )
        };
        match sql::parse(source)? {
            Statement::Query(query) => planner()?.rows(&query),
            Statement::Explain(query) => planner()?.explain(&query).map(Outcome::from),
            Statement::DescribeHistory(table, limit) => {
                crate::describe::history(&self.locate(&table)?, limit).map(Outcome::from)
            }
            Statement::DescribeDetail(table) => crate::describe::detail(&self.locate(&table)?).map(Outcome::from),
            Statement::CreateView { name, query, replace } => {
                if !replace && self.views.contains_key(&name) {
                    fail!(Request, "the view `{name}` already exists; use CREATE OR REPLACE");
                }
                let old = self.views.insert(name.clone(), (*query.clone(), source.clone()));
                let checked = Planner::new(self, source, Inputs::default(), Slice::WHOLE)
                    .and_then(|planner| planner.plan(&query).map(drop));
                if checked.is_err() {
                    self.views.remove(&name);
                    self.views.extend(old.map(|old| (name, old)));
                }
                checked.map(|()| Outcome::Nothing)
            }
            Statement::Show(name) => self.show_settings(name.as_deref()).map(Outcome::from),
            Statement::Set(name, value) => {
                match value {
                    Some(value) => self.settings.set(&name, &value)?,
                    None => self.settings.reset(Setting::named(&name)?),
                }
                self.engine.take();
                Ok(Outcome::Nothing)
            }
            Statement::Lifecycle(statement) => self.lifecycle(source, statement),
            Statement::Create(create) => self.job(source, &create.table, &create),
            Statement::Insert(insert) => self.job(source, &insert.table, &insert),
            Statement::Copy(copy) => {
                self.job(source, &copy.target.table, &*copy).and_then(|job| copy.concluded(self, job))
            }
            Statement::Merge(merge) => self.job(source, &merge.table, &*merge),
            Statement::Optimize(optimize) => self.job(source, &optimize.table, &*optimize),
        }
    }

    /// The temporary view that a name stands for, if any.
    pub(crate) fn view_name(&self, table: &TableName) -> Option<String> {
        let is_bare = matches!(table, TableName::Named(parts) if parts.len() == 1);
        Some(table.default_alias()).filter(|name| is_bare && self.views.contains_key(name))
    }

    pub(crate) fn job(&mut self, source: &Source, table: &TableName, job: &dyn Job) -> Result<Outcome> {
        if let Some(view) = self.view_name(table) {
            fail!(Request, "`{view}` is a temporary view, which cannot be written");
        }
        self.jobs_run += 1;
        // A generated id is printed by the statement whose outcome was unknown, so those before it are done.
        let resumes_at =
            self.options.job_id.as_deref().and_then(identity::read_generated_id).map_or(0, |(statement, _)| statement);
        if self.jobs_run < resumes_at {
            self.warn(format!("skipping writing statement {}, which ran before the job id was made", self.jobs_run));
            return Ok(Outcome::Nothing);
        }
        let result = job::run(self, source, job, &self.locate(table)?, self.jobs_run, self.digest(source)?)?;
        self.explain_joins();
        if job.takes_txn() && self.settings.is(&settings::TXN_AUTO_RESET, "true") {
            self.settings.reset(&settings::TXN_VERSION);
        }
        Ok(Outcome::Job(result))
    }

    /// Of all that decides what a statement does to its table.
    fn digest(&self, source: &Source) -> Result<String> {
        let mut request = source.canonical();
        let mut words: Vec<String> = source.words().collect();
        let mut seen = std::collections::BTreeSet::new();
        while let Some(word) = words.pop().map(|word| Some(word).filter(|word| seen.insert(word.clone()))) {
            if let Some((_, view)) = word.and_then(|word| self.views.get(&word)) {
                request += &view.canonical();
                words.extend(view.words());
            }
        }
        for (name, address) in
            self.options.tables.iter().filter(|(name, _)| name.split('.').all(|part| seen.contains(part)))
        {
            request += &format!("\n{name}={}", self.resources.stores.locate(address)?);
        }
        for setting in [&settings::OVERWRITE_MODE, &settings::TIME_ZONE, &settings::CSV_HEADER] {
            request += &format!("\n{}", self.settings.get(setting).unwrap_or_default());
        }
        Ok(identity::digest(&request))
    }

    fn show_settings(&self, name: Option<&str>) -> Result<RecordBatch> {
        let wanted = name.map(Setting::named).transpose()?;
        let shown = self.settings.all().filter(|(name, _)| wanted.is_none_or(|wanted| wanted.name == *name));
        let (names, values): (Vec<&str>, Vec<Option<&str>>) = shown.unzip();
        Ok(RecordBatch::try_from_iter([
            ("key", Arc::new(StringArray::from(names)) as ArrayRef),
            ("value", Arc::new(StringArray::from(values))),
        ])?)
    }

    /// Where a table is, or would be created.
    pub fn locate(&self, table: &TableName) -> Result<Location> {
        let stores = &self.resources.stores;
        let parts = match table {
            TableName::Address(address) => return stores.locate(address),
            TableName::Named(parts) => parts,
        };
        if let Some(address) = self.options.tables.get(&parts.join(".").to_lowercase()) {
            return stores.locate(address);
        }
        if parts.iter().any(|part| part.is_empty() || part.contains('/') || part.starts_with('.')) {
            fail!(Request, "`{}` is not a table's name; write a path as delta.`…`", parts.join("."));
        }
        // Names know no letter case, so new tables go in lower case; a folder spelled as given wins.
        let at = |path: &str| stores.locate(&format!("{}/{path}", self.options.warehouse));
        let path = parts.join("/");
        let is_spelled = path != path.to_lowercase() && crate::log::Log::new(&at(&path)?).exists()?;
        at(&if is_spelled { path } else { path.to_lowercase() })
    }
}
