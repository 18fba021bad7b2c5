//! CLONE. A shallow clone names its source's files by their absolute paths. A deep clone copies them,
//! and tags each copy with its origin, so that cloning again copies only what is new.
//!
//! As in Delta Spark, a clone has its own id, history and row ids, and none of the source's `txn` actions.

use super::revision::{MAPPING, Revision, count_added, keep_counters, swap_files, with_counts};
use super::{CloneTable, files};
use crate::job::{Job, Planning, identity, now};
use crate::log::{Definition, Snapshot, features, properties};
use crate::sql::{IfExists, TableName};
use dredge_common::storage::encode_url;
use dredge_common::{Result, deletion, fail, settings};
use dredge_proto::{Add, JobKind, Operation, Plan, Task};
use std::collections::HashMap;
use std::sync::Arc;

const ORIGIN_TAG: &str = "dredge.clonedFrom";
const TASK_BYTES: u64 = 256 << 20;
const TASK_FILES: usize = 64;

/// The source's files, with nothing left that only makes sense in its own log.
fn absolute_files(planning: &Planning, source: &Snapshot, is_s3a: bool) -> Result<Vec<Arc<Add>>> {
    let stores = &planning.session.resources.stores;
    let absolute = |path: &str| -> Result<String> {
        let url = encode_url(&files::url(&stores.logged(&source.log.root, path)?));
        // Hadoop knows S3 only by that scheme.
        Ok(if is_s3a { url.replacen("s3://", "s3a://", 1) } else { url })
    };
    let moved = |add: &Arc<Add>| {
        let mut add =
            Add { path: absolute(&add.path)?, base_row_id: None, default_row_commit_version: None, ..Add::clone(add) };
        if let Some(vector) = &mut add.deletion_vector
            && let Some(path) = deletion::path(vector)?
        {
            (vector.storage_type, vector.path_or_inline_dv) = ("p".into(), absolute(&path)?);
        }
        Ok(Arc::new(add))
    };
    source.files.iter().map(moved).collect()
}

fn origin(add: &Add) -> String {
    let vector = add.deletion_vector.as_ref().map(|vector| vector.unique_id()).unwrap_or_default();
    let file = format!("{} {} {} {vector}", add.path, add.size, add.modification_time);
    // Two digests, since a collision would lose a file's rows.
    identity::digest(&file) + &identity::digest(&format!("{file} "))
}

/// The table's files that are still true copies of wanted ones, and the wanted ones that have none.
fn match_copies(current: &[Arc<Add>], wanted: Vec<Arc<Add>>) -> (Vec<Arc<Add>>, Vec<Arc<Add>>) {
    // A shallow clone of a copy has its tags, but not its files.
    let own = current.iter().filter(|add| files::relative(&add.path).is_some());
    let copies: HashMap<&str, &Arc<Add>> = own.filter_map(|add| Some((add.tag(ORIGIN_TAG)?, add))).collect();
    // A job on the clone may have hidden rows of a copy, or passed its tags on to a new file.
    let marks = |add: &Add| (add.size, add.modification_time, add.deleted_rows());
    let (mut kept, mut missing) = (Vec::new(), Vec::new());
    for mut add in wanted {
        let origin = origin(&add);
        match copies.get(origin.as_str()) {
            Some(&copy) if marks(copy) == marks(&add) => kept.push(copy.clone()),
            _ => {
                Arc::make_mut(&mut add).tags.get_or_insert_default().insert(ORIGIN_TAG.into(), Some(origin));
                missing.push(add);
            }
        }
    }
    (kept, missing)
}

fn copy_tasks(files: Vec<Arc<Add>>, task_bytes: u64) -> Vec<Task> {
    let (mut groups, mut bytes): (Vec<Vec<Arc<Add>>>, u64) = (Vec::new(), 0);
    for add in files {
        bytes += add.size;
        match groups.last_mut() {
            Some(group) if group.len() < TASK_FILES && bytes <= task_bytes => group.push(add),
            _ => {
                bytes = add.size;
                groups.push(vec![add]);
            }
        }
    }
    groups.into_iter().map(|files| Task::Copy { files }).collect()
}

impl CloneTable {
    fn source(&self, planning: &Planning) -> Result<Arc<Snapshot>> {
        let root = planning.session.locate(&self.source)?;
        if root.resolved() == planning.root.resolved() {
            fail!(Request, "{root} cannot be cloned onto itself; RESTORE takes a table back to an earlier version");
        }
        let mut source = Snapshot::required(&root, None)?;
        if let Some(as_of) = &self.as_of {
            source = Snapshot::required(&root, Some(as_of.resolve(&planning.planner, &source)?.0))?;
        }
        features::check_writable(&source.definition).map_err(|error| error.within(&root))?;
        Ok(source)
    }

