//! What the names in a FROM clause stand for.

use super::{Planner, TableName};
use crate::log::{Snapshot, version_at};
use crate::scan::{self, Provider};
use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::datasource::{ViewTable, provider_as_source};
use datafusion::logical_expr::{Expr, TableSource};
use dredge_common::schema::Schema;
use dredge_common::storage::Location;
use dredge_common::{Error, Kind, Result, fail, settings};
use dredge_proto::{Format, Inputs, Slice, Source, Version};
use std::collections::HashMap;
use std::sync::Arc;

/// A name that is not a common table expression's.
#[derive(Clone)]
pub struct Reference {
    /// As spelled.
    pub parts: Vec<String>,
    pub as_of: Option<AsOf>,
}

#[derive(Clone)]
pub enum AsOf {
    Version(Version),
    Time(Expr),
}

/// What one statement has already read. Its query is planned again for each task, and must not replay
/// a log or infer a schema each time.
#[derive(Default)]
pub struct Memo {
    /// By address.
    snapshots: HashMap<String, Arc<Snapshot>>,
    /// By address and digest.
    files: HashMap<String, Provider>,
}

pub struct Relations {
    pub inputs: Inputs,
    pub slice: Slice,
    pub shared: Option<Arc<Snapshot>>,
    /// By the name that DataFusion will ask for.
    pub references: HashMap<String, Reference>,
    /// Column names as their tables spell them, by their lower case.
    pub spellings: HashMap<String, String>,
    /// The rows of all the calls of `range`.
    pub range_rows: u64,
    resolved: HashMap<String, Arc<dyn TableSource>>,
    open_views: Vec<String>,
}

impl Relations {
    pub fn new(inputs: Inputs, slice: Slice) -> Self {
        let (references, spellings, resolved) = Default::default();
        Self { inputs, slice, shared: None, references, spellings, range_rows: 0, resolved, open_views: Vec::new() }
    }
}