    fn is_s3a(&self, planning: &Planning) -> bool {
        let options = &planning.session.options;
        let address = match &self.source {
            TableName::Address(address) => address,
            TableName::Named(parts) => {
                options.tables.get(&parts.join(".").to_lowercase()).unwrap_or(&options.warehouse)
            }
        };
        address.starts_with("s3a:")
    }

    fn revision(&self, source: &Definition, current: Option<&Definition>) -> Result<Revision> {
        let mut revision = Revision::of(source);
        let (metadata, old) = (&mut revision.metadata, current.map(|current| &current.metadata));
        metadata.id = old.map_or_else(|| uuid::Uuid::new_v4().to_string(), |old| old.id.clone());
        metadata.name = old.and_then(|old| old.name.clone());
        metadata.description = old.and_then(|old| old.description.clone());
        metadata.created_time = old.and_then(|old| old.created_time).or(Some(now()));
        for (name, value) in &self.properties {
            let name = properties::checked_name(name, value)?;
            let is_same = properties::get(&source.metadata, &name).unwrap_or("none").eq_ignore_ascii_case(value);
            if name.starts_with(properties::CONSTRAINT_PREFIX) || (name == MAPPING && !is_same) {
                fail!(Request, "a clone cannot set {name}; change it afterwards, with ALTER TABLE");
            }
            metadata.configuration.insert(name, Some(value.clone()));
        }
        if let Some(current) = current {
            if current.layout.mapping != source.layout.mapping {
                fail!(Request, "{} and its source differ in {MAPPING}; clone to a new table", current.layout.root);
            }
            keep_counters(metadata, current)?;
        }
        Ok(revision)
    }
}

impl Job for CloneTable {
    fn name(&self) -> &'static str {
        "CLONE"
    }

    fn takes_txn(&self) -> bool {
        false
    }

    fn plan(&self, planning: &mut Planning) -> Result<Plan> {
        let (root, current, session) = (planning.root, planning.snapshot.clone(), planning.session);
        let mut plan = Plan { operation: Operation::new(JobKind::Lifecycle, self.name(), []), ..Plan::default() };
        match (&current, self.if_exists) {
            (None, IfExists::MustReplace) => return Err(Snapshot::absent(root)),
            (None, _) => crate::write::check_vacant(root)?,
            (Some(_), IfExists::Fail) => fail!(Request, "the table {root} already exists; use CREATE OR REPLACE TABLE"),
            (Some(current), IfExists::Keep) => {
                return Ok(Plan { output: current.definition.output(&session.settings, planning.stem)?, ..plan });
            }
            (Some(current), _) => features::check_writable(&current.definition).map_err(|error| error.within(root))?,
        }
        let source = self.source(planning)?;
        let revision = self.revision(&source.definition, current.as_ref().map(|current| &*current.definition))?;
        let table = revision.record(planning, &mut plan)?;
        crate::job::state::forget_all(planning, &mut plan);

        let wanted = absolute_files(planning, &source, self.is_s3a(planning))?;
        let (kept, mut copied) = match self.is_deep {
            true => match_copies(current.as_ref().map_or(&[][..], |current| &current.files[..]), wanted),
            false => (wanted, Vec::new()),
        };
        super::manifest::check_files(&table, &source.files)?;
        swap_files(planning, &mut plan, &table, &kept);
        let needed = if self.is_deep { &copied } else { &plan.added };
        files::check_present(&session.resources, &source.log.root, source.version, needed)?;
        count_added(planning, &mut plan, &table)?;
        if table.assigns_row_ids() {
            copied = with_counts(planning, &table.layout, copied)?;
        }
        let metrics = [
            ("sourceTableSize", files::bytes(&source.files)),
            ("sourceNumOfFiles", source.files.len() as u64),
            ("numRemovedFiles", plan.dropped.len() as u64),
            ("numCopiedFiles", copied.len() as u64),
            ("removedFilesSize", files::bytes(&plan.dropped)),
            ("copiedFilesSize", files::bytes(&copied)),
        ];
        let parameters = [
            ("source", format!("delta.`{}`", files::url(&source.log.root))),
            ("sourceVersion", source.version.to_string()),
            ("isShallow", (!self.is_deep).to_string()),
        ];
        plan.operation = Operation::new(JobKind::Lifecycle, self.name(), parameters);
        super::report(&mut plan, metrics);
        plan.tasks = copy_tasks(copied, session.settings.number(&settings::TASK_SIZE).unwrap_or(TASK_BYTES));
        Ok(plan)
    }
}