impl Planner<'_> {
    pub(super) fn relation(&self, name: &str) -> Result<Arc<dyn TableSource>> {
        if let Some(known) = self.relations.borrow().resolved.get(name) {
            return Ok(known.clone());
        }
        let reference = self.relations.borrow().references.get(name).cloned();
        let Reference { parts, as_of } = reference.unwrap_or(Reference { parts: vec![name.into()], as_of: None });
        let header = self.session.settings.is(&settings::CSV_HEADER, "true");
        // In a source of changes, a row of nothing but separators is a spreadsheet's leftover.
        let skips_empty_rows = !self.session.text_types.0.is_empty();
        let source = match (parts[0].to_lowercase().as_str(), &parts[1..], as_of) {
            (view, [], None) if self.session.views.contains_key(view) => self.view(view)?,
            ("parquet", [address], None) => self.files(address, Format::Parquet)?,
            ("csv", [address], None) => self.files(address, Format::Csv { header, skips_empty_rows })?,
            ("json", [address], None) => self.files(address, Format::Json)?,
            ("parquet" | "csv" | "json", [address], Some(_)) => {
                fail!(Request, "{address} has no versions; only a Delta table has")
            }
            ("delta", [address], as_of) => self.table(&TableName::Address(address.clone()), as_of)?,
            (_, _, as_of) => self.table(&TableName::Named(parts), as_of)?,
        };
        self.relations.borrow_mut().resolved.insert(name.into(), source.clone());
        Ok(source)
    }

    /// Makes a plain, lower-case name stand for these files.
    pub fn bind(&self, name: &str, files: Provider) {
        let source = self.source_of(files);
        self.relations.borrow_mut().resolved.insert(name.into(), source);
    }

    /// Makes a plain, lower-case name stand for a query.
    pub fn bind_query(&self, name: &str, query: datafusion::logical_expr::LogicalPlan) {
        let source = provider_as_source(Arc::new(ViewTable::new(query, None)));
        self.relations.borrow_mut().resolved.insert(name.into(), source);
    }

    /// Makes the current version of a table, however it is named, stand for these files.
    pub fn substitute(&self, root: &Location, files: Provider) -> Arc<dyn TableSource> {
        let source = self.source_of(files);
        self.relations.borrow_mut().resolved.insert(format!("`{root}`"), source.clone());
        source
    }

    pub fn slice(&self) -> Slice {
        self.relations.borrow().slice
    }

    /// Keeps a choice with the plan, for the planners of its tasks and of a resumed job.
    pub fn pin(&self, key: &str, text: String) {
        self.relations.borrow_mut().inputs.choices.insert(key.into(), text.into());
    }

    pub fn pinned_text(&self, key: &str) -> Option<Arc<str>> {
        self.relations.borrow().inputs.choices.get(key).cloned()
    }

    pub fn learn_spellings(&self, schema: &Schema) {
        let spellings = &mut self.relations.borrow_mut().spellings;
        schema
            .0
            .iter()
            .for_each(|field| _ = spellings.entry(field.name.to_lowercase()).or_insert_with(|| field.name.clone()));
    }

    fn source_of(&self, mut provider: Provider) -> Arc<dyn TableSource> {
        self.learn_spellings(&provider.shape.schema);
        provider.slice = self.relations.borrow().slice;
        provider.partitions = self.engine.scan_partitions(provider.slice);
        provider_as_source(Arc::new(provider))
    }

    fn view(&self, name: &str) -> Result<Arc<dyn TableSource>> {
        if self.relations.borrow().open_views.iter().any(|open| open == name) {
            fail!(Request, "the view `{name}` refers to itself");
        }
        let (query, source) = &self.session.views[name];
        self.relations.borrow_mut().open_views.push(name.into());
        let plan = self.plan_from(source, query);
        self.relations.borrow_mut().open_views.pop();
        self.relations.borrow_mut().spellings.extend(super::spelling::of_result(source, query));
        Ok(provider_as_source(Arc::new(ViewTable::new(plan?, None))))
    }

    fn table(&self, name: &TableName, as_of: Option<AsOf>) -> Result<Arc<dyn TableSource>> {
        let root = self.session.locate(name)?;
        let version = match as_of {
            None if let Some(known) = self.relations.borrow().resolved.get(&format!("`{root}`")) => {
                return Ok(known.clone());
            }
            None => None,
            Some(AsOf::Version(version)) => Some(version),
            Some(AsOf::Time(time)) => {
                let kind = DataType::Timestamp(TimeUnit::Microsecond, Some(self.session.settings.time_zone().into()));
                let time = self
                    .constant(time, &kind)
                    .map_err(|error| Error::new(Kind::Request, format!("TIMESTAMP AS OF: {error}")))?;
                let ScalarValue::TimestampMicrosecond(Some(micros), _) = time else {
                    fail!(Request, "TIMESTAMP AS OF needs a time, not null")
                };
                Some(version_at(&*Snapshot::required(&root, None)?, micros.div_euclid(1000))?)
            }
        };
        let snapshot = if version.is_some() { Snapshot::required(&root, version)? } else { self.pinned(&root)? };
        let mut provider = Provider::of_table(self, &snapshot);
        provider.is_historic = version.is_some();
        Ok(self.source_of(provider))
    }

    /// The version that this statement reads, which stays the same through a resume.
    fn pinned(&self, root: &Location) -> Result<Arc<Snapshot>> {
        let relations = &mut *self.relations.borrow_mut();
        let shared = relations.shared.as_ref().filter(|shared| shared.log.root.to_string() == root.to_string());
        let known = self.session.memo.borrow().snapshots.get(&root.to_string()).cloned();
        let snapshot = match (shared, relations.inputs.sources.get(&root.to_string())) {
            (Some(shared), _) => shared.clone(),
            (None, Some(Source::Table { version, .. }))
                if let Some(known) = known.filter(|known| known.version == *version) =>
            {
                known
            }
            (None, Some(Source::Table { id, version })) => match Snapshot::required(root, Some(*version)) {
                Ok(snapshot) if snapshot.definition.metadata.id == *id => snapshot,
                Err(error) if error.kind != Kind::Request => return Err(error),
                _ => fail!(Missing, "version {version} of {root}, which the job read, is gone"),
            },
            _ => Snapshot::required(root, None)?,
        };
        relations.inputs.sources.insert(
            root.to_string(),
            Source::Table { id: snapshot.definition.metadata.id.clone(), version: snapshot.version },
        );
        self.session.memo.borrow_mut().snapshots.insert(root.to_string(), snapshot.clone());
        Ok(snapshot)
    }

    fn files(&self, address: &str, format: Format) -> Result<Arc<dyn TableSource>> {
        let location = self.session.resources.stores.locate(address)?;
        let key = format!("{format:?} {location}");
        let pinned = self.relations.borrow().inputs.sources.get(&key).cloned();
        let found = scan::PlainFiles::find(&location, format);
        let digest = found.as_ref().map(|files| Source::Files(files.digest()));
        if pinned.is_some_and(|pinned| {
            digest.as_ref().map_or_else(|error| error.kind == Kind::Request, |digest| *digest != pinned)
        }) {
            fail!(Missing, "the files at {location} have changed since the job was planned");
        }
        let digest = digest.map_err(Clone::clone)?;
        let memo_key = format!("{key} {digest:?}");
        self.relations.borrow_mut().inputs.sources.insert(key, digest);
        let known = self.session.memo.borrow().files.get(&memo_key).cloned();
        let provider = known.map_or_else(|| found?.provider(self), Ok)?;
        self.session.memo.borrow_mut().files.insert(memo_key, provider.clone());
        Ok(self.source_of(provider))
    }

    pub(super) fn changes(&self, arguments: Vec<Expr>, is_by_path: bool) -> Result<Arc<dyn TableSource>> {
        let feed = scan::Feed::new(self, arguments, is_by_path)?;
        let latest = self.pinned(&feed.root)?;
        let known = self.session.memo.borrow().files.get(&feed.key(&latest)).cloned();
        let provider = known.map_or_else(|| feed.provider(self, &latest), Ok)?;
        self.session.memo.borrow_mut().files.insert(feed.key(&latest), provider.clone());
        scan::Feed::relation(self.source_of(provider))
    }

    /// `range(end)` or `range(start, end[, step[, partitions]])`, whose one column is `id`.
    pub(super) fn range(&self, arguments: Vec<Expr>) -> Result<Arc<dyn TableSource>> {
        let number = |argument| match self.constant(argument, &DataType::Int64)? {
            ScalarValue::Int64(Some(number)) => Ok(number),
            _ => fail!(Request, "an argument of range is null"),
        };
        let (start, end, step) = match arguments.into_iter().map(number).collect::<Result<Vec<_>>>()?[..] {
            [end] => (0, end, 1),
            [start, end] => (start, end, 1),
            [start, end, step] | [start, end, step, _] if step != 0 => (start, end, step),
            _ => fail!(Request, "range takes (end) or (start, end[, step]), with a step that is not 0"),
        };
        let distance = (i128::from(end) - i128::from(start)) * i128::from(step.signum());
        let rows = distance.max(0).unsigned_abs().div_ceil(step.unsigned_abs().into()) as u64;
        let mut relations = self.relations.borrow_mut();
        relations.range_rows = relations.range_rows.saturating_add(rows);
        Ok(provider_as_source(Arc::new(scan::Range {
            start,
            step,
            rows,
            slice: relations.slice,
            partitions: self.engine.scan_partitions(relations.slice),
            resources: self.session.resources.clone(),
        })))
    }

    pub fn range_rows(&self) -> u64 {
        self.relations.borrow().range_rows
    }
}
